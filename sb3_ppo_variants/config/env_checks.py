"""Tries a config's env before any work is done, and fills in the keys that depend on its spaces."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import set_random_seed

from sb3_ppo_variants.config import environments, local_code
from sb3_ppo_variants.config.baselines import new_rule
from sb3_ppo_variants.config.resolve import EnvFacts, resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.envs.processes import in_new_process
from sb3_ppo_variants.envs.trial import random_action, try_out
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.training.randomness import globals_preserved

Result = TypeVar("Result")

# The side below which NatureCNN's convolutions do not fit.
_SMALLEST_IMAGE = 36
_LEARNS = (
    "learns statistics as it goes. Evaluation, a resumed run and the saved agent would begin without them, and so see "
    "other observations than training did. Leave the wrapper out and set `normalize: true`, whose statistics are "
    "saved, or scale by constants"
)


class _Sight(NamedTuple):
    """One observation, inside and outside the user's wrappers, and how many episodes had ended on the way to it."""

    bare: object
    wrapped: object
    n_ends: int

    def differs_only_outside(self, other: "_Sight") -> bool:
        same = partial(data_equivalence, exact=True)
        return self.bare is not None and same(self.bare, other.bare) and not same(self.wrapped, other.wrapped)


def completed(config: RunConfig) -> RunConfig:
    """The config with ``policy: auto``, and a recipe that depends on the actions, written out. It may build the env."""
    if config.is_complete:
        return config
    facts = _where_envs_run(config, _facts_of)
    return replace(resolve_entry(config.env_id, config.settings, config.source, {}, "", facts), notes=config.notes)


def check_env(config: RunConfig) -> None:
    """:raises ConfigError: If the env breaks its own spaces, or cannot be scored as it was trained"""
    if "baseline" in config.settings:
        new_rule(config)
    variants = [config, environments.for_evaluation(config)] if "eval_env_kwargs" in config.settings else [config]
    for variant in variants:
        _where_envs_run(variant, _try_out)
    _check_wrappers(config)


def _check_wrappers(config: RunConfig) -> None:
    """Refuse wrappers whose observations depend on earlier episodes, though the bare env's do not."""
    keys = [key for key in ("env_wrapper", "vec_env_wrapper") if key in config.settings]
    if "baseline" in config.settings or not keys:
        return
    config = environments.for_evaluation(config)

    def after(varied: bool, n_ends: int = 0) -> _Sight:
        return _where_envs_run(config, partial(_sight_after, varied, n_ends))

    first, second = after(varied=True), after(varied=False)
    if not first.differs_only_outside(second):
        return
    # A wrapper's noise differs too, unless both histories draw as many numbers, and unseeded noise never repeats.
    n_ends = max(first.n_ends, second.n_ends)
    first = after(True, n_ends)
    if first.differs_only_outside(after(False, n_ends)) and not first.differs_only_outside(after(True, n_ends)):
        raise ConfigError(f"{config.source}: a wrapper in {' or '.join(keys)} {_LEARNS}")


def _where_envs_run(config: RunConfig, function: Callable[[RunConfig], Result]) -> Result:
    """Some simulators can be started only once in a process."""
    if config.get("vec_env") == "subproc":
        return in_new_process(local_code.portable(partial(function, config), [config]))
    with globals_preserved(th.device("cpu")):
        return function(config)


def _as_trial(config: RunConfig) -> AbstractContextManager[None]:
    return blamed_on(f"A trial of {config.env_id}", errors=Exception)


def _facts_of(config: RunConfig) -> EnvFacts:
    with closing(environments.make_one_env(config)) as env:
        space, actions = env.observation_space, env.action_space
    if isinstance(space, gym.spaces.Dict):
        return EnvFacts("MultiInputPolicy", actions)
    is_image = is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_IMAGE
    return EnvFacts("CnnPolicy" if is_image else "MlpPolicy", actions)


def _try_out(config: RunConfig) -> None:
    with closing(environments.make_one_env(config)) as env, _as_trial(config):
        if "baseline" not in config.settings and is_wrapped(env, gym.wrappers.NormalizeObservation):
            raise ValueError(f"Gymnasium's NormalizeObservation {_LEARNS}")
        if is_wrapped(env.get_wrapper_attr("account"), gym.wrappers.NormalizeReward):
            raise ValueError(
                "the env has Gymnasium's NormalizeReward inside it, so its raw rewards are unknown and its scores "
                "would mean nothing. Register it without that wrapper, and set `normalize: true`"
            )
        try_out(env, config.get("metrics", ()))


def _sight_after(varied: bool, n_ends: int, config: RunConfig) -> _Sight:
    """Play a history, and then the same two episodes, after which a short memory is of no account.

    :param varied: Whether the history's episodes differ, or are all that same one
    :param n_ends: If fewer episodes end within the history, further resets make up for them
    """
    set_random_seed(0)
    with closing(environments.wrapped_envs(config.without("vec_env", "monitor_kwargs"), 1)) as env, _as_trial(config):
        for normalizer in normalizers_in(env):
            normalizer.training = False  # its statistics are saved
        single, space = env.unwrapped.envs[0], copy.deepcopy(env.action_space)  # type: ignore[attr-defined]
        account = single.get_wrapper_attr("account")

        def play(seed: int) -> _Sight:
            env.seed(seed)
            space.seed(seed)
            env.reset()
            was_reset = account.bare_seed == seed  # Atari's wrappers, for one, go on with a game that has lives left
            steps = [env.step(np.array([random_action(single, space)])) for _ in range(4)]
            bare = copy.deepcopy(account.bare_observation) if was_reset else None
            return _Sight(bare, steps[-1][0], sum(step[2][0] for step in steps))

        ended = sum(play(varied * seed).n_ends for seed in range(1, 9))
        for _ in range(n_ends - ended):
            env.reset()
        play(0)
        return play(0)._replace(n_ends=ended)
