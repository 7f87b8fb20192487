"""Reads the run folders under a directory, and tables of scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.run_config import BOOKKEEPING_KEYS, label_of, task_of
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.csv_files import as_text, format_of
from sb3_ppo_variants.runs.layout import ENDED
from sb3_ppo_variants.runs.results_table import Row, read_rows

_TRACES = {"kl": "train/kl", "approx_kl": "train/approx_kl", "kl_coef": "train/kl_coef"}
# Runs that differ only in these are seeds of one setting. A table's row has its env among its keys.
_NO_DIFFERENCE = {*BOOKKEEPING_KEYS, "env", "seed", "n_timesteps", "n_threads"} - {
    "eval_deterministic",
    "eval_max_steps",
}


@dataclass
class RunResult:
    """
    :param folder: Or the table that it is a row of
    :param entry: Its config. A row of format 1 has only its seed and budget, and then ``has_config`` is false
    :param curves: By timestep: "reward", and each of the KL traces that the run logged
    """

    folder: Path
    env: str
    setting: str
    entry: dict[str, Any]
    status: str
    timesteps: int
    score: float | None
    cut_episodes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    note: str = ""
    curves: dict[str, pd.Series] = field(default_factory=dict)
    has_config: bool = True

    @property
    def budget(self) -> int:
        return int(self.entry["n_timesteps"])

    @property
    def failed(self) -> bool:
        """Of a run that has ended."""
        return self.status == "diverged" or self.score is None


def read_runs(root: Path, score: str, tables: Sequence[Path] = ()) -> tuple[list[RunResult], list[str]]:
    """The runs, and a message for each folder that could not be read.

    :param tables: Their rows stand in for runs that have no folder, or that have not ended in it
    """
    runs, unreadable = [], []
    for folder in layout.run_folders_under(root):
        try:
            ((env_id, entry),) = yaml_io.read_mapping(folder / layout.CONFIG).items()
            runs.append(_read_run(folder, task_of(str(env_id), entry), entry, score))
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            unreadable.append(str(error) if isinstance(error, ConfigError) else f"{folder}: {error!r}")
    runs = _with_rows(runs, [(table, row) for table in tables for row in read_rows(table, score)])
    if not runs:
        raise ConfigError(unreadable[0] if unreadable else f"{root} holds no runs: there is no run folder under it")
    _shorten_lone_variants(runs)
    _separate_unlike_runs(runs)
    _mark_short_and_repeated_runs(runs)
    return runs, unreadable


def _with_rows(runs: list[RunResult], rows: list[tuple[Path, Row]]) -> list[RunResult]:
    twins = {(as_text(run.env), as_text(run.setting)): run for run in runs}
    budgets: dict[tuple[str, str], int] = defaultdict(int)
    for _, row in rows:
        budgets[row[:2]] = max(budgets[row[:2]], row.timesteps)
    by_seed = defaultdict(list)
    for run in runs:
        by_seed[as_text(run.env), as_text(run.setting), run.entry.get("seed")].append(run)

    added, replaced = [], set()
    for table, row in rows:
        twin = twins.get(row[:2])
        env, setting = (twin.env, twin.setting) if twin else row[:2]
        entry = (row.config or _entry_of_format_1(row, twin, budgets[row[:2]])) | {"seed": row.seed}
        result = RunResult(table, env, setting, entry, row.status, row.timesteps, row.score, row.cut_episodes or 0)
        result.has_config = row.config is not None
        same = [run for run in by_seed[row[:3]] if not _differing_keys([run, result])]
        if not any(run.status in ENDED for run in same):
            added.append(result)
            replaced |= set(map(id, same))
    return [run for run in runs if id(run) not in replaced] + added


def _entry_of_format_1(row: Row, twin: RunResult | None, longest: int) -> dict[str, Any]:
    """:param longest: The most steps that any row of its setting took"""
    # A run overshoots its budget by part of a rollout, and a baseline takes no steps.
    budget = row.timesteps if row.status == "finished" else longest
    is_baseline = row.status == "finished" and not row.timesteps
    budget = twin.budget if twin and (is_baseline or budget >= twin.budget) else budget
    return {"n_timesteps": budget} | ({"baseline": row.setting} if is_baseline else {})


def _read_run(folder: Path, task: str, entry: dict[str, Any], kind: str) -> RunResult:
    episodes = _read_log(folder, layout.EPISODES, ["reward"])
    progress = _read_log(folder, layout.PROGRESS, list(_TRACES.values()))
    curves = {"reward": episodes["reward"].dropna().rolling(layout.EPISODE_WINDOW, min_periods=1).mean()}
    curves |= {name: progress[column].dropna() for name, column in _TRACES.items()}

    entry["n_timesteps"] = int(entry["n_timesteps"])
    reached = int(max([0, *progress.index[-1:], *episodes.index[-1:]]))
    run = RunResult(folder, task, label_of(entry), entry, "unfinished", reached, score=None)
    run.curves = {name: curve for name, curve in curves.items() if len(curve)}
    if summary := layout.read_summary(folder):
        run.status, run.timesteps, run.note = summary["status"], summary["num_timesteps"], summary.get("error", "")
        run.score, run.cut_episodes = layout.score_in(summary, kind), summary.get("cut_episodes", 0) * (kind != "train")
        run.metrics = {name: value for name, value in summary.get("metrics", {}).items() if math.isfinite(value)}
    elif (error := folder / layout.ERROR).exists():
        run.status, run.note = "failed", error.read_text("utf-8").partition("\n")[0]
    return run


def _read_log(folder: Path, name: str, columns: list[str]) -> pd.DataFrame:
    path, index = folder / name, layout.LOG_COLUMNS[name][0]
    if not path.exists():
        return pd.DataFrame(columns=columns, dtype=float)
    encoding, delimiter = format_of(path)
    table = pd.read_csv(path, sep=delimiter, encoding=encoding, usecols=lambda name: name in (index, *columns))
    table = table if delimiter == "," else table.replace(",", ".", regex=True)
    table = table.apply(pd.to_numeric, errors="coerce").dropna(subset=index)
    # A killed run's last line may stop in the middle of a number.
    return table[table[index] >= table[index].cummax()].set_index(index).reindex(columns=columns).astype(float)


def _shorten_lone_variants(runs: list[RunResult]) -> None:
    """A task is named with its ``env_kwargs`` only where that tells it from another."""
    env_ids = {run.env: run.env.partition(" (")[0] if run.env.endswith(")") else run.env for run in runs}
    variants = Counter(env_ids.values())
    for run in runs:
        run.env = env_ids[run.env] if variants[env_ids[run.env]] == 1 else run.env


def _groups(runs: list[RunResult]) -> list[list[RunResult]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.env, run.setting].append(run)
    return list(groups.values())


def _differing_keys(runs: list[RunResult]) -> list[str]:
    entries = [run.entry for run in runs if run.has_config]
    keys = sorted({key for entry in entries for key in entry} - _NO_DIFFERENCE)
    return [key for key in keys if any(entry.get(key) != entries[0].get(key) for entry in entries)]


def _separate_unlike_runs(runs: list[RunResult]) -> None:
    """Runs that share a name but not a config are not seeds of one setting."""
    for group in _groups(runs):
        differing = _differing_keys(group)
        for run in group:
            if differing and run.has_config:
                run.setting += f" ({', '.join(f'{key}={run.entry.get(key)}' for key in differing)})"


def _mark_short_and_repeated_runs(runs: list[RunResult]) -> None:
    for group in _groups(runs):
        budget, seen = max(run.budget for run in group), set()
        for run in group:
            if run.status == "finished" and run.budget < budget:
                run.status, run.note = "short", f"its budget is {run.budget:,} steps, and its setting's is {budget:,}"
            elif run.status in ENDED and run.entry.get("seed") in seen:
                run.status, run.note, run.curves = "repeated", "another run has the same config and seed", {}
            elif run.status in ENDED:
                seen.add(run.entry.get("seed"))
