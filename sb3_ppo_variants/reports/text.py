"""Tables and numbers for pages, in which users' names stay text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from sb3_ppo_variants.runs.layout import cut_remark


def markdown_text(text: Any) -> str:
    one_line = " ".join(str(text).split())
    # The colon, the at sign and "www." would start automatic links.
    return re.sub(r"[\\`*_{}\[\]<>|&~$!#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(map(markdown_text, row)) for row in (header, *rows)]
    return "\n".join(f"| {line} |" for line in (lines[0], " | ".join(["---"] * len(header)), *lines[1:]))


def number(value: float, digits: int) -> str:
    """With that many decimals, unless they would hide a small value altogether."""
    return f"{value:.{digits}f}" if not value or abs(value) >= 10**-digits else f"{value:.3g}"


def with_interval(estimate: Sequence[float], digits: int | None = None) -> str:
    """:param digits: By default, as many as the value's size calls for"""
    value, low, high = (
        number(each, 1 if abs(estimate[0]) >= 10 else 3) if digits is None else f"{each:.{digits}f}"
        for each in estimate
    )
    return value + ("" if math.isnan(estimate[1]) else f" ({low} to {high})")


def with_spread(mean: float, deviation: float, n_episodes: int, n_cut: int) -> str:
    """One evaluation's score."""
    text = f"{number(mean, 2)} +/- {number(deviation, 2)} over {n_episodes} episodes"
    return f"{text}, with {cut_remark(n_cut)}" if n_cut else text
