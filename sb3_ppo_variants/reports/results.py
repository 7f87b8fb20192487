"""Reads the run folders under a directory, and tables of scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.run_config import BOOKKEEPING_KEYS, label_of, task_of
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.score_table import ENDED, Row, read_rows, score_in
from sb3_ppo_variants.runs.tables import cell

_STEP = "time/total_timesteps"
_TRACES = {"kl": "train/kl", "approx_kl": "train/approx_kl", "kl_coef": "train/kl_coef"}


@dataclass
class RunResult:
    folder: Path
    env: str
    setting: str
    entry: dict[str, Any]
    status: str
    timesteps: int
    score: float | None
    metrics: dict[str, float]
    note: str
    curves: dict[str, pd.Series]  # by timestep: "reward", and each of the traces that the run logged

    @property
    def budget(self) -> int:
        return int(self.entry["n_timesteps"])


def read_runs(root: Path, score: str, tables: Sequence[Path] = ()) -> tuple[list[RunResult], list[str]]:
    """The runs, and a message for each folder that could not be read.

    :param tables: Their rows stand in for runs that have no folder, or that have not ended in it
    """
    folders = sorted(config.parent for config in root.rglob(layout.CONFIG))
    runs, unreadable = [], []
    for folder in folders:
        if folder == root or not folder.name.startswith(layout.FINISHED_PREFIX):
            try:
                runs.append(_read_run(folder, score))
            except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
                unreadable.append(str(error) if isinstance(error, ConfigError) else f"{folder}: {error!r}")
    rows = [(table, row) for table in tables for row in read_rows(table)]
    if not runs and not rows:
        raise ConfigError(
            unreadable[0] if unreadable else f"{root} holds no runs: there is no {layout.CONFIG} under it"
        )
    variants = {(run.env, task_of(run.env, run.entry)) for run in runs}
    for run, name in [
        (run, task_of(run.env, run.entry)) for run in runs if sum(env == run.env for env, _ in variants) > 1
    ]:
        run.env = name
    _separate_unlike_runs(runs)
    runs = _with_rows(runs, rows)
    _mark_short_and_repeated_runs(runs)
    return runs, unreadable


def _with_rows(runs: list[RunResult], rows: list[tuple[Path, Row]]) -> list[RunResult]:
    def key_of(run: RunResult) -> tuple[Any, ...]:
        task = run.env if run.env.endswith(")") else task_of(run.env, run.entry)
        return cell(task), cell(run.setting), run.entry.get("seed")

    ended, listed = {key_of(run) for run in runs if run.status in ENDED}, {row[:3] for _, row in rows}
    kept = [run for run in runs if run.status in ENDED or key_of(run) not in listed]
    twins = {key_of(run)[:2]: run for run in runs}
    budgets: dict[tuple[Any, ...], int] = defaultdict(int)
    for _, row in rows:
        budgets[row[:2]] = max(budgets[row[:2]], row.timesteps)
    for table, row in rows:
        if row[:3] not in ended:
            twin = twins.get(row[:2])
            # A run overshoots its budget by part of a rollout, and a baseline takes no steps.
            budget = row.timesteps if row.status == "finished" else budgets[row[:2]]
            is_baseline = row.status == "finished" and not row.timesteps
            entry: dict[str, Any] = {
                "seed": row.seed,
                "n_timesteps": twin.budget if twin and (is_baseline or budget >= twin.budget) else budget,
            }
            entry |= {"baseline": row.setting} if is_baseline else {}
            env, setting = (twin.env, twin.setting) if twin else row[:2]
            kept.append(RunResult(table, env, setting, entry, row.status, row.timesteps, row.score, {}, "", {}))
    return kept


def _read_run(folder: Path, kind: str) -> RunResult:
    ((env, entry),) = yaml_io.read_mapping(folder / layout.CONFIG).items()
    episodes = _read_table(folder / layout.EPISODES, "timestep", ["reward"])
    progress = _read_table(folder / layout.PROGRESS, _STEP, list(_TRACES.values()))
    curves = {"reward": episodes["reward"].dropna().rolling(layout.EPISODE_WINDOW, min_periods=1).mean()}
    curves |= {name: progress[column].dropna() for name, column in _TRACES.items()}

    setting, metrics = label_of(entry), {}
    if summary := layout.read_summary(folder):
        status, timesteps, metrics = summary["status"], summary["num_timesteps"], summary.get("metrics", {})
        score = score_in(summary, kind)
        note = summary.get("error", "")
    else:
        error = folder / layout.ERROR
        status, note = ("failed", error.read_text("utf-8").partition("\n")[0]) if error.exists() else ("unfinished", "")
        timesteps, score = int(max([0, *progress.index[-1:], *episodes.index[-1:]])), None
    curves = {name: curve for name, curve in curves.items() if len(curve)}
    entry["n_timesteps"] = int(entry["n_timesteps"])
    return RunResult(folder, str(env), setting, entry, status, timesteps, score, metrics, note, curves)


def _read_table(path: Path, index: str, columns: list[str]) -> pd.DataFrame:
    if not path.exists():
        return pd.DataFrame(columns=columns, dtype=float)
    table = pd.read_csv(path, usecols=lambda name: name in (index, *columns)).apply(pd.to_numeric, errors="coerce")
    table = table.dropna(subset=index)
    # A killed run's last line may stop in the middle of a number.
    return table[table[index] >= table[index].cummax()].set_index(index).reindex(columns=columns).astype(float)


def _groups(runs: list[RunResult]) -> list[list[RunResult]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.env, run.setting].append(run)
    return list(groups.values())


def _separate_unlike_runs(runs: list[RunResult]) -> None:
    """Runs that share a name but not a config are not seeds of one setting."""
    ignored = {*BOOKKEEPING_KEYS, "seed", "n_timesteps", "n_threads"}
    for group in _groups(runs):
        keys = sorted({key for run in group for key in run.entry} - ignored)
        differing = [key for key in keys if any(run.entry.get(key) != group[0].entry.get(key) for run in group)]
        for run in group if differing else ():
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
