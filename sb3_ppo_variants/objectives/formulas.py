"""Per-sample losses, each with its slopes.

They use arithmetic and comparisons alone, so the same code runs on torch tensors and, compiled, on Numba's scalars.
A comparison times a number stands in for ``where``. Losses are minimised: they are the negated objectives.
"""

from collections.abc import Callable
from typing import Any

Samples = Any  # a tensor of shape (batch,), or one float under Numba
PolicyTerms = tuple[Samples, Samples, float]  # loss, d loss / d ratio, d loss / d KL
ValueTerms = tuple[Samples, Samples]  # loss, d loss / d value
PolicyFormula = Callable[..., PolicyTerms]
ValueFormula = Callable[[Samples, Samples, Samples, float], ValueTerms]

# Stands in for an infinite clip range, which a false comparison would turn into NaN.
_WIDEST = 1e18


def unclipped(ratio: Samples, advantage: Samples, kl: Samples) -> PolicyTerms:
    """-r A (Schulman et al. 2017)."""
    slope = -advantage
    return slope * ratio, slope, 0.0


def clipped(ratio: Samples, advantage: Samples, kl: Samples, clip_range: float) -> PolicyTerms:
    """-min(r A, clip(r, 1 - eps, 1 + eps) A) (Schulman et al. 2017)."""
    # Clipping caps the gain over r = 1 at eps |A|, and leaves a loss as it is.
    gain = (ratio - 1) * advantage
    cap = min(clip_range, _WIDEST) * abs(advantage)
    free = gain <= cap
    return -(advantage + free * gain + (gain > cap) * cap), free * -advantage, 0.0


def kl_penalised(ratio: Samples, advantage: Samples, kl: Samples, kl_coef: float) -> PolicyTerms:
    """-(r A - beta KL) (Schulman et al. 2017)."""
    slope = -advantage
    return slope * ratio + kl_coef * kl, slope, kl_coef


def clipped_and_penalised(
    ratio: Samples, advantage: Samples, kl: Samples, clip_range: float, kl_coef: float
) -> PolicyTerms:
    """The clipped loss plus beta KL (Schulman et al. 2017, section 4)."""
    loss, slope, _ = clipped(ratio, advantage, kl, clip_range)
    return loss + kl_coef * kl, slope, kl_coef


def dual_clipped(ratio: Samples, advantage: Samples, kl: Samples, clip_range: float, limit: float) -> PolicyTerms:
    """The clipped loss, but at most -c A where A < 0 (arXiv 1912.09729)."""
    loss, slope, _ = clipped(ratio, advantage, kl, clip_range)
    capped = (advantage < 0) * (loss > -limit * advantage)
    free = capped == 0
    return free * loss - capped * limit * advantage, free * slope, 0.0


def asymmetric_clipped(ratio: Samples, advantage: Samples, kl: Samples, low: float, high: float) -> PolicyTerms:
    """-min(r A, clip(r, 1 - low, 1 + high) A) (arXiv 2503.14476)."""
    # Only the upper bound can bind where A > 0, and only the lower one where A < 0.
    upper, upper_slope, _ = clipped(ratio, advantage, kl, high)
    lower, lower_slope, _ = clipped(ratio, advantage, kl, low)
    gains, loses = advantage > 0, advantage <= 0
    return gains * upper + loses * lower, gains * upper_slope + loses * lower_slope, 0.0


def simple(ratio: Samples, advantage: Samples, kl: Samples, epsilon: float) -> PolicyTerms:
    """-(r A - |A| (r - 1)^2 / (2 eps)): Simple Policy Optimization (Xie et al. 2025)."""
    pull = abs(advantage) * (ratio - 1) / epsilon
    return pull * (ratio - 1) / 2 - ratio * advantage, pull - advantage, 0.0


def squared_error(value: Samples, old_value: Samples, target: Samples, clip_range: float) -> ValueTerms:
    """(V - R)^2."""
    error = value - target
    return error * error, 2 * error


def clamped_error(value: Samples, old_value: Samples, target: Samples, clip_range: float) -> ValueTerms:
    """(Vc - R)^2 with Vc = V_old + clip(V - V_old, -c, c), as in Stable-Baselines3."""
    change, limit = value - old_value, min(clip_range, _WIDEST)
    inside = abs(change) <= limit
    change = inside * change + (change > limit) * limit - (change < -limit) * limit
    loss, slope = squared_error(old_value + change, old_value, target, clip_range)
    return loss, inside * slope


def max_error(value: Samples, old_value: Samples, target: Samples, clip_range: float) -> ValueTerms:
    """max((V - R)^2, (Vc - R)^2), as in OpenAI Baselines but without its factor of one half."""
    plain, plain_slope = squared_error(value, old_value, target, clip_range)
    clamped, clamped_slope = clamped_error(value, old_value, target, clip_range)
    take_plain = plain >= clamped
    take_clamped = plain < clamped
    return take_plain * plain + take_clamped * clamped, take_plain * plain_slope + take_clamped * clamped_slope


# The fused engine names a formula by its position here.
POLICY_FORMULAS: tuple[PolicyFormula, ...] = (
    unclipped,
    clipped,
    kl_penalised,
    clipped_and_penalised,
    dual_clipped,
    asymmetric_clipped,
    simple,
)
VALUE_FORMULAS: tuple[ValueFormula, ...] = (squared_error, clamped_error, max_error)

VALUE_CLIP_MODES: dict[str, ValueFormula] = {"clamp": clamped_error, "max": max_error}
