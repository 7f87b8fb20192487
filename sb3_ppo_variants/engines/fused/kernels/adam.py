"""The gradient's norm, and torch's Adam step, over flat arrays."""

import math

import numpy as np

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels.elementary import ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import (
    DoubleVector,
    IntegerMatrix,
    Vector,
    helper,
    kernel,
    summing_helper,
)
from sb3_ppo_variants.objectives.loss import ACTOR, CRITIC

# The moments of dead ReLU units would otherwise decay into denormals, which are slow.
_NEGLIGIBLE = np.float32(1e-34)


@summing_helper
def _sum_of_squares(vector: np.ndarray) -> np.float32:
    # In float32, this overflows before Adam's second moment can.
    total = ZERO
    for i in range(len(vector)):
        total += vector[i] * vector[i]
    return total


@kernel(nogil=True)
def squared_norm(first: Vector, second: Vector) -> float:
    """Of two vectors joined. It equals the sum of a call for each, to the last bit."""
    return np.float64(_sum_of_squares(first)) + np.float64(_sum_of_squares(second))


@kernel(nogil=True)
def step(
    weights: Vector,
    gradients: Vector,
    means: Vector,
    squares: Vector,
    step_counts: Vector,
    spans: IntegerMatrix,
    options: DoubleVector,
    parts: int,
    gradient_scale: float,
    actor_rate: float,
    critic_rate: float,
) -> None:
    """``options`` holds both betas, eps, the L2 weight decay and the decoupled weight decay."""
    for index in range(2):
        if parts & (CRITIC if index else ACTOR):
            i, j = spans[index, at.START], spans[index, at.STOP]
            counts = step_counts[spans[index, at.FIRST_COUNT] : spans[index, at.LAST_COUNT]]
            rate = critic_rate if index else actor_rate
            _step(weights[i:j], gradients[i:j], means[i:j], squares[i:j], counts, gradient_scale, rate, options)


@helper
def _step(
    weights: np.ndarray,
    gradients: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    step_counts: np.ndarray,
    gradient_scale: float,
    rate: float,
    options: np.ndarray,
) -> None:
    beta1, beta2 = options[0], options[1]
    for i in range(len(step_counts)):
        step_counts[i] += 1
    count = np.float64(step_counts[0])
    step_size = np.float32(rate / (1 - beta1**count))
    correction = np.float32(1 / math.sqrt(1 - beta2**count))
    scale, eps, l2 = np.float32(gradient_scale), np.float32(options[2]), np.float32(options[3])
    kept = np.float32(1 - rate * options[4])
    mean_gain, square_kept, square_gain = np.float32(1 - beta1), np.float32(beta2), np.float32(1 - beta2)
    for i in range(len(weights)):
        gradient = scale * gradients[i] + l2 * weights[i]
        mean = means[i] + mean_gain * (gradient - means[i])
        square = square_kept * squares[i] + square_gain * gradient * gradient
        means[i] = ZERO if abs(mean) < _NEGLIGIBLE else mean
        squares[i] = ZERO if square < _NEGLIGIBLE else square
        weights[i] = kept * weights[i] - step_size * mean / (np.sqrt(square) * correction + eps)
