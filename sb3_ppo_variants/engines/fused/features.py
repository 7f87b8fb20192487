"""Observations as the float32 rows that SB3's preprocessing and ``FlattenExtractor`` would make of them."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space


class Encoder:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        space = policy.observation_space
        self._width = int(get_flattened_obs_dim(space))
        self._is_image = policy.normalize_images and is_image_space(space)
        self._sizes = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            self._sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
            self._starts = np.cumsum(self._sizes) - self._sizes

    def __call__(self, observations: Any, n_rows: int) -> np.ndarray:
        if self._sizes is not None:
            return self._one_hot(np.asarray(observations, np.int64).reshape(n_rows, len(self._sizes)))
        # Always a copy: an env's array may be read-only or strided. The reshape guards the kernels' bounds.
        features = np.array(observations, np.float32, order="C").reshape(n_rows, self._width)
        if self._is_image:
            features /= 255
        return features

    def _one_hot(self, indices: np.ndarray) -> np.ndarray:
        check_indices("observation", indices, self._sizes)
        features = np.zeros((len(indices), self._width), np.float32)
        features[np.arange(len(indices))[:, None], indices + self._starts] = 1
        return features


def check_indices(what: str, indices: np.ndarray, sizes: Any) -> None:
    valid = (indices >= 0) & (indices < sizes)
    if np.count_nonzero(valid) < valid.size:
        row = indices[~valid.all(axis=1)][0]
        raise ValueError(f"The discrete {what} {row} is outside its space, which counts from 0 and has sizes {sizes}")
