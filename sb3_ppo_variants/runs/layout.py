"""What a run folder holds, and how one is recognised. Reports read this without importing torch."""

import hashlib
import json
import math
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_ppo_variants.checks import check_format
from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import Output, mark_of, starts_with

FORMAT_VERSION = 1
MARK = "run"

CONFIG = "config.yml"
MODEL = "model.zip"
BEST_MODEL = "best_model.zip"
PROGRESS = "progress.csv"
EPISODES = "episodes.csv"
SUMMARY = "summary.json"
ERROR = "error.txt"
RUN_STATE = "run_state.json"  # inside each zip
#: Subfolders that keep a run that was extended, and whatever else would have been written over.
FINISHED_PREFIX, EARLIER_PREFIX = "finished_at_", "earlier_"
#: The columns that each log begins with.
LOG_COLUMNS = {PROGRESS: ("time/total_timesteps",), EPISODES: ("timestep", "reward", "length")}

#: Training episodes that ``train_mean_reward`` and the learning curves average over.
EPISODE_WINDOW = 100
#: The summary's key for each kind of score.
SCORES = {"eval": "mean_reward", "train": "train_mean_reward"}
#: Runs with these statuses have their final score. The others are unfinished, failed, short or unreadable.
ENDED = ("finished", "stopped", "diverged")

Summary = dict[str, Any]

_IN_EVERY_STORED_CONFIG = {"algo", "seed", "eval_freq", "eval_episodes", "final_eval_episodes"}


def read_summary(folder: Path) -> Summary | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        check_format(str(folder), summary["format_version"], FORMAT_VERSION)
        return summary | {key: summary[key] for key in ("status", "n_timesteps", "num_timesteps", *SCORES.values())}
    except FileNotFoundError:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{folder / SUMMARY} is damaged ({error!r}). Move it away, and the same train command writes it again"
        ) from error


def score_in(summary: Summary, kind: str) -> float | None:
    """None where the run has no such score, or one that is not a finite number.

    :param kind: One of ``SCORES``, or a metric
    """
    score = summary[SCORES[kind]] if kind in SCORES else summary.get("metrics", {}).get(kind)
    return score if score is not None and math.isfinite(score) else None


def cut_remark(count: int) -> str:
    """Goes wherever a score appears that has such episodes in it."""
    return f"{count} evaluation episode{'s' * (count != 1)} cut at eval_max_steps"


def error_file(folder: Path) -> Output:
    """Where a sweep says why a run failed."""
    return Output(folder / ERROR, "failed run's error", _has_traceback)


def is_run_folder(folder: Path) -> bool:
    """Version 0.1.0 left no mark, and a copy may have lost it. Such a folder is known by what is in it."""
    if (mark := mark_of(folder)) not in (None, MARK):
        return False
    try:
        (entry,) = yaml_io.read_mapping(folder / CONFIG).values()
    except ValueError:
        return mark == MARK  # then it is a run with a damaged config
    if not isinstance(entry, dict) or not entry.keys() >= _IN_EVERY_STORED_CONFIG:
        return False
    if mark:
        return True
    tests = {
        EPISODES: starts_with(*(delimiter.join(LOG_COLUMNS[EPISODES]) for delimiter in ",;\t")),
        SUMMARY: starts_with('{\n  "format_version"'),
        MODEL: _has_run_state,
    }
    never_began = {file.name for file in folder.glob("[!.]*")} <= {CONFIG, ERROR}
    return never_began or any((folder / name).is_file() and test(folder / name) for name, test in tests.items())


def run_folders_under(root: Path) -> list[Path]:
    folders = sorted(config.parent for config in root.rglob(CONFIG))
    kept_aside = (FINISHED_PREFIX, EARLIER_PREFIX)
    return [
        folder
        for folder in folders
        if is_run_folder(folder)
        and (folder == root or not (folder.name.startswith(kept_aside) and is_run_folder(folder.parent)))
    ]


def folder_name(name: str) -> str:
    """A name that is safe as one part of a path, and that different names do not share."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:60]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")


def _has_run_state(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as members:
        return RUN_STATE in members.namelist()
    return False


def _has_traceback(path: Path) -> bool:
    return b"\n\nTraceback (most recent call last)" in path.read_bytes() or starts_with("its worker process")(path)
