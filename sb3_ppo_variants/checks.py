"""Checks of users' values, with errors that quote the value and say what is valid."""

import difflib
import inspect
import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np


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
    nearest = difflib.get_close_matches(str(value).lower(), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {value!r}.{hint} Valid choices: {', '.join(map(repr, choices)) or 'none'}")


def option_names(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)
