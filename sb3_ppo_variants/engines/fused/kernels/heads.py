"""The action distributions: sampling, log-probability, entropy, KL, and their gradients.

``parameters`` has a row a sample: log-probabilities (categorical), logits (Bernoulli) or means (Gaussian).
``log_std`` has a row a sample too, or one row for all.

gSDE (Raffin et al. 2021) has a table of deviations, (latent features, actions). An action's variance is the squared
features times the squared table, and the features count as constants.
"""

import math

import numpy as np
from numba import carray

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import elementary as fn
from sb3_ppo_variants.engines.fused.kernels.elementary import HALF, ONE, TWO, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import address, helper, summing_helper

_HALF_LOG_2PI = np.float32(0.5 * math.log(2 * math.pi))
# A masked logit. It is finite, so its probability of exactly zero keeps it out of every sum and gradient.
_ILLEGAL = np.float32(-1e30)
_SDE_EPSILON = np.float32(at.SDE_EPSILON)


@helper
def _log_sigmoid(x: np.float32) -> np.float32:
    return (x if x < ZERO else ZERO) - np.log1p(fn.exp_negative(-abs(x)))


@summing_helper
def to_parameters(head: np.ndarray, outputs: np.ndarray, masks: np.ndarray) -> None:
    """Turn the actor's outputs into ``parameters``, in place. ``masks`` is shaped as they are, or empty."""
    if head[at.DISTRIBUTION] != at.CATEGORICAL:
        return
    for row in range(len(masks)):
        for j in range(masks.shape[1]):
            outputs[row, j] = outputs[row, j] if masks[row, j] != ZERO else _ILLEGAL
    for row in range(len(outputs)):
        start = 0
        for group in range(at.GROUP_SIZES, len(head)):
            logits = outputs[row, start : start + head[group]]
            start += head[group]
            peak = logits[0]
            for j in range(len(logits)):
                peak = logits[j] if logits[j] > peak else peak
            total = ZERO
            for j in range(len(logits)):
                logits[j] -= peak
                total += fn.exp_negative(logits[j])
            log_total = np.log(total)
            for j in range(len(logits)):
                logits[j] -= log_total


@helper
def sample(
    head: np.ndarray, parameters: np.ndarray, log_std: np.ndarray, noise: np.ndarray, actions: np.ndarray
) -> None:
    """``noise`` is shaped as ``actions``: standard normal for a Gaussian, and otherwise uniform on [0, 1)."""
    for row in range(len(actions)):
        start = 0
        for dim in range(actions.shape[1]):
            if head[at.DISTRIBUTION] == at.GAUSSIAN:
                actions[row, dim] = parameters[row, dim] + fn.exp(log_std[0, dim]) * noise[row, dim]
            elif head[at.DISTRIBUTION] == at.BERNOULLI:
                actions[row, dim] = ONE if noise[row, dim] < fn.sigmoid(parameters[row, dim]) else ZERO
            else:
                # Rounding can leave the total below the draw: then the last possible outcome is taken.
                choice, total = 0, 0.0
                for j in range(head[at.GROUP_SIZES + dim]):
                    probability = fn.exp_negative(parameters[row, start + j])
                    choice = j if probability > ZERO else choice
                    total += float(probability)
                    if total > noise[row, dim]:
                        break
                actions[row, dim] = choice
                start += head[at.GROUP_SIZES + dim]


@helper
def mode(head: np.ndarray, parameters: np.ndarray, actions: np.ndarray) -> None:
    for row in range(len(actions)):
        start = 0
        for dim in range(actions.shape[1]):
            if head[at.DISTRIBUTION] == at.GAUSSIAN:
                actions[row, dim] = parameters[row, dim]
            elif head[at.DISTRIBUTION] == at.BERNOULLI:
                actions[row, dim] = ONE if parameters[row, dim] > ZERO else ZERO
            else:
                choice = 0
                for j in range(head[at.GROUP_SIZES + dim]):
                    choice = j if parameters[row, start + j] > parameters[row, start + choice] else choice
                actions[row, dim] = choice
                start += head[at.GROUP_SIZES + dim]


