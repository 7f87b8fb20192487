"""Settings that are either a number or a function of the progress remaining, from 1 down to 0."""

from collections.abc import Callable
from typing import Any

from sb3_ppo_variants.checks import Range, check_number

Scheduled = float | Callable[[float], float]

# A decay to zero can land this far below it by rounding alone.
_ROUNDING = 1e-12


def check_schedule(name: str, setting: Any, valid: Range) -> Scheduled:
    """Check a number, or a schedule's first value."""
    if callable(setting):
        current_value(name, setting, 1.0, valid)
        return setting
    if setting not in valid:
        raise ValueError(f"{name} must be {valid} or a schedule, got {setting!r}")
    return float(setting)


def current_value(name: str, setting: Scheduled, progress_remaining: float, valid: Range) -> float:
    if not callable(setting):
        return check_number(name, setting, valid)
    value = float(setting(progress_remaining))
    if valid.low - _ROUNDING < value < valid.low:
        value = valid.low
    return check_number(f"{name} (its schedule's value at progress_remaining={progress_remaining:g})", value, valid)
