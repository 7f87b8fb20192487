"""Prints a benchmark's rows as they come, and keeps them as a CSV file in benchmarks/results."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def record(rows: Iterable[dict[str, Any]], name: str, update_by: str | None = None) -> None:
    """:param update_by: Replace only the stored rows that have the same values in this column"""
    path, kept = Path(__file__).parent / "results" / f"{name}.csv", []
    for row in rows:
        print(*(f"{key}={value}" for key, value in row.items()), flush=True)
        kept.append(row)
    if update_by and path.exists():
        stored = list(csv.DictReader(path.read_text().splitlines()))
        order, fresh = [row[update_by] for row in stored + kept], {row[update_by] for row in kept}
        kept += [row for row in stored if row[update_by] not in fresh]
        kept.sort(key=lambda row: order.index(row[update_by]))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(kept[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept)
