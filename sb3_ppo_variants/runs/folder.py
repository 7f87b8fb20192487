"""A run's folder: its files, its lock, and whether a config may continue it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.run_config import RunConfig, describe_differences
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import remove_partial_files, write_atomically
from sb3_ppo_variants.runs import layout


@contextmanager
def new_run_dir(config: RunConfig) -> Iterator[Path]:
    """The next free folder under ``runs``. It is made at once, so that commands started together get one each."""
    parent = Path("runs", layout.folder_name(config.env_id))
    for number in count(1):
        path = parent / f"{layout.folder_name(config.label)}_{number}"
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    try:
        yield path
    finally:
        with suppress(OSError):
            os.removedirs(path)  # only if the run never began, and so left it empty


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def config(self) -> RunConfig | None:
        file = self.path / layout.CONFIG
        return load_config(conf_file=file) if file.exists() else None

    def summary(self) -> dict[str, Any] | None:
        return layout.read_summary(self.path)

    def write_config(self, config: RunConfig) -> None:
        write_atomically(self.path / layout.CONFIG, config.to_yaml().encode())

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.path / layout.SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())

    def check_fits(self, config: RunConfig) -> RunConfig | None:
        """Refuse a config that would train differently from the folder's. Returns the folder's, if it has one."""
        stored = self.config()
        if stored is None:
            if self.path.is_file() or any(not file.name.startswith(".") for file in self.path.glob("*")):
                raise ConfigError(f"{self.path} exists and is not a run folder: choose another --run-dir")
            return None
        # A larger budget extends the run.
        extended = stored.with_settings(n_timesteps=max(stored["n_timesteps"], config["n_timesteps"]))
        if lines := describe_differences(extended.comparable(), config.comparable()):
            raise ConfigError(
                f"{self.path} holds a run with another config. Choose another --run-dir, or match:{lines}"
            )
        return stored

    @contextmanager
    def claimed(self, config: RunConfig) -> Iterator[dict[str, Any] | None]:
        """Hold the folder for a run of ``config``. Yields its summary if there is nothing left to do."""
        self.check_fits(config)  # before the lock file is made
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise ConfigError(f"{self.path} is in use by another process") from error
        with lock:
            if summary := self.finished_summary(config):
                yield summary
                return
            remove_partial_files(self.path)
            (self.path / layout.ERROR).unlink(missing_ok=True)
            self._set_finished_run_aside()
            self.write_config(config)
            yield None

    def finished_summary(self, config: RunConfig) -> dict[str, Any] | None:
        """The summary, unless the run is unfinished or ``config`` extends it. A diverged run cannot be extended."""
        stored, summary = self.check_fits(config), self.summary()
        if stored and summary and (config["n_timesteps"] == stored["n_timesteps"] or summary["status"] == "diverged"):
            return summary
        return None

    def _set_finished_run_aside(self) -> None:
        if (summary := self.summary()) is None:
            return
        kept = self.path / f"{layout.FINISHED_PREFIX}{summary['n_timesteps']}"
        kept.mkdir(exist_ok=True)
        for name in (layout.CONFIG, layout.MODEL, layout.BEST_MODEL):
            if (self.path / name).exists():
                write_atomically(kept / name, (self.path / name).read_bytes())
        # Last, so that an interruption leaves the run either finished or ready to go on.
        shutil.move(self.path / layout.SUMMARY, kept / layout.SUMMARY)
