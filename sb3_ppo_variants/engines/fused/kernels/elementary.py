"""float32 functions that vectorise, which the C library's do not. Constants are float32, or they would promote."""

import math

import numpy as np

from sb3_ppo_variants.engines.fused.kernels.jit import formula

f32 = np.float32
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)

_LOG2_E = f32(1 / math.log(2))
# log 2 in two parts, so that an integer times the first is exact (Cody and Waite).
_LN2_HIGH = f32(355 / 512)
_LN2_LOW = f32(math.log(2) - 355 / 512)
# Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
_ROUNDER = f32(1.5 * 2**23 + 127)
_T2, _T3, _T4, _T5, _T6, _T7 = (f32(1 / math.factorial(n)) for n in range(2, 8))
# exp is flushed to zero below this, well before its products turn into slow denormals.
_EXP_LIMIT = f32(60)

# Abramowitz and Stegun, formula 7.1.26: erfc to 1.5e-7.
_ERFC_P = f32(0.3275911 / math.sqrt(2))
_E1, _E2, _E3, _E4, _E5 = (f32(a / 2) for a in (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
_NORMAL_PEAK = f32(1 / math.sqrt(2 * math.pi))


@formula
def _exp_parts(x: f32) -> tuple[f32, f32]:
    """``scale`` and ``rest`` such that exp(x) = scale (1 + rest), for |x| < 87."""
    rounded = f32(x * _LOG2_E + _ROUNDER)
    power = rounded - _ROUNDER
    r = x - power * _LN2_HIGH - power * _LN2_LOW
    rest = r + r * r * (_T2 + r * (_T3 + r * (_T4 + r * (_T5 + r * (_T6 + r * _T7)))))
    return np.int32(rounded.view(np.int32) << 23).view(np.float32), rest


@formula
def exp_negative(x: f32) -> f32:
    """exp(x) where it cannot overflow."""
    scale, rest = _exp_parts(x)
    return ZERO if x < -_EXP_LIMIT else scale + scale * rest


@formula
def exp(x: f32) -> f32:
    return f32(np.inf) if x > _EXP_LIMIT else exp_negative(x)


@formula
def expm1_negative(x: f32) -> f32:
    """exp(x) - 1 for x <= 0."""
    scale, rest = _exp_parts(x)
    return -ONE if x < -_EXP_LIMIT else (scale - ONE) + scale * rest


@formula
def tanh(x: f32) -> f32:
    e = expm1_negative(-TWO * abs(x))
    magnitude = -e / (e + TWO)
    return -magnitude if x < ZERO else magnitude


@formula
def sigmoid(x: f32) -> f32:
    e = exp_negative(-abs(x))
    return (e if x < ZERO else ONE) / (ONE + e)


@formula
def normal_cdf_and_pdf(x: f32) -> tuple[f32, f32]:
    bell = exp_negative(-HALF * x * x)
    t = ONE / (ONE + _ERFC_P * abs(x))
    tail = bell * t * (_E1 + t * (_E2 + t * (_E3 + t * (_E4 + t * _E5))))
    return (tail if x < ZERO else ONE - tail), _NORMAL_PEAK * bell