@summing_helper
def explore(latent: np.ndarray, matrices: np.ndarray, first_env: int, actions: np.ndarray) -> None:
    """Add gSDE's noise. ``matrices`` is (envs, actions, latent features), or has one matrix for all envs."""
    for row in range(len(actions)):
        env = (first_env + row) % len(matrices)
        for dim in range(actions.shape[1]):
            noise = ZERO
            for i in range(latent.shape[1]):
                noise += latent[row, i] * matrices[env, dim, i]
            actions[row, dim] += noise


@helper
def log_probs(
    head: np.ndarray, parameters: np.ndarray, log_std: np.ndarray, actions: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(actions)):
        out[row] = ZERO
    start = 0
    for dim in range(actions.shape[1]):
        if head[at.DISTRIBUTION] == at.GAUSSIAN:
            log_scale = inverse_std = ZERO
            for row in range(len(actions)):
                if row < len(log_std):
                    log_scale, inverse_std = log_std[row, dim], fn.exp(-log_std[row, dim])
                z = (actions[row, dim] - parameters[row, dim]) * inverse_std
                out[row] -= HALF * z * z + log_scale + _HALF_LOG_2PI
        elif head[at.DISTRIBUTION] == at.BERNOULLI:
            for row in range(len(actions)):
                logit = parameters[row, dim]
                out[row] += _log_sigmoid(logit if actions[row, dim] else -logit)
        else:
            for row in range(len(actions)):
                out[row] += parameters[row, start + int(actions[row, dim])]
            start += head[at.GROUP_SIZES + dim]


@summing_helper
def kls(
    head: np.ndarray, old: np.ndarray, old_log_std: np.ndarray, new: np.ndarray, log_std: np.ndarray, out: np.ndarray
) -> None:
    """KL(old || new)."""
    for row in range(len(new)):
        out[row] = ZERO
    if head[at.DISTRIBUTION] == at.GAUSSIAN:
        for dim in range(new.shape[1]):
            inverse_std = spread = ZERO
            for row in range(len(new)):
                if row < len(log_std):
                    inverse_std, log_scale = fn.exp(-log_std[row, dim]), old_log_std[row, dim] - log_std[row, dim]
                    spread = HALF * np.expm1(log_scale + log_scale) - log_scale
                shift = (old[row, dim] - new[row, dim]) * inverse_std
                out[row] += spread + HALF * shift * shift
    elif head[at.DISTRIBUTION] == at.BERNOULLI:
        for row in range(len(new)):
            for dim in range(new.shape[1]):
                a, b = old[row, dim], new[row, dim]
                out[row] += fn.sigmoid(a) * (_log_sigmoid(a) - _log_sigmoid(b))
                out[row] += fn.sigmoid(-a) * (_log_sigmoid(-a) - _log_sigmoid(-b))
    else:
        for row in range(len(new)):
            total = ZERO
            for j in range(new.shape[1]):
                total += fn.exp_negative(old[row, j]) * (old[row, j] - new[row, j])
            out[row] = total


