"""A model's hyperparameters: what each may be, and which cannot combine.

The constructor, ``load``, configs and assignments to a live model all go through the rules here.
"""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, get_args

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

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
from sb3_ppo_variants.engines.selection import ENGINES
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.objectives.formulas import VALUE_CLIP_MODES
from sb3_ppo_variants.policies.inspection import split_parameters
from sb3_ppo_variants.schedules import Scheduled, check_schedule, current_value


class Integers(NamedTuple):
    low: int
    high: float = math.inf


@dataclass(frozen=True)
class Rule:
    """
    :param valid: A range of numbers or of integers, the names to choose from, or ``bool``
    :param scheduled: Whether a function of the progress remaining may stand for the number
    :param optional: Whether None is valid
    :param ranks_agree: Whether it shapes the messages between ranks, so that all must have the same value
    """

    valid: Range | Integers | list[str] | type[bool]
    scheduled: bool = False
    optional: bool = False
    ranks_agree: bool = False

    @property
    def integer(self) -> bool:
        return isinstance(self.valid, Integers)

    def check(self, name: str, value: Any) -> Any:
        """The value, with a NumPy scalar turned into Python's. A schedule is checked at the start of a run."""
        if value is None and self.optional:
            return None
        if callable(value) and self.scheduled:
            self.value_at(name, value, 1.0)
            return value
        try:
            if isinstance(self.valid, Range):
                return (check_schedule if self.scheduled else check_number)(name, value, self.valid)
            if isinstance(self.valid, Integers):
                return check_integer(name, value, *self.valid)
            return check_choice(name, value, self.valid) if isinstance(self.valid, list) else check_flag(name, value)
        except ValueError as error:
            raise ValueError(f"{error}. None is valid too" if self.optional else str(error)) from None

    def value_at(self, name: str, setting: Scheduled, progress_remaining: float) -> float:
        """A schedule may decay to the very end of the range, even where a constant must stay above it."""
        assert isinstance(self.valid, Range)
        if not callable(setting):
            return setting
        valid = replace(self.valid, above=False) if self.valid.above else self.valid
        return current_value(name, setting, progress_remaining, valid)


_LIMIT = Range(0, above=True, infinite=True)


@dataclass(frozen=True)
class Settings:
    """The checked values of a model's attributes of the same names. ``PPOVariant`` documents them and has defaults."""

    learning_rate: Annotated[Scheduled, Rule(NON_NEGATIVE, scheduled=True)]
    n_steps: Annotated[int, Rule(Integers(1), ranks_agree=True)]
    batch_size: Annotated[int | None, Rule(Integers(1), optional=True, ranks_agree=True)]
    n_epochs: Annotated[int, Rule(Integers(1), ranks_agree=True)]
    gamma: Annotated[float, Rule(UNIT)]
    gae_lambda: Annotated[float, Rule(UNIT)]
    clip_range: Annotated[Scheduled, Rule(Range(0, infinite=True), scheduled=True)]
    clip_range_vf: Annotated[Scheduled | None, Rule(_LIMIT, scheduled=True, optional=True)]
    normalize_advantage: Annotated[bool, Rule(bool)]
    ent_coef: Annotated[Scheduled, Rule(FINITE, scheduled=True)]
    vf_coef: Annotated[float, Rule(NON_NEGATIVE)]
    max_grad_norm: Annotated[float | None, Rule(_LIMIT, optional=True)]
    use_sde: Annotated[bool, Rule(bool)]
    sde_sample_freq: Annotated[int, Rule(Integers(-1))]
    target_kl: Annotated[float | None, Rule(_LIMIT, optional=True, ranks_agree=True)]
    seed: Annotated[int | None, Rule(Integers(0, 2**32 - 1), optional=True)]
    vf_clip_mode: Annotated[str, Rule([*VALUE_CLIP_MODES])]
    engine: Annotated[str, Rule([*ENGINES])]
    critic_learning_rate: Annotated[Scheduled | None, Rule(NON_NEGATIVE, scheduled=True, optional=True)]
    critic_epochs: Annotated[int | None, Rule(Integers(1), optional=True, ranks_agree=True)]
    recompute_advantage: Annotated[str | None, Rule(["returns", "gae"], optional=True)]
    standardize_returns: Annotated[bool, Rule(bool, ranks_agree=True)]
    fixed_std: Annotated[float | None, Rule(POSITIVE, optional=True)]

    def at(self, name: str, progress_remaining: float) -> float:
        """The value that a setting which takes a schedule has at this point of the run."""
        return RULES[name].value_at(name, getattr(self, name), progress_remaining)

    def warn_of_unused_mode(self) -> None:
        if self.clip_range_vf is None and self.vf_clip_mode != "clamp":
            warnings.warn(f"vf_clip_mode={self.vf_clip_mode!r} has no effect without clip_range_vf", stacklevel=4)

    def warn_of_truncated_batch(self, n_envs: int) -> None:
        rollout_size = self.n_steps * n_envs
        if remainder := rollout_size % (self.batch_size or rollout_size):
            warnings.warn(
                f"batch_size={self.batch_size} does not divide n_steps * n_envs = {rollout_size}, "
                f"so each epoch ends with a truncated mini-batch of size {remainder}",
                stacklevel=4,
            )

    def check_against(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, names: Collection[str]) -> None:
        """Refuse those of the named settings that this policy or this buffer cannot serve."""
        in_use = {name for name in names if getattr(self, name) is not None and getattr(self, name) is not False}
        uses_sde = getattr(policy, "use_sde", False)
        if "use_sde" in in_use and not uses_sde:
            raise ValueError("use_sde=True needs a policy that was built with it")
        if "fixed_std" in in_use:
            if not ActionLayout(policy.action_space).is_continuous:
                raise ValueError(f"fixed_std cannot combine with the action space {policy.action_space}")
            if uses_sde:
                raise ValueError("fixed_std cannot combine with use_sde=True")
            if not isinstance(getattr(policy, "log_std", None), th.nn.Parameter):
                raise ValueError("fixed_std cannot combine with a policy without a log_std parameter")
        if "recompute_advantage" in in_use and not buffers.is_stock(buffer):
            raise ValueError(
                f"recompute_advantage cannot combine with rollout_buffer_class={type(buffer).__name__}, "
                "whose samples do not say which rows they came from"
            )
        for name in ("critic_learning_rate", "critic_epochs"):
            if name in in_use:
                try:
                    split_parameters(policy)
                except ValueError as error:
                    raise ValueError(
                        f"{name} cannot combine with shared layers, and {error}. "
                        "Freeze them, or pass policy_kwargs={'share_features_extractor': False}."
                    ) from error


RULES: dict[str, Rule] = {name: get_args(hint)[1] for name, hint in Settings.__annotations__.items()}


def check_batch_sizes(n_steps: int, n_envs: int, batch_size: int | None, normalize_advantage: bool) -> None:
    if normalize_advantage and min(batch_size or math.inf, n_steps * n_envs) == 1:
        raise ValueError(
            "batch_size and n_steps * n_envs must be > 1 unless normalize_advantage=False, "
            f"got batch_size={batch_size}, n_steps={n_steps} and n_envs={n_envs}"
        )
