"""A CSV file with a row for each run that has ended. It is small enough to commit, and outlives the run folders."""

import csv
import io
from pathlib import Path
from typing import Any, NamedTuple

from sb3_ppo_variants.checks import FINITE, Range, check_choice, check_number
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on, task_of
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs.tables import cell, write_csv

#: The summary's key for each kind of score.
SCORES = {"eval": "mean_reward", "train": "train_mean_reward"}
#: Runs with these statuses have their final score. The others are unfinished, failed, short or unreadable.
ENDED = ("finished", "stopped", "diverged")
MAX_BYTES = 32 * 2**20


class Row(NamedTuple):
    env: str
    setting: str
    seed: int
    timesteps: int
    status: str
    score: float | None


def score_in(summary: dict[str, Any], kind: str) -> float | None:
    """:param kind: One of ``SCORES``, or a metric"""
    return summary[SCORES[kind]] if kind in SCORES else summary.get("metrics", {}).get(kind)


def read_rows(path: Path, to_rewrite: bool = False) -> list[Row]:
    """:param to_rewrite: Refuse further columns, which would be lost"""
    with blamed_on(str(path), errors=(ValueError, OSError, csv.Error)):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MB")
        try:
            lines = csv.reader(io.StringIO(path.read_text("utf-8-sig")), skipinitialspace=True)
        except UnicodeDecodeError as error:
            raise ValueError("not UTF-8 text: save it as CSV UTF-8") from error
        filled = [(lines.line_num, [each.strip() for each in line]) for line in lines if "".join(line).strip()]
        if not filled:
            return []
        header = [name.lower() for name in filled[0][1]]
        if any(header.count(name) != 1 for name in Row._fields) or (to_rewrite and len(header) > len(Row._fields)):
            raise ValueError(f"expected the comma-separated columns {', '.join(Row._fields)}, got {filled[0][1]}")
    rows = []
    for number, line in filled[1:]:
        with blamed_on(f"{path}, line {number}"):
            if len(line) != len(header):
                raise ValueError(f"it has {len(line)} values, and the header {len(header)}")
            rows.append(_row(*(line[header.index(name)] for name in Row._fields)))
    return rows


def _row(env: str, setting: str, seed: str, timesteps: str, status: str, score: str) -> Row:
    if not (env and setting):
        raise ValueError("a run needs both its env and its setting")
    counts = [int(_number(name, text, Range(0))) for name, text in (("seed", seed), ("timesteps", timesteps))]
    status = check_choice("status", status.lower(), (*ENDED, "unfinished", "failed", "short", "repeated"))
    return Row(env, setting, counts[0], counts[1], status, _number("score", score, FINITE) if score else None)


def _number(name: str, text: str, valid: Range) -> float:
    try:
        return check_number(name, float(text), valid)
    except ValueError:
        raise ValueError(f"{name} must be {valid}, in plain digits, got {text!r}") from None


class ScoreTable:
    """A sweep's side of the file. A row counts for any run of its task, name and seed, whatever else has changed."""

    def __init__(self, path: Path, kind: str, configs: list[RunConfig]) -> None:
        with blamed_on("bench"):
            check_choice("score", kind, [*SCORES, *{name for config in configs for name in config.get("metrics", ())}])
        self._path, self._kind = path, kind
        rows = read_rows(path, to_rewrite=True) if path.exists() else []
        self._rows = {row[:3]: row for row in rows}
        if len(self._rows) < len(rows):
            raise ConfigError(f"{path} has two rows with the same env, setting and seed")

    def status_of(self, config: RunConfig) -> str | None:
        """None unless the run has ended at this budget."""
        row = self._rows.get(_key(config))
        if row is None or row.status not in ENDED:
            return None
        short = row.status == "finished" and row.timesteps < config["n_timesteps"] and "baseline" not in config.settings
        return None if short else row.status

    def add(self, config: RunConfig, summary: dict[str, Any]) -> None:
        score = score_in(summary, self._kind)
        key = _key(config)
        self._rows[key] = Row(
            *key, summary["num_timesteps"], summary["status"], None if score is None else float(f"{score:.7g}")
        )

    def save(self) -> None:
        write_csv(self._path, Row._fields, sorted(self._rows.values(), key=lambda row: row[:3]))


def _key(config: RunConfig) -> tuple[str, str, int]:
    return cell(task_of(config.env_id, config.settings)), cell(config.label), config["seed"]
