"""Tables and numbers for pages, in which users' names stay text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any


def markdown_text(text: Any) -> str:
    one_line = " ".join(str(text).split())
    # The colon, the at sign and "www." would start automatic links.
    return re.sub(r"[\\`*_{}\[\]<>|&~$!#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [" | ".join(map(markdown_text, row)) for row in (header, *rows)]
    return "\n".join(f"| {line} |" for line in (lines[0], " | ".join(["---"] * len(header)), *lines[1:]))


def with_interval(estimate: Sequence[float], digits: int | None = None) -> str:
    value, low, high = estimate
    if digits is None:
        digits = 1 if abs(value) >= 10 else 3
    return f"{value:.{digits}f}" + ("" if math.isnan(low) else f" ({low:.{digits}f} to {high:.{digits}f})")
