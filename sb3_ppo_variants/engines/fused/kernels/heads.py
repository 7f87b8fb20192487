"""The action distributions: sampling, log-probability, entropy, KL(old || new), and their gradients.

``parameters`` has a row a sample: log-probabilities (categorical), logits (Bernoulli) or means (Gaussian).
"""

import math

import numpy as np

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import elementary as fn
from sb3_ppo_variants.engines.fused.kernels.elementary import HALF, ONE, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import helper, summing_helper

_HALF_LOG_2PI = np.float32(0.5 * math.log(2 * math.pi))
# A masked logit. It is finite, so its probability of exactly zero keeps it out of every sum and gradient.
_ILLEGAL = np.float32(-1e30)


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
                actions[row, dim] = parameters[row, dim] + np.exp(log_std[dim]) * noise[row, dim]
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
def log_probs(
    head: np.ndarray, parameters: np.ndarray, log_std: np.ndarray, actions: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(actions)):
        out[row] = ZERO
    start = 0
    for dim in range(actions.shape[1]):
        if head[at.DISTRIBUTION] == at.GAUSSIAN:
            inverse_std = np.exp(-log_std[dim])
            for row in range(len(actions)):
                z = (actions[row, dim] - parameters[row, dim]) * inverse_std
                out[row] -= HALF * z * z + log_std[dim] + _HALF_LOG_2PI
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
    for row in range(len(new)):
        out[row] = ZERO
    if head[at.DISTRIBUTION] == at.GAUSSIAN:
        for dim in range(new.shape[1]):
            inverse_std = np.exp(-log_std[dim])
            log_scale = old_log_std[dim] - log_std[dim]
            spread = HALF * np.expm1(log_scale + log_scale) - log_scale
            for row in range(len(new)):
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
            inverse_std = np.exp(-log_std[dim])
            spread_slope = -np.expm1((old_log_std[dim] - log_std[dim]) * np.float32(2))
            total = ZERO
            for row in range(rows):
                z = (actions[row, dim] - new[row, dim]) * inverse_std
                shift = (new[row, dim] - old[row, dim]) * inverse_std
                d_outputs[row, dim] = (d_log_prob[row] * z + d_kl[row] * shift) * inverse_std
                total += d_log_prob[row] * (z * z - ONE) + d_kl[row] * (spread_slope - shift * shift) + d_entropy
            d_log_std[dim] = total
            total_entropy += rows * (HALF + _HALF_LOG_2PI + log_std[dim])
        elif head[at.DISTRIBUTION] == at.BERNOULLI:
            for row in range(rows):
                logit = new[row, dim]
                on, off = fn.sigmoid(logit), fn.sigmoid(-logit)
                d_outputs[row, dim] = (
                    d_log_prob[row] * (off if actions[row, dim] else -on)
                    + d_kl[row] * (on - fn.sigmoid(old[row, dim]))
                    - d_entropy * logit * on * off
                )
                total_entropy -= float(on * _log_sigmoid(logit) + off * _log_sigmoid(-logit))
        else:
            stop = start + head[at.GROUP_SIZES + dim]
            for row in range(rows):
                log_p, old_log_p, slope = new[row, start:stop], old[row, start:stop], d_outputs[row, start:stop]
                entropy = ZERO
                for j in range(len(log_p)):
                    slope[j] = fn.exp_negative(log_p[j])
                    entropy -= slope[j] * log_p[j]
                from_log_prob, from_kl = d_log_prob[row], d_kl[row]
                for j in range(len(log_p)):
                    p = slope[j]
                    slope[j] = -p * (from_log_prob + d_entropy * (log_p[j] + entropy))
                    slope[j] += from_kl * (p - fn.exp_negative(old_log_p[j]))
                slope[int(actions[row, dim])] += from_log_prob
                total_entropy += float(entropy)
            start = stop
    return total_entropy
