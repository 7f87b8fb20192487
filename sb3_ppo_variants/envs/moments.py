"""The arithmetic of ``VecNormalize``, compiled. Operations keep SB3's order and precision, and so its very bits."""

import math
from pathlib import Path

import numpy as np
from numba import float32, float64, int64
from numba.extending import register_jitable

from sb3_ppo_variants.compiling import Kernels

KERNELS = Kernels([Path(__file__)], error_model="numpy")
_VECTOR = float64[::1]


@register_jitable(error_model="numpy")
def merged(mean: float, var: float, count: float, batch_mean: float, squares: float, size: int) -> tuple[float, float]:
    """The mean and variance with a batch counted in (Chan et al. 1979). ``squares`` sums its squared deviations."""
    delta, total = batch_mean - mean, count + size
    return mean + delta * size / total, (var * count + squares + delta * delta * count * size / total) / total


@register_jitable(error_model="numpy")
def standardised(deviation: float, std: float, limit: float) -> float:
    value = deviation / std
    return limit if value > limit else -limit if value < -limit else value  # a NaN stays one


@KERNELS.declare(_VECTOR, _VECTOR, _VECTOR, float64, _VECTOR, int64, float64, float64, float32[::1])
def absorb(
    batch: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    count: float,
    moments: np.ndarray,
    size: int,
    epsilon: float,
    limit: float,
    out: np.ndarray,
) -> None:
    """Count ``size`` rows into ``mean`` and ``var``, in place, and then normalise the flat ``batch``.

    :param moments: The batch's means, and then for several rows its sums of squared deviations
    """
    width = len(mean)
    if len(var) != width or len(out) != len(batch) or len(batch) % width or len(moments) < min(size, 2) * width:
        raise ValueError("The observations do not have the shape of the normaliser's statistics")
    for i in range(width):
        if size:
            mean[i], var[i] = merged(mean[i], var[i], count, moments[i], moments[width + i] if size > 1 else 0.0, size)
        std = math.sqrt(var[i] + epsilon)
        for place in range(i, len(batch), width):
            out[place] = standardised(batch[place] - mean[i], std, limit)