@summing_helper
def backward(
    head: np.ndarray,
    old: np.ndarray,
    old_log_std: np.ndarray,
    new: np.ndarray,
    log_std: np.ndarray,
    actions: np.ndarray,
    d_log_prob: np.ndarray,
    d_kl: np.ndarray,
    d_entropy: np.float32,
    reverse_kl: bool,
    d_outputs: np.ndarray,
    d_log_std: np.ndarray,
) -> float:
    """Chain the loss's slopes, the first three ``d_`` arguments, back to the actor's outputs and ``log_std``.

    :return: The sum of the samples' entropies, which comes out on the way
    """
    rows = len(new)
    total_entropy = 0.0
    start = 0
    for dim in range(actions.shape[1]):
        if head[at.DISTRIBUTION] == at.GAUSSIAN:
            inverse_std = kl_precision = spread_slope = entropy = total = ZERO
            for row in range(rows):
                if row < len(log_std):
                    inverse_std, entropy = fn.exp(-log_std[row, dim]), HALF + _HALF_LOG_2PI + log_std[row, dim]
                    growth = TWO * (log_std[row, dim] - old_log_std[row, dim])
                    kl_precision = fn.exp(-TWO * (old_log_std if reverse_kl else log_std)[row, dim])
                    if growth == ZERO:  # as it is whenever no KL is needed
                        spread_slope = ZERO
                    elif reverse_kl:
                        spread_slope = np.expm1(growth)
                    else:
                        spread_slope = -np.expm1(-growth)
                    total = ZERO
                z = (actions[row, dim] - new[row, dim]) * inverse_std
                shift = new[row, dim] - old[row, dim]
                d_outputs[row, dim] = d_log_prob[row] * z * inverse_std + d_kl[row] * shift * kl_precision
                kl_slope = spread_slope if reverse_kl else spread_slope - shift * shift * kl_precision
                total += d_log_prob[row] * (z * z - ONE) + d_kl[row] * kl_slope + d_entropy
                d_log_std[min(row, len(log_std) - 1), dim] = total
                total_entropy += float(entropy)
        elif head[at.DISTRIBUTION] == at.BERNOULLI:
            for row in range(rows):
                logit = new[row, dim]
                on, off = fn.sigmoid(logit), fn.sigmoid(-logit)
                kl_slope = on * off * (logit - old[row, dim]) if reverse_kl else on - fn.sigmoid(old[row, dim])
                d_outputs[row, dim] = (
                    d_log_prob[row] * (off if actions[row, dim] else -on)
                    + d_kl[row] * kl_slope
                    - d_entropy * logit * on * off
                )
                total_entropy -= float(on * _log_sigmoid(logit) + off * _log_sigmoid(-logit))
        else:
            stop = start + head[at.GROUP_SIZES + dim]
            for row in range(rows):
                log_p, old_log_p, slope = new[row, start:stop], old[row, start:stop], d_outputs[row, start:stop]
                entropy = reverse = ZERO
                for j in range(len(log_p)):
                    slope[j] = fn.exp_negative(log_p[j])
                    entropy -= slope[j] * log_p[j]
                    reverse += slope[j] * (log_p[j] - old_log_p[j])
                from_log_prob, from_kl = d_log_prob[row], d_kl[row]
                for j in range(len(log_p)):
                    p = slope[j]
                    kl_slope = (
                        p * (log_p[j] - old_log_p[j] - reverse) if reverse_kl else p - fn.exp_negative(old_log_p[j])
                    )
                    slope[j] = from_kl * kl_slope - p * (from_log_prob + d_entropy * (log_p[j] + entropy))
                slope[int(actions[row, dim])] += from_log_prob
                total_entropy += float(entropy)
            start = stop
    return total_entropy


@helper
def _sde_table(head: np.ndarray, weights: np.ndarray, n_features: int) -> tuple[np.ndarray, np.ndarray]:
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
                stds[column, i], slopes[column, i] = np.log1p(x + _SDE_EPSILON) + ONE, ONE / (ONE + x + _SDE_EPSILON)
    return stds, slopes


@summing_helper
def log_stds(head: np.ndarray, weights: np.ndarray, latent: np.ndarray) -> np.ndarray:
    """Meaningless for a head that is not Gaussian."""
    n_actions = len(head) - at.GROUP_SIZES
    if not head[at.SDE_COLUMNS]:
        return carray(address(weights, head[at.LOG_STD_OFFSET]), (1, n_actions))
    stds, _ = _sde_table(head, weights, latent.shape[1])
    out = np.empty((len(latent), n_actions), np.float32)
    for row in range(len(latent)):
        for dim in range(n_actions):
            column, variance = dim % len(stds), ZERO
            for i in range(latent.shape[1]):
                term = latent[row, i] * stds[column, i]
                variance += term * term
            out[row, dim] = HALF * np.log(variance + _SDE_EPSILON)
    return out


@helper
def log_std_backward(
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
    stds, slopes = _sde_table(head, weights, n_features)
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
