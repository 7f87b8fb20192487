"""A few random steps of an env, to name a wrong key, shape or dtype before it is an obscure error in training."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ppo_variants.checks import did_you_mean
from sb3_ppo_variants.envs.actions import ActionLayout, MaskChecker

_STEPS = 10
# A metric may come only with an episode's last step, so for those the trial goes on this long.
_STEPS_FOR_METRICS = 1000


def seeded_actions(env: gym.Env, seed: int) -> spaces.Space:
    """A copy of the env's action space, which its class may share among all its instances."""
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    return space


def random_action(env: gym.Env, space: spaces.Space) -> Any:
    """Drawn from ``space``, and among the legal ones if the env has masks."""
    if isinstance(space, spaces.Box) or not env.has_wrapper_attr("action_masks"):
        return space.sample()
    legal = MaskChecker(space).checked(env.get_wrapper_attr("action_masks")(), 1)[0]
    groups = np.split(legal, np.cumsum(ActionLayout(space).mask_sizes)[:-1])
    return np.array([space.np_random.choice(np.flatnonzero(group)) for group in groups]).reshape(space.shape or ())[()]


def try_out(env: gym.Env, metrics: Collection[str]) -> None:
    """:raises ValueError: With what is wrong"""
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("reset() must return (observation, info)")
    _check_observation(result[0], env.observation_space, "The observation from reset()")
    actions = seeded_actions(env, 0)
    seen: set[str] = set()
    for count in range(1, _STEPS_FOR_METRICS + 1):
        observation, reward, terminated, truncated, info = env.step(random_action(env, actions))
        _check_observation(observation, env.observation_space, "The observation from step()")
        if np.asarray(reward).ndim or np.asarray(reward).dtype.kind not in "biuf":
            raise ValueError(f"The reward must be one number, got {reward!r}")
        seen |= info.keys()
        missing = [name for name in metrics if name not in seen]
        if missing and (terminated or truncated) and (hint := did_you_mean(missing[0], seen)):
            raise ValueError(f"No step of an episode had info[{missing[0]!r}].{hint}")
        if terminated or truncated or (count >= _STEPS and not missing):
            return


def _check_observation(value: Any, space: spaces.Space, what: str) -> None:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.keys():
            found = f"the keys {sorted(value)}" if isinstance(value, Mapping) else f"type {type(value).__name__}"
            raise ValueError(f"{what} has {found}, but observation_space has the keys {sorted(space.keys())}")
        for key, part in space.items():
            _check_observation(value[key], part, f"{what}, under key {key!r},")
    elif space.shape is not None:
        array = np.asarray(value)
        if array.shape != space.shape:
            raise ValueError(f"{what} has shape {array.shape}, but its space {space} has shape {space.shape}")
        # A vector env casts to the space's dtype. That only rounds a wider float, but it truncates a fraction.
        fits = array.dtype.kind in "biu" or (
            array.dtype.kind == "f" and (np.dtype(space.dtype).kind == "f" or not np.any(array % 1))
        )
        if not fits:
            raise ValueError(f"{what} has dtype {array.dtype}, but its space {space} has dtype {space.dtype}")
