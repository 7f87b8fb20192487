"""Checks of users' values, with errors that quote the value and say what is valid."""

import difflib
import inspect
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from sb3_ppo_variants.errors import ConfigError


@dataclass(frozen=True)
class Range:
    """The numbers that a setting accepts. ``above`` excludes ``low`` itself."""

    low: float = -math.inf
    high: float = math.inf
    above: bool = False
    infinite: bool = False

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, Real):
            return False
        number = float(value)
        in_bounds = (self.low < number if self.above else self.low <= number) and number <= self.high
        return in_bounds and (self.infinite or math.isfinite(number))

    def __str__(self) -> str:
        noun = "a number" if self.infinite or self.high < math.inf else "a finite number"
        if self.high < math.inf:
            return f"{noun} in {'(' if self.above else '['}{self.low:g}, {self.high:g}]"
        if self.low > -math.inf:
            return f"{noun} {'>' if self.above else '>='} {self.low:g}"
        return noun


FINITE = Range()
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, above=True)
UNIT = Range(0, 1)


def check_number(name: str, value: Any, valid: Range) -> float:
    if value not in valid:
        raise ValueError(f"{name} must be {valid}, got {value!r}")
    return float(value)


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f">= {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    # The text "False" is truthy, so it must not pass.
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(what: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    valid = ", ".join(map(repr, choices)) or "none"
    raise ValueError(f"Unknown {what} {value!r}.{did_you_mean(value, choices)} Valid choices: {valid}")


def did_you_mean(name: Any, known: Iterable[Any]) -> str:
    """A sentence to append, with the known name that is nearest whatever its case. Empty if none is near."""
    by_lower_case = {str(each).lower(): str(each) for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def check_format(what: str, version: int, latest: int) -> None:
    if version > latest:
        raise ConfigError(
            f"{what} has format {version}, and this release reads up to {latest}: upgrade sb3-ppo-variants"
        )


def option_names(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)
