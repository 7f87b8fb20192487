"""Applies the objectives' own formulas to a minibatch."""

import math

import numpy as np

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels.jit import helper
from sb3_ppo_variants.objectives import formulas
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, VALUE_FORMULAS, PolicyTerms, ValueTerms
from sb3_ppo_variants.objectives.loss import ADVANTAGE_EPSILON

for _formula in POLICY_FORMULAS + VALUE_FORMULAS:
    helper(_formula)

# A function passed as an argument would defeat Numba's cache, so the kernels branch on positions.
_CLIPPED = POLICY_FORMULAS.index(formulas.clipped)
_KL_PENALISED = POLICY_FORMULAS.index(formulas.kl_penalised)
_CLAMPED_ERROR = VALUE_FORMULAS.index(formulas.clamped_error)
_MAX_ERROR = VALUE_FORMULAS.index(formulas.max_error)


@helper
def policy_terms(loss: np.ndarray, ratio: float, advantage: float, kl: float) -> PolicyTerms:
    if loss[at.POLICY_FORMULA] == _CLIPPED:
        return formulas.clipped(ratio, advantage, kl, loss[at.COEFFICIENTS])
    if loss[at.POLICY_FORMULA] == _KL_PENALISED:
        return formulas.kl_penalised(ratio, advantage, kl, loss[at.COEFFICIENTS])
    return formulas.unclipped(ratio, advantage, kl)


@helper
def value_terms(loss: np.ndarray, value: float, old_value: float, target: float) -> ValueTerms:
    if loss[at.VALUE_FORMULA] == _CLAMPED_ERROR:
        return formulas.clamped_error(value, old_value, target, loss[at.CLIP_RANGE_VF])
    if loss[at.VALUE_FORMULA] == _MAX_ERROR:
        return formulas.max_error(value, old_value, target, loss[at.CLIP_RANGE_VF])
    return formulas.squared_error(value, old_value, target, loss[at.CLIP_RANGE_VF])


@helper
def _advantage_shift_and_scale(loss: np.ndarray, advantages: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
    if not loss[at.NORMALIZE] or len(rows) == 1:
        return 0.0, 1.0
    mean = squares = 0.0
    for row in rows:
        mean += advantages[row]
    mean /= len(rows)
    for row in rows:
        squares += (advantages[row] - mean) * (advantages[row] - mean)
    return mean, 1 / (math.sqrt(squares / (len(rows) - 1)) + ADVANTAGE_EPSILON)


@helper
def policy_loss(
    loss: np.ndarray, samples: np.ndarray, rows: np.ndarray, log_probs: np.ndarray, kls: np.ndarray
) -> tuple[float, float, float]:
    """The mean loss, approximate KL and clip fraction. ``log_probs`` and ``kls`` become the loss's slopes at them."""
    share = 1 / len(rows)
    shift, scale = _advantage_shift_and_scale(loss, samples[at.ADVANTAGE], rows)
    total = approx_kl = n_clipped = 0.0
    for i in range(len(rows)):
        log_ratio = log_probs[i] - samples[at.OLD_LOG_PROB, rows[i]]
        ratio = np.float64(np.exp(log_ratio))
        advantage = (samples[at.ADVANTAGE, rows[i]] - shift) * scale
        term, d_ratio, d_kl = policy_terms(loss, ratio, advantage, np.float64(kls[i]))
        log_probs[i] = share * d_ratio * ratio
        kls[i] = share * d_kl
        total += term
        approx_kl += ratio - 1 - log_ratio
        n_clipped += abs(ratio - 1) > loss[at.CLIP_RANGE]
    return share * total, share * approx_kl, share * n_clipped


@helper
def value_loss(
    loss: np.ndarray, samples: np.ndarray, rows: np.ndarray, values: np.ndarray, d_values: np.ndarray
) -> tuple[float, float]:
    """The mean loss and the share of clipped values. ``d_values`` gets the slopes, ``vf_coef`` included."""
    share = 1 / len(rows)
    total = n_clipped = 0.0
    for i in range(len(rows)):
        value, old_value = np.float64(values[i, 0]), np.float64(samples[at.OLD_VALUE, rows[i]])
        term, slope = value_terms(loss, value, old_value, np.float64(samples[at.RETURN, rows[i]]))
        d_values[i, 0] = share * loss[at.VF_COEF] * slope
        total += term
        n_clipped += abs(value - old_value) > loss[at.CLIP_RANGE_VF]
    return share * total, share * n_clipped
