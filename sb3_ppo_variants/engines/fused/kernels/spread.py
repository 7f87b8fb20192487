"""The log standard deviations of a Gaussian head: one row for all samples, or under gSDE a row a sample.

gSDE (Raffin et al. 2021) has a table of deviations, (latent features, actions). An action's variance is the squared
features times the squared table, and the features count as constants.
"""

import numpy as np
from numba import carray

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import elementary as fn
from sb3_ppo_variants.engines.fused.kernels.elementary import HALF, ONE, TWO, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import address, helper, summing_helper

_EPSILON = np.float32(at.SDE_EPSILON)


@helper
def _table(head: np.ndarray, weights: np.ndarray, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """gSDE's deviations and their slopes, a row for each column of ``log_std``."""
    n_columns = head[at.SDE_COLUMNS]
    stds, slopes = np.empty((n_columns, n_features), np.float32), np.empty((n_columns, n_features), np.float32)
    log_std = carray(address(weights, head[at.LOG_STD_OFFSET]), (n_features, n_columns))
    for column in range(n_columns):
        for i in range(n_features):
            stds[column, i] = log_std[i, column]
        for i in range(n_features):
            slopes[column, i] = fn.exp(stds[column, i])
        for i in range(n_features):
            x = stds[column, i]
            stds[column, i] = slopes[column, i]
            if head[at.SDE_EXPLN] and x > ZERO:
                stds[column, i], slopes[column, i] = np.log1p(x + _EPSILON) + ONE, ONE / (ONE + x + _EPSILON)
    return stds, slopes


@summing_helper
def log_stds(head: np.ndarray, weights: np.ndarray, latent: np.ndarray) -> np.ndarray:
    """Meaningless for a head that is not Gaussian."""
    n_actions = len(head) - at.GROUP_SIZES
    if not head[at.SDE_COLUMNS]:
        return carray(address(weights, head[at.LOG_STD_OFFSET]), (1, n_actions))
    stds, _ = _table(head, weights, latent.shape[1])
    out = np.empty((len(latent), n_actions), np.float32)
    for row in range(len(latent)):
        for dim in range(n_actions):
            column, variance = dim % len(stds), ZERO
            for i in range(latent.shape[1]):
                term = latent[row, i] * stds[column, i]
                variance += term * term
            out[row, dim] = HALF * np.log(variance + _EPSILON)
    return out


@helper
def backward(
    head: np.ndarray,
    weights: np.ndarray,
    latent: np.ndarray,
    log_std: np.ndarray,
    d_log_std: np.ndarray,
    gradients: np.ndarray,
    adding: bool,
) -> None:
    """Chain the slopes at the result of ``log_stds`` back to the parameter. Set its gradient, or add to it."""
    gradient, n_columns, n_features = gradients[head[at.LOG_STD_OFFSET] :], head[at.SDE_COLUMNS], latent.shape[1]
    if not n_columns:
        for dim in range(log_std.shape[1]):
            gradient[dim] = d_log_std[0, dim] + (gradient[dim] if adding else ZERO)
        return
    stds, slopes = _table(head, weights, n_features)
    totals = np.empty((n_columns, n_features), np.float32)
    totals.fill(ZERO)
    for row in range(len(latent)):
        for dim in range(log_std.shape[1]):
            column, share = dim % n_columns, d_log_std[row, dim] * fn.exp(-TWO * log_std[row, dim])
            for i in range(n_features):
                totals[column, i] += share * latent[row, i] * latent[row, i]
    for column in range(n_columns):
        for i in range(n_features):
            before = gradient[i * n_columns + column] if adding else ZERO
            gradient[i * n_columns + column] = before + totals[column, i] * stds[column, i] * slopes[column, i]
