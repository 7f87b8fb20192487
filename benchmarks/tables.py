"""What the scripts share: their budgets, their child processes, and their tables in benchmarks/results.

With ``BENCHMARK_CHECK=1`` each script runs on a tiny budget and keeps nothing, only to show that it still works.
"""

import csv
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

Budget = TypeVar("Budget")
CHECKING = os.environ.get("BENCHMARK_CHECK") == "1"


def budget(full: Budget, tiny: Budget) -> Budget:
    return tiny if CHECKING else full


def record(rows: Iterable[dict[str, Any]], name: str, update_by: str | None = None) -> None:
    """Print the rows as they come, and keep them as a CSV file.

    :param update_by: Replace only the stored rows that have the same values in this column
    """
    path, kept = Path(__file__).parent / "results" / f"{name}.csv", []
    for row in rows:
        print(*(f"{key}={value}" for key, value in row.items()), flush=True)
        kept.append(row)
    if CHECKING:
        assert kept, f"{name} has no rows"
        return
    if update_by and path.exists():
        stored = list(csv.DictReader(path.read_text().splitlines()))
        order, fresh = [row[update_by] for row in stored + kept], {row[update_by] for row in kept}
        kept += [row for row in stored if row[update_by] not in fresh]
        kept.sort(key=lambda row: order.index(row[update_by]))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(kept[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(kept)


def run_python(*arguments: Any, **options: Any) -> str:
    """Its output. What it says besides is shown only if it fails."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{result.args} failed:\n{result.stderr}")
    return result.stdout
