"""Action masks in sb3-contrib's layout: an entry for each outcome of each action dimension."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv


def group_sizes(space: spaces.Space) -> list[int]:
    """The outcomes of each action dimension. A MultiBinary one has two: off, then on."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [2] * spaces.flatdim(space)


def takes_masks(policy_class: type) -> bool:
    return "action_masks" in inspect.signature(policy_class.predict).parameters  # type: ignore[attr-defined]


def require_masks(env: VecEnv) -> None:
    if not env.has_attr("action_masks"):
        raise ValueError(
            "The environment does not support action masking: it has no action_masks() method. "
            "Add one, or wrap it in sb3_contrib.common.wrappers.ActionMasker."
        )


class MaskChecker:
    """Unchecked, a mask with no legal action would silently allow them all."""

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        sizes = group_sizes(space)
        self._width, self._starts = sum(sizes), np.cumsum([0, *sizes[:-1]])

    def read(self, env: VecEnv) -> np.ndarray:
        return self.checked(env.env_method("action_masks"), env.num_envs)

    def checked(self, masks: Any, n_envs: int) -> np.ndarray:
        """As booleans of shape ``(n_envs, entries)``."""
        try:
            legal = np.array(masks, bool)
        except ValueError as error:
            raise ValueError(f"Each action mask for {self._space} must be {self._width} booleans: {error}") from error
        if legal.size != n_envs * self._width or (n_envs > 1 and len(legal) != n_envs):
            raise ValueError(
                f"The action masks have shape {legal.shape}, but {n_envs} env(s) with the action space {self._space} "
                f"need ({n_envs}, {self._width})"
            )
        legal = legal.reshape(n_envs, self._width)
        possible = np.logical_or.reduceat(legal, self._starts, axis=1)
        if np.count_nonzero(possible) < possible.size:
            env, dimension = np.argwhere(~possible)[0]
            where = f" in action dimension {dimension}" if len(self._starts) > 1 else ""
            raise ValueError(f"The action mask of env {env} has no legal action{where}")
        return legal
