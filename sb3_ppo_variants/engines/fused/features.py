"""Observations as the float32 rows that SB3's preprocessing and ``FlattenExtractor`` would make of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space

Encode = Callable[[Any, int], np.ndarray]  # of a batch and its length


class Encoder:
    """For a policy whose features extractor only flattens."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        space = policy.observation_space
        self.width = int(get_flattened_obs_dim(space))
        #: Whether the features are the observation's own numbers.
        self.is_plain = False
        if isinstance(space, spaces.Dict):
            self._parts = {key: _encoder_for(space[key], policy) for key in policy.features_extractor.extractors}  # type: ignore[union-attr]
            self.encode: Encode = self._joined
        else:
            self.encode = _encoder_for(space, policy)
            self.is_plain = isinstance(space, spaces.Box) and not _is_scaled(space, policy)

    def _joined(self, observations: Any, n_rows: int) -> np.ndarray:
        return np.concatenate([encode(observations[key], n_rows) for key, encode in self._parts.items()], axis=1)


def _is_scaled(space: spaces.Space, policy: ActorCriticPolicy) -> bool:
    return policy.normalize_images and is_image_space(space)


def _encoder_for(space: spaces.Space, policy: ActorCriticPolicy) -> Encode:
    """Its result is always a copy: an env's array may be read-only or strided. Reshapes guard the kernels' bounds."""
    width = int(get_flattened_obs_dim(space))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        return partial(_one_hot, sizes.view(np.uint64), np.cumsum(sizes) - sizes, width)
    if _is_scaled(space, policy):
        return lambda images, n_rows: np.divide(images, 255, dtype=np.float32, order="C").reshape(n_rows, width)
    return lambda observations, n_rows: floats(observations, (n_rows, width))


def _one_hot(sizes: np.ndarray, starts: np.ndarray, width: int, observations: Any, n_rows: int) -> np.ndarray:
    indices = np.asarray(observations, np.int64).reshape(n_rows, len(sizes))
    if np.count_nonzero(indices.view(np.uint64) >= sizes):  # a negative index reads as a huge one
        check_indices("observation", indices, sizes)
    features = np.zeros((n_rows, width), np.float32)
    features[np.arange(n_rows)[:, None], indices + starts] = 1
    return features


def floats(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(array, np.float32, order="C").reshape(shape)


def check_indices(what: str, indices: np.ndarray, sizes: Any) -> None:
    valid = (indices >= 0) & (indices < sizes)
    if np.count_nonzero(valid) < valid.size:
        row = indices[~valid.all(axis=1)][0]
        raise ValueError(f"The discrete {what} {row} is outside its space, which counts from 0 and has sizes {sizes}")
