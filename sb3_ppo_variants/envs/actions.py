"""An action space as a list of segments, and masks for its discrete ones.

Masks have sb3-contrib's layout: an entry for each outcome of each action dimension.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv


class Segment(NamedTuple):
    """Neighbouring action dimensions that are drawn from one kind of distribution.

    :param sizes: For each dimension, how many of the actor's outputs it takes
    """

    kind: Literal["gaussian", "categorical", "bernoulli"]
    sizes: tuple[int, ...]


class ActionLayout:
    """All that policies, buffers and engines need to know of an action space."""

    def __init__(self, space: spaces.Space) -> None:
        self.shape = space.shape or ()
        self.segments = _segments_of(space)
        self.n_dimensions = sum(len(sizes) for _, sizes in self.segments)
        #: The low and the high bounds of continuous actions, each shaped as one action.
        self.bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None
        self.is_continuous = self.bounds is not None
        #: Whether an action is a bare index, which SB3 keeps in a column but gives to the policy as a vector.
        self.is_index = isinstance(space, spaces.Discrete)
        #: Of the actions that SB3's distributions draw.
        self.dtype = np.int64 if all(kind == "categorical" for kind, _ in self.segments) else np.float32

    @property
    def mask_sizes(self) -> list[int]:
        """The outcomes of each discrete dimension. A Bernoulli one has two: off, then on."""
        discrete = [segment for segment in self.segments if segment.kind != "gaussian"]
        return [size if kind == "categorical" else 2 for kind, sizes in discrete for size in sizes]

    def converter(self, policy: BasePolicy) -> Callable[[np.ndarray], np.ndarray]:
        """From a batch of samples to the env's actions. Those are always a new array, which the env may edit."""
        if self.bounds is None:
            return np.ndarray.copy
        if policy.squash_output:
            return policy.unscale_action
        low, high = (bound[None] for bound in self.bounds)
        return lambda actions: np.minimum(np.maximum(actions, low), high)  # a third of np.clip's cost


def _segments_of(space: spaces.Space) -> list[Segment]:
    if isinstance(space, spaces.Discrete):
        return [Segment("categorical", (int(space.n),))]
    if isinstance(space, spaces.MultiDiscrete):
        return [Segment("categorical", tuple(space.nvec.ravel().tolist()))]
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return [Segment("gaussian" if isinstance(space, spaces.Box) else "bernoulli", (1,) * math.prod(space.shape))]
    raise ValueError(f"The action space must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}")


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
        sizes = ActionLayout(space).mask_sizes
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
