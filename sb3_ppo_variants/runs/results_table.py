"""The file of ``bench --results``: a row for each run that has ended, which outlives the run's folder.

Format 1 has the first six columns alone. Format 2 adds what the score is the score of.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from sb3_ppo_variants.checks import FINITE, Range, check_choice, check_format, check_number
from sb3_ppo_variants.config.run_config import SCORING_KEYS, RunConfig, blamed_on, describe_differences
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import Output, lock_in
from sb3_ppo_variants.runs.csv_files import as_text, read_lines, table_bytes
from sb3_ppo_variants.runs.layout import ENDED, SCORES, Summary, score_in

FORMAT_VERSION = 2
MAX_BYTES = 256 * 2**20
_VERSION_COLUMN = "format_version"


class Row(NamedTuple):
    """
    :param cut_episodes: How many of the score's episodes were cut at ``eval_max_steps``
    :param score_of: ``eval``, ``train`` or a metric. Empty in a row from format 1
    :param config: The keys that decide the score, but for the seed. None in a row from format 1
    """

    env: str
    setting: str
    seed: int
    timesteps: int
    status: str
    score: float | None
    cut_episodes: int | None = None
    score_of: str = ""
    config: dict[str, Any] | None = None


FORMAT_1_COLUMNS = Row._fields[:6]


def read_rows(path: Path, score_of: str, to_rewrite: bool = False) -> list[Row]:
    """
    :param score_of: The kind of score that the caller wants. A row with another is refused
    :param to_rewrite: Refuse further columns, which would be lost
    """
    with blamed_on(str(path), errors=(ValueError, OSError)):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 2**20} MB")
        if not (lines := list(read_lines(path))):
            return []
        header = [name.strip().lower() for name in lines[0][1]]
        if any(header.count(name) != 1 for name in (*FORMAT_1_COLUMNS, *filter(None, header))):
            raise ValueError(f"expected the columns {', '.join(FORMAT_1_COLUMNS)}, each once, got {lines[0][1]}")
    rows = []
    for number, line in lines[1:]:
        with blamed_on(f"{path}, line {number}"):
            if len(line) != len(header):
                raise ValueError(f"it has {len(line)} values, and the header {len(header)}")
            cells = {name: text.strip() for name, text in zip(header, line, strict=True) if text.strip()}
            check_format(str(path), _count(_VERSION_COLUMN, cells.pop(_VERSION_COLUMN, "1")), FORMAT_VERSION)
            if to_rewrite and (foreign := cells.keys() - set(Row._fields)):
                raise ValueError(f"the columns {sorted(foreign)} are not ours, and would be lost: keep them elsewhere")
            rows.append(_row(cells))
            if rows[-1].score_of not in ("", as_text(score_of)):
                raise ValueError(f"its score is that of --score {rows[-1].score_of}, not of --score {score_of}")
    return rows


def _row(cells: dict[str, str]) -> Row:
    if not cells.keys() >= {"env", "setting"}:
        raise ValueError("a run needs both its env and its setting")
    return Row(
        cells["env"],
        cells["setting"],
        _count("seed", cells.get("seed", "")),
        _count("timesteps", cells.get("timesteps", "")),
        check_choice("status", cells.get("status", "").lower(), (*ENDED, "unfinished", "failed", "short", "repeated")),
        _number("score", cells["score"], FINITE) if "score" in cells else None,
        _count("cut_episodes", cells["cut_episodes"]) if "cut_episodes" in cells else None,
        cells.get("score_of", ""),
        _config(cells["config"]) if "config" in cells else None,
    )


def _number(name: str, text: str, valid: Range) -> float:
    try:
        return check_number(name, float(text), valid)
    except ValueError:
        raise ValueError(f"{name} must be {valid}, in plain digits, got {text!r}") from None


def _count(name: str, text: str) -> int:
    # Three digits after a point are a spreadsheet's thousands, and 200.000 must not pass for 200.
    if not (number := _number(name, text, Range(0))).is_integer() or text[-4:-3] == ".":
        raise ValueError(f"{name} must be a whole number, in plain digits, got {text!r}")
    return int(number)


def _config(text: str) -> dict[str, Any]:
    try:
        return {"n_timesteps": int((config := json.loads(text))["n_timesteps"])} | config
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"its config is not as bench wrote it: {text[:60]!r}") from None


class ResultsTable:
    """A sweep's side of the file. Several sweeps may share one.

    :param score_of: ``eval``, ``train`` or a metric
    :raises ConfigError: If a row has the name of one of these runs, but is the score of something else
    """

    def __init__(self, path: Path, score_of: str, configs: list[RunConfig]) -> None:
        with blamed_on("bench"):
            check_choice("score", score_of, [*SCORES, *{name for each in configs for name in each.get("metrics", ())}])
        self._path, self._score_of = path, score_of
        # Its rows are kept whoever has edited them, so what makes the file ours is that it can be read whole.
        self._output = Output(path, "table of results", lambda _: self._read() is not None, may_be_edited=True)
        self._rows = self._read()
        self._check_rows_fit(self._rows, configs)

    def row_of(self, config: RunConfig) -> Row | None:
        """None unless the run has ended at this budget."""
        row = self._rows.get(_key(config))
        if row is None or row.status not in ENDED:
            return None
        budget = row.config["n_timesteps"] if row.config else row.timesteps
        extends = budget < config["n_timesteps"] and "baseline" not in config.settings
        return None if extends and row.status == "finished" else row

    def add(self, ended: list[tuple[RunConfig, Summary]]) -> None:
        if not ended and self._path.exists():
            return
        with lock_in(self._path.resolve().parent, "results"):
            rows = self._read()
            self._check_rows_fit(rows, [config for config, _ in ended])
            for config, summary in ended:
                score = score_in(summary, self._score_of)
                rounded = None if score is None else float(f"{score:.7g}")
                cut = 0 if self._score_of == "train" else summary.get("cut_episodes", 0)
                env, setting, seed = key = _key(config)
                steps, status = summary["num_timesteps"], summary["status"]
                rows[key] = Row(env, setting, seed, steps, status, rounded, cut, self._score_of, _description(config))
            lines = (
                [*row[:-1], row.config and json.dumps(row.config), FORMAT_VERSION] for _, row in sorted(rows.items())
            )
            self._output.write(table_bytes([*Row._fields, _VERSION_COLUMN], lines))

    def _read(self) -> dict[tuple[str, str, int], Row]:
        rows = read_rows(self._path, self._score_of, to_rewrite=True) if self._path.is_file() else []
        by_key = {row[:3]: row for row in rows}
        if len(by_key) < len(rows):
            raise ConfigError(f"{self._path} has two rows with the same env, setting and seed")
        return by_key

    def _check_rows_fit(self, rows: dict[tuple[str, str, int], Row], configs: list[RunConfig]) -> None:
        """Rows of other seeds count too, since a report would pool them with these runs."""
        settings = {_key(config)[:2]: config for config in configs}
        wanted = {_key(config) for config in configs}
        descriptions = {key: _description(config) for key, config in settings.items()}
        for key, row in rows.items():
            if row.status not in ENDED or (config := settings.get(key[:2])) is None:
                continue
            now = descriptions[key[:2]]
            then = row.config or now | {"n_timesteps": _budget_in_format_1(row, config)}
            # A larger budget extends a run.
            if key not in wanted or then["n_timesteps"] < now["n_timesteps"] or "baseline" in now:
                then = then | {"n_timesteps": now["n_timesteps"]}
            if differences := describe_differences(then, now):
                raise ConfigError(
                    f"{self._path} has a score for {row.env}, {row.setting} under another config. Rename the setting, "
                    f"delete its rows, choose another file, or match:{differences}"
                )


def _budget_in_format_1(row: Row, config: RunConfig) -> int:
    """An on-policy run overshoots its budget by less than a rollout."""
    overshoot = row.timesteps - config["n_timesteps"]
    is_larger = "gae_lambda" in config.settings and overshoot >= config["n_steps"] * config["n_envs"]
    return row.timesteps if is_larger else config["n_timesteps"]


def _description(config: RunConfig) -> dict[str, Any]:
    """As it reads after a trip through the file. The thread count changes only rounding, and follows the machine."""
    stopping = ("stop_reward", "eval_freq", "eval_episodes") if "stop_reward" in config.settings else ()
    keys = {key: config[key] for key in (*SCORING_KEYS, *stopping) if key in config.settings}
    return json.loads(as_text(json.dumps(config.without("seed", "n_threads").comparable() | keys)))


def _key(config: RunConfig) -> tuple[str, str, int]:
    return as_text(config.task), as_text(config.label), config["seed"]
