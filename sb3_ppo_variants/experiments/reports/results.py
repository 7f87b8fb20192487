"""Reads the run folders under a directory."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.experiments.config import yaml_io
from sb3_ppo_variants.experiments.config.run_config import BOOKKEEPING_KEYS, label_of, task_of
from sb3_ppo_variants.experiments.runs import layout

#: The summary's key for each kind of score.
SCORES = {"eval": "mean_reward", "train": "train_mean_reward"}
#: Runs with these statuses have their final score. The others are unfinished, failed, short or unreadable.
ENDED = ("finished", "stopped", "diverged")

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


def read_runs(root: Path, score: str) -> tuple[list[RunResult], list[str]]:
    """The runs, and a message for each folder that could not be read."""
    folders = sorted(config.parent for config in root.rglob(layout.CONFIG))
    runs, unreadable = [], []
    for folder in folders:
        if folder == root or not folder.name.startswith(layout.FINISHED_PREFIX):
            try:
                runs.append(_read_run(folder, score))
            except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
                unreadable.append(str(error) if isinstance(error, ConfigError) else f"{folder}: {error!r}")
    if not runs:
        raise ConfigError(
            unreadable[0] if unreadable else f"{root} holds no runs: there is no {layout.CONFIG} under it"
        )
    variants = {(run.env, task_of(run.env, run.entry)) for run in runs}
    for run, name in [
        (run, task_of(run.env, run.entry)) for run in runs if sum(env == run.env for env, _ in variants) > 1
    ]:
        run.env = name
    _separate_unlike_runs(runs)
    _mark_short_and_repeated_runs(runs)
    return runs, unreadable


def _read_run(folder: Path, kind: str) -> RunResult:
    ((env, entry),) = yaml_io.read_mapping(folder / layout.CONFIG).items()
    episodes = _read_table(folder / layout.EPISODES, "timestep", ["reward"])
    progress = _read_table(folder / layout.PROGRESS, _STEP, list(_TRACES.values()))
    curves = {"reward": episodes["reward"].dropna().rolling(layout.EPISODE_WINDOW, min_periods=1).mean()}
    curves |= {name: progress[column].dropna() for name, column in _TRACES.items()}

    setting, metrics = label_of(entry), {}
    if summary := layout.read_summary(folder):
        status, timesteps, metrics = summary["status"], summary["num_timesteps"], summary.get("metrics", {})
        score = summary[SCORES[kind]] if kind in SCORES else metrics.get(kind)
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
