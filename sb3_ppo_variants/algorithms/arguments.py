"""What each hyperparameter may be. The constructor and ``load`` go through the same checks."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ppo_variants.checks import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    UNIT,
    Range,
    check_choice,
    check_flag,
    check_integer,
    check_number,
)
from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.eager.ownership import split_parameters
from sb3_ppo_variants.engines.eager.sequences import is_recurrent_policy
from sb3_ppo_variants.engines.selection import ENGINES
from sb3_ppo_variants.envs.masks import takes_masks
from sb3_ppo_variants.objectives.formulas import VALUE_CLIP_MODES
from sb3_ppo_variants.schedules import check_schedule
from sb3_ppo_variants.training.returns import RECOMPUTATIONS

_POSITIVE_OR_INFINITE = Range(0, above=True, infinite=True)

#: The settings that take schedules, and the values that a schedule may give.
SCHEDULED = {
    "learning_rate": NON_NEGATIVE,
    "critic_learning_rate": NON_NEGATIVE,
    "clip_range": Range(0, infinite=True),
    "clip_range_vf": Range(0, infinite=True),
    "ent_coef": FINITE,
}
_NUMBERS = {
    "gamma": UNIT,
    "gae_lambda": UNIT,
    "vf_coef": NON_NEGATIVE,
    "max_grad_norm": _POSITIVE_OR_INFINITE,
    "target_kl": _POSITIVE_OR_INFINITE,
    "fixed_std": POSITIVE,
}
INTEGERS = {
    "n_steps": (1, math.inf),
    "batch_size": (1, math.inf),
    "n_epochs": (1, math.inf),
    "critic_epochs": (1, math.inf),
    "sde_sample_freq": (-1, math.inf),
    "seed": (0, 2**32 - 1),
}
_CHOICES: dict[str, Collection[str]] = {
    "vf_clip_mode": VALUE_CLIP_MODES,
    "engine": ENGINES,
    "recompute_advantage": RECOMPUTATIONS,
}
_OPTIONAL = (
    *("batch_size", "clip_range_vf", "max_grad_norm", "target_kl", "seed"),
    *("critic_learning_rate", "critic_epochs", "recompute_advantage", "fixed_std"),
)
_FLAGS = ("normalize_advantage", "use_sde", "standardize_returns")
CHECKED = (*SCHEDULED, *_NUMBERS, *INTEGERS, *_CHOICES, *_FLAGS)


def check_argument(name: str, value: Any) -> Any:
    """The value of one of ``CHECKED``, with a NumPy scalar turned into Python's."""
    if value is None and name in _OPTIONAL:
        return None
    if name == "clip_range_vf" and value == 0:
        raise ValueError("clip_range_vf must be a number > 0, a schedule, or None for no value clipping, got 0")
    if name in SCHEDULED:
        return check_schedule(name, value, SCHEDULED[name])
    if name in _NUMBERS:
        return check_number(name, value, _NUMBERS[name])
    if name in INTEGERS:
        return check_integer(name, value, *INTEGERS[name])
    return check_choice(name, value, _CHOICES[name]) if name in _CHOICES else check_flag(name, value)


def check_batch_sizes(n_steps: int, n_envs: int, batch_size: int | None, normalize_advantage: bool) -> None:
    if normalize_advantage and min(batch_size or math.inf, n_steps * n_envs) == 1:
        raise ValueError(
            "batch_size and n_steps * n_envs must be > 1 unless normalize_advantage=False, "
            f"got batch_size={batch_size}, n_steps={n_steps} and n_envs={n_envs}"
        )


def check_hyperparameters(model: Any) -> None:
    for name in CHECKED:
        setattr(model, name, check_argument(name, getattr(model, name)))
    if model.clip_range_vf is None and model.vf_clip_mode != "clamp":
        warnings.warn(f"vf_clip_mode={model.vf_clip_mode!r} has no effect without clip_range_vf", stacklevel=4)
    if model.env is not None:
        _check_action_space(model.action_space)
        rollout_size = model.n_steps * model.n_envs
        check_batch_sizes(model.n_steps, model.n_envs, model.batch_size, model.normalize_advantage)
        _warn_of_truncated_batch(rollout_size, model.batch_size or rollout_size)


def check_combinations(model: Any) -> None:
    """For a model whose policy and buffer have been built."""
    if model.fixed_std is not None:
        others = {
            f"the action space {model.action_space}": not isinstance(model.action_space, spaces.Box),
            "use_sde=True": model.use_sde,
            "policy_kwargs' log_std_init": "log_std_init" in model.policy_kwargs,
            "a policy without a log_std parameter": not isinstance(
                getattr(model.policy, "log_std", None), th.nn.Parameter
            ),
        }
        for other in filter(others.get, others):
            raise ValueError(f"fixed_std cannot combine with {other}")
    if model.recompute_advantage and not buffers.is_stock(model.rollout_buffer):
        raise ValueError(
            f"recompute_advantage cannot combine with rollout_buffer_class={type(model.rollout_buffer).__name__}, "
            "whose samples do not say which rows they came from"
        )
    for option in ("critic_learning_rate", "critic_epochs"):
        if getattr(model, option) is not None:
            try:
                split_parameters(model.policy)
            except ValueError as error:
                raise ValueError(
                    f"{option} cannot combine with shared layers, and {error}. "
                    "Freeze them, or pass policy_kwargs={'share_features_extractor': False}."
                ) from error


def check_policy_kind(policy_class: type, kind: str) -> None:
    recurrent = is_recurrent_policy(policy_class)
    actual = " ".join(["maskable"] * takes_masks(policy_class) + ["recurrent"] * recurrent) or "plain"
    if actual != kind:
        algorithm = f"{actual.removeprefix('plain').title().replace(' ', '')}PPOVariant"
        raise ValueError(f"{policy_class.__name__} is a {actual} policy, not a {kind} one: use {algorithm} with it")


def _check_action_space(space: spaces.Space) -> None:
    if np.any(getattr(space, "start", 0)):
        raise ValueError(
            f"The action space {space} does not start at 0, but SB3's policies number their actions from 0. "
            "Shift it with gymnasium.wrappers.TransformAction."
        )


def _warn_of_truncated_batch(rollout_size: int, batch_size: int) -> None:
    if rollout_size % batch_size:
        warnings.warn(
            f"batch_size={batch_size} does not divide n_steps * n_envs = {rollout_size}, "
            f"so each epoch ends with a truncated mini-batch of size {rollout_size % batch_size}",
            stacklevel=5,
        )
