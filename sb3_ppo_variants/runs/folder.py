"""A run's folder: its files, its lock, and whether a config may continue it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import Timeout

from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.run_config import SCORING_KEYS, RunConfig, describe_differences
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import (
    check_can_be_folder,
    free_if_empty,
    lock_in,
    mark_folder,
    mark_of,
    remove_partial_files,
    replacing,
    write_atomically,
)
from sb3_ppo_variants.runs import checkpoints, layout
from sb3_ppo_variants.runs.csv_files import log_columns
from sb3_ppo_variants.runs.layout import Summary

# Another command may only be looking at the folder.
_SECONDS_TO_WAIT = 0.5


@contextmanager
def new_run_dir(config: RunConfig) -> Iterator[Path]:
    """The next free folder under ``runs``."""
    parent = Path("runs", layout.folder_name(config.env_id))
    check_can_be_folder(parent)
    path = _new_folder(parent / f"{layout.folder_name(config.label)}_{number}" for number in count(1))
    try:
        yield path
    finally:
        with suppress(OSError):
            os.removedirs(path)  # only if the run never began, and so left it empty


class FolderInUse(ConfigError):
    """Another process is training the run."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def config(self) -> RunConfig | None:
        """None unless a run has claimed the folder."""
        file = self.path / layout.CONFIG
        return load_config(conf_file=file) if file.exists() and layout.is_run_folder(self.path) else None

    def checkpoint(self) -> Path | None:
        return self.path / layout.MODEL if (self.path / layout.MODEL).exists() else None

    def check_fits(self, config: RunConfig) -> RunConfig | None:
        """Refuse a folder that is someone else's, or whose run would train differently. Returns that run's config."""
        check_can_be_folder(self.path)
        if mark_of(self.path) != layout.MARK:
            free_if_empty(self.path)
        stored = self.config()
        if stored is None:
            if mark_of(self.path) not in (None, layout.MARK) or any(self.path.glob("[!.]*")):
                raise ConfigError(f"{self.path} exists and is not a run folder: choose another --run-dir")
            return None
        if not stored.is_complete:
            return None  # its env could not be built, so nothing began
        # A larger budget extends the run.
        extended = stored.with_settings(n_timesteps=max(stored["n_timesteps"], config["n_timesteps"]))
        if lines := describe_differences(extended.comparable(), config.comparable()):
            raise ConfigError(
                f"{self.path} holds a run with another config. Choose another --run-dir, or match:{lines}"
            )
        return stored

    def ended_summary(self, config: RunConfig) -> Summary | None:
        """The summary, unless the run is unfinished or ``config`` extends it. A diverged run cannot be extended."""
        summary = layout.read_summary(self.path) if self.check_fits(config) else None
        if summary and (config["n_timesteps"] <= summary["n_timesteps"] or summary["status"] == "diverged"):
            return summary
        return None

    def needs_new_score(self, config: RunConfig, summary: Summary) -> bool:
        """Whether ``config`` would score the ended run's model otherwise than it was scored."""
        stored = self.config() or config
        return summary["status"] != "diverged" and any(stored.get(key) != config.get(key) for key in SCORING_KEYS)

    def announce(self, config: RunConfig) -> None:
        """Put the config of a run that has not begun in its place."""
        if not self.config():
            with suppress(FolderInUse), self._held(config):
                self._write_config(self.config() or config)

    @contextmanager
    def claimed(self, config: RunConfig) -> Iterator[Summary | None]:
        """Hold the folder for a run of ``config``. Yields its summary if there is nothing left to train."""
        with self._held(config):
            if not (summary := self.ended_summary(config)):
                self._check_can_go_on(config)
                remove_partial_files(self.path)
                with suppress(ConfigError):  # then the file is the user's
                    layout.error_file(self.path).remove()
                self._keep_what_would_be_lost()
                self._write_config(config)
            yield summary

    def wait_until_free(self) -> None:
        with lock_in(self.path, "run"):
            pass

    def write_summary(self, summary: Summary) -> None:
        write_atomically(self.path / layout.SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())

    def replace_score(self, config: RunConfig, summary: Summary) -> None:
        self._copy_aside(f"{layout.EARLIER_PREFIX}score", layout.CONFIG, layout.SUMMARY)
        self.write_summary(summary)
        write_atomically(self.path / layout.CONFIG, config.to_yaml().encode())

    @contextmanager
    def _held(self, config: RunConfig) -> Iterator[None]:
        self.check_fits(config)  # before anything is made
        try:
            lock = lock_in(self.path, "run").acquire(timeout=_SECONDS_TO_WAIT)
        except Timeout as error:
            raise FolderInUse(f"{self.path} is in use by another process") from error
        with lock:
            mark_folder(self.path, layout.MARK)
            yield

    def _check_can_go_on(self, config: RunConfig) -> None:
        """Find a missing or damaged file before anything is changed."""
        has_ended = (self.path / layout.SUMMARY).exists()
        if has_ended and "baseline" not in config.settings and not self.checkpoint():
            raise ConfigError(
                f"{self.path} has no {layout.MODEL}, so its run cannot be extended. Put that file back, or choose "
                "another --run-dir"
            )
        for name in (layout.MODEL, layout.BEST_MODEL):
            checkpoints.read_state(self.path / name, verify=True)
        for name, columns in layout.LOG_COLUMNS.items():
            log_columns(self.path / name, columns[0])

    def _keep_what_would_be_lost(self) -> None:
        if summary := layout.read_summary(self.path):
            names = [layout.CONFIG, layout.MODEL, layout.BEST_MODEL, layout.SUMMARY]
            if checkpoints.read_state(self.path / layout.MODEL).evaluations != summary.get("evaluations"):
                names += layout.LOG_COLUMNS  # the model is an earlier one, to which they will be cut back
            self._copy_aside(f"{layout.FINISHED_PREFIX}{summary['n_timesteps']}", *names)
            # Last, so that an interruption leaves the run either finished or ready to go on.
            (self.path / layout.SUMMARY).unlink()
        elif any((self.path / name).exists() for name in layout.LOG_COLUMNS) and not self.checkpoint():
            # Killed before its first checkpoint, or that has been moved away: it starts again from step 0.
            names = [layout.BEST_MODEL, layout.EPISODES, layout.PROGRESS]
            self._copy_aside(f"{layout.EARLIER_PREFIX}attempt", *names)
            for name in names:
                (self.path / name).unlink(missing_ok=True)

    def _write_config(self, config: RunConfig) -> None:
        file, stored = self.path / layout.CONFIG, self.config()
        if stored != config:
            if stored and file.read_bytes() != stored.to_yaml().encode():
                self._copy_aside(f"{layout.EARLIER_PREFIX}config", layout.CONFIG)  # the user has edited it
            write_atomically(file, config.to_yaml().encode())

    def _copy_aside(self, subfolder: str, *names: str) -> None:
        kept = _new_folder(self.path / (subfolder if number == 1 else f"{subfolder}_{number}") for number in count(1))
        for name in names:
            if (self.path / name).exists():
                with (self.path / name).open("rb") as old, replacing(kept / name) as new:
                    shutil.copyfileobj(old, new)


def _new_folder(candidates: Iterator[Path]) -> Path:
    """Makes the first that does not exist, so that commands started together get one each."""
    while True:
        with suppress(FileExistsError):
            (path := next(candidates)).mkdir(parents=True)
            return path
