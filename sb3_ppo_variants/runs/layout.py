"""The names of a run folder's files. Reports read these without importing torch."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from sb3_ppo_variants.checks import check_format
from sb3_ppo_variants.errors import ConfigError

FORMAT_VERSION = 1

CONFIG = "config.yml"
MODEL = "model.zip"
BEST_MODEL = "best_model.zip"
PROGRESS = "progress.csv"
EPISODES = "episodes.csv"
SUMMARY = "summary.json"
ERROR = "error.txt"
FINISHED_PREFIX = "finished_at_"

#: Training episodes that ``train_mean_reward`` and the learning curves average over.
EPISODE_WINDOW = 100


def read_summary(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        check_format(str(folder), summary["format_version"], FORMAT_VERSION)
    except FileNotFoundError:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise ConfigError(f"{folder / SUMMARY} is damaged: {error!r}") from error
    return summary


def folder_name(name: str) -> str:
    """A name that is safe as one part of a path, and that different names do not share."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:60]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")
