"""Reads CSV files as spreadsheets save them, and writes tables in which users' names stay text."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TextIO

from sb3_ppo_variants.config.run_config import blamed_on
from sb3_ppo_variants.files import replacing

_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(E[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def format_of(path: Path) -> tuple[str, str]:
    """The file's encoding, from its byte-order mark, and the delimiter that its header has most of."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as file:
        header = next((line for line in file if line.strip()), "")
    return encoding, max(",;\t", key=header.count)


def read_lines(path: Path, errors: str = "strict") -> Generator[tuple[int, list[str]], None, None]:
    """Each row that is not blank, with its line number. Decimal commas become points.

    :param errors: What to do with bytes that are not text, as for ``open``
    """
    with blamed_on(str(path), errors=(ValueError, OSError, csv.Error)):
        encoding, delimiter = format_of(path)
        with path.open(newline="", encoding=encoding, errors=errors) as file:
            lines = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            try:
                for line in lines:
                    if "".join(line).strip():
                        cells = line if delimiter == "," else [_with_point(x, delimiter, lines.line_num) for x in line]
                        yield lines.line_num, cells
            except UnicodeDecodeError as error:
                raise ValueError("not UTF-8 text: save it as CSV UTF-8") from error


def _with_point(text: str, delimiter: str, line_number: int) -> str:
    # Spreadsheets use semicolons only where the comma is the decimal mark, but tabs everywhere.
    if delimiter == "\t" and _MAYBE_THOUSANDS.fullmatch(text):
        raise ValueError(f"line {line_number}: the comma in {text} may mark decimals or thousands: save it as CSV")
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def table_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue().encode()


def cell(value: object) -> object:
    if isinstance(value, float) and math.isnan(value):
        return ""
    return as_text(value) if isinstance(value, str) else value


def as_text(name: str) -> str:
    """On one line, and with an apostrophe in front if a spreadsheet would run it as a formula."""
    name = " ".join(name.split())
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def log_columns(path: Path, first_column: str) -> list[str]:
    """The header of a log, if there is one.

    :raises ConfigError: If the file is not that log
    """
    if not path.exists():
        return []
    with closing(read_lines(path, errors="replace")) as lines:
        header = next(lines, (0, []))[1]
    with blamed_on(str(path)):
        if header and first_column not in header:
            raise ValueError(f"its header has no column {first_column!r}. Mend it, or move the file away to start anew")
    return header


class Log:
    """A CSV file that is cut back to a checkpoint and continued, and that gains columns as they appear.

    SB3's writer neither appends nor survives a kill as it adds a column.
    """

    _file: TextIO

    def __init__(self, path: Path, rows_to_keep: int, columns: Sequence[str]) -> None:
        self._path = path
        self.n_rows = rows_to_keep
        self._columns = dict.fromkeys(log_columns(path, columns[0]) if rows_to_keep else ())
        self._rewrite(columns)

    def append(self, row: Mapping[str, object]) -> None:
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

    def _rewrite(self, more_columns: Iterable[str]) -> None:
        """A row at a time, since a long run's log may not fit in memory."""
        to_keep, self.n_rows = self.n_rows if self._columns else 0, 0
        self._columns |= dict.fromkeys(more_columns)
        with replacing(self._path) as new, closing(read_lines(self._path, "replace")) as old:
            text = io.TextIOWrapper(new, "utf-8", newline="")
            writer = csv.writer(text, lineterminator="\n")
            writer.writerow(self._columns)
            for _, row in islice(old, 1, to_keep + 1) if to_keep else ():
                writer.writerow(row + [""] * (len(self._columns) - len(row)))
                self.n_rows += 1
            text.detach()
        self._file = self._path.open("a", newline="", encoding="utf-8")
        self._writer = csv.writer(self._file, lineterminator="\n")
