"""Applies the objectives' own formulas to a minibatch."""

import math

import numpy as np

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import jit
from sb3_ppo_variants.engines.fused.kernels.jit import helper
from sb3_ppo_variants.objectives import formulas
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, VALUE_FORMULAS, PolicyTerms, ValueTerms
from sb3_ppo_variants.objectives.loss import ADVANTAGE_EPSILON

for _formula in POLICY_FORMULAS + VALUE_FORMULAS:
    jit.formula(_formula)

# A function passed as an argument would defeat Numba's cache, so the kernels branch on positions.
_CLIPPED = POLICY_FORMULAS.index(formulas.clipped)
_KL_PENALISED = POLICY_FORMULAS.index(formulas.kl_penalised)
_CLIPPED_AND_PENALISED = POLICY_FORMULAS.index(formulas.clipped_and_penalised)
_DUAL_CLIPPED = POLICY_FORMULAS.index(formulas.dual_clipped)
_ASYMMETRIC_CLIPPED = POLICY_FORMULAS.index(formulas.asymmetric_clipped)
_SIMPLE = POLICY_FORMULAS.index(formulas.simple)
_CLAMPED_ERROR = VALUE_FORMULAS.index(formulas.clamped_error)
_MAX_ERROR = VALUE_FORMULAS.index(formulas.max_error)


@jit.formula
def policy_terms(loss: np.ndarray, ratio: float, advantage: float, kl: float) -> PolicyTerms:
    formula, first, second = loss[at.POLICY_FORMULA], loss[at.COEFFICIENTS], loss[at.COEFFICIENTS + 1]
    if formula == _CLIPPED:
        return formulas.clipped(ratio, advantage, kl, first)
    if formula == _KL_PENALISED:
        return formulas.kl_penalised(ratio, advantage, kl, first)
    if formula == _CLIPPED_AND_PENALISED:
        return formulas.clipped_and_penalised(ratio, advantage, kl, first, second)
    if formula == _DUAL_CLIPPED:
        return formulas.dual_clipped(ratio, advantage, kl, first, second)
    if formula == _ASYMMETRIC_CLIPPED:
        return formulas.asymmetric_clipped(ratio, advantage, kl, first, second)
    if formula == _SIMPLE:
        return formulas.simple(ratio, advantage, kl, first)
    return formulas.unclipped(ratio, advantage, kl)


@jit.formula
def value_terms(loss: np.ndarray, value: float, old_value: float, target: float) -> ValueTerms:
    if loss[at.VALUE_FORMULA] == _CLAMPED_ERROR:
        return formulas.clamped_error(value, old_value, target, loss[at.CLIP_RANGE_VF])
    if loss[at.VALUE_FORMULA] == _MAX_ERROR:
        return formulas.max_error(value, old_value, target, loss[at.CLIP_RANGE_VF])
    return formulas.squared_error(value, old_value, target, loss[at.CLIP_RANGE_VF])


@helper
def advantage_shift_and_scale(loss: np.ndarray, advantages: np.ndarray, rows: np.ndarray) -> tuple[float, float]:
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
    loss: np.ndarray,
    samples: np.ndarray,
    rows: np.ndarray,
    share: float,
    normalisation: tuple[float, float],
    log_probs: np.ndarray,
    kls: np.ndarray,
) -> tuple[float, float, float, float]:
    """Sums of the loss, the approximate KL, the clipped samples and the KL.

    ``log_probs`` and ``kls`` become the slopes at them of the loss times ``share``.
    """
    shift, scale = normalisation
    total = approx_kl = n_clipped = total_kl = 0.0
    for i in range(len(rows)):
        log_ratio = log_probs[i] - samples[at.OLD_LOG_PROB, rows[i]]
        ratio = np.float64(np.exp(log_ratio))
        approx_kl += ratio - 1 - log_ratio
        advantage = (samples[at.ADVANTAGE, rows[i]] - shift) * scale
        if loss[at.MOVED_REFERENCE]:
            reference = samples[at.REFERENCE_LOG_PROB, rows[i]]
            ratio = np.float64(np.exp(log_probs[i] - reference))
            advantage *= np.exp(reference - samples[at.OLD_LOG_PROB, rows[i]])
        term, d_ratio, d_kl = policy_terms(loss, ratio, advantage, np.float64(kls[i]))
        total += term
        total_kl += kls[i]
        n_clipped += abs(ratio - 1) > loss[at.CLIP_RANGE]
        log_probs[i] = share * d_ratio * ratio
        kls[i] = share * d_kl
    return total, approx_kl, n_clipped, total_kl


@helper
def value_loss(
    loss: np.ndarray, samples: np.ndarray, rows: np.ndarray, share: float, values: np.ndarray, d_values: np.ndarray
) -> tuple[float, float]:
    """Sums of the loss and the clipped values. ``d_values`` gets the slopes, times ``share`` and ``vf_coef``."""
    total = n_clipped = 0.0
    for i in range(len(rows)):
        value, old_value = np.float64(values[i, 0]), np.float64(samples[at.OLD_VALUE, rows[i]])
        term, slope = value_terms(loss, value, old_value, np.float64(samples[at.RETURN, rows[i]]))
        d_values[i, 0] = share * loss[at.VF_COEF] * slope
        total += term
        n_clipped += abs(value - old_value) > loss[at.CLIP_RANGE_VF]
    return total, n_clipped
