"""CSV logs that can be cut back to a checkpoint and continued."""

import csv
import io
import os
from itertools import islice
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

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


class ProgressWriter(KVWriter):
    """SB3's ``progress.csv``, with ``time/iterations`` counted over the whole run."""

    def __init__(self, table: Table, iterations_before: int) -> None:
        self._table = table
        self._iterations_before = self.iterations = iterations_before

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        row = filter_excluded_keys(key_values, key_excluded, "csv")
        if "time/iterations" in row:
            self.iterations = row["time/iterations"] = self._iterations_before + row["time/iterations"]
        self._table.append(row)
        self._table.flush()

    def close(self) -> None:
        """The table's owner closes it."""
