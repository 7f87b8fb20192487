"""Random actions, for trying an env out and as a baseline."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ppo_variants.envs.masks import MaskChecker, group_sizes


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
    groups = np.split(legal, np.cumsum(group_sizes(space))[:-1])
    return np.array([space.np_random.choice(np.flatnonzero(group)) for group in groups]).reshape(space.shape or ())[()]
