"""CSV logs that can be cut back to a checkpoint and continued."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from sb3_ppo_variants.files import write_atomically


class Table:
    """Appends rows, adding columns as they appear. SB3's writer neither appends nor survives a kill as it adds one."""

    def __init__(self, path: Path, rows_to_keep: int, columns: tuple[str, ...] = ()) -> None:
        self._path = path
        self.n_rows = rows_to_keep
        self._rewrite(columns)

    def append(self, row: dict[str, Any]) -> None:
        if not row.keys() <= self._columns.keys():
            self.close()
            self._rewrite(row)
        self._writer.writerow(map(row.get, self._columns))
        self.n_rows += 1

    def flush(self, to_disk: bool = False) -> None:
        self._file.flush()
        if to_disk:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, more_columns: Any) -> None:
        header, rows = [], []
        if self.n_rows and self._path.exists():
            with self._path.open(newline="", encoding="utf-8", errors="replace") as file:
                header, *rows = list(islice(csv.reader(file), self.n_rows + 1)) or [[]]
        self.n_rows = len(rows)
        self._columns = dict.fromkeys([*header, *more_columns])
        text = io.StringIO()
        padding = [""] * (len(self._columns) - len(header))
        csv.writer(text, lineterminator="\n").writerows([self._columns, *(row + padding for row in rows)])
        write_atomically(self._path, text.getvalue().encode())
        self._file = self._path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file, lineterminator="\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in (header, *rows))
    write_atomically(path, text.getvalue().encode())


def cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return ""
    if not isinstance(value, str):
        return value
    value = " ".join(value.split())
    # A spreadsheet would run these as formulas.
    return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value
