"""The arithmetic of ``VecNormalize``, compiled. Operations keep SB3's order and precision, and so its very bits."""

import math
from pathlib import Path

import numpy as np
from numba import float32, float64
from numba.extending import register_jitable

from sb3_ppo_variants.compiling import Kernels

KERNELS = Kernels([Path(__file__)], error_model="numpy")
_VECTOR = float64[::1]


@KERNELS.declare(_VECTOR, _VECTOR, float64, _VECTOR, _VECTOR, float64)
def merge(
    mean: np.ndarray, var: np.ndarray, count: float, batch_mean: np.ndarray, batch_squares: np.ndarray, size: float
) -> None:
    """Update ``mean`` and ``var`` in place (Chan et al. 1979). ``batch_squares`` sums the squared deviations."""
    total = count + size
    for i in range(len(mean)):
        delta = batch_mean[i] - mean[i]
        mean[i] += delta * size / total
        var[i] = (var[i] * count + batch_squares[i] + delta * delta * count * size / total) / total


@register_jitable(error_model="numpy")
def _standardised(deviation: float, var: float, epsilon: float, limit: float) -> float:
    value = deviation / math.sqrt(var + epsilon)
    return limit if value > limit else -limit if value < -limit else value  # a NaN stays one


@KERNELS.declare(float64[:, ::1], _VECTOR, _VECTOR, float64, float64, float32[::1])
def standardise(
    batch: np.ndarray, mean: np.ndarray, var: np.ndarray, epsilon: float, limit: float, flat_out: np.ndarray
) -> None:
    for row in range(len(batch)):
        for i in range(len(mean)):
            flat_out[row * len(mean) + i] = _standardised(batch[row, i] - mean[i], var[i], epsilon, limit)


@KERNELS.declare(_VECTOR, float64, float64, float64, float32[::1])
def scale(rewards: np.ndarray, var: float, epsilon: float, limit: float, out: np.ndarray) -> None:
    for i in range(len(rewards)):
        out[i] = _standardised(rewards[i], var, epsilon, limit)
