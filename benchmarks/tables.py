"""Prints a benchmark's rows as they come, and keeps them as a CSV file in benchmarks/results."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def record(rows: Iterable[dict[str, Any]], name: str | None) -> None:
    """Without a name, only print."""
    kept = []
    for row in rows:
        print(*(f"{key}={value}" for key, value in row.items()), flush=True)
        kept.append(row)
    if name:
        with (Path(__file__).parent / "results" / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(kept[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(kept)
