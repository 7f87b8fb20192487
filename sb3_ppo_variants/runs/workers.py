"""What sweeps and studies both need of their worker processes."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import joblib
import psutil

from sb3_ppo_variants.checks import check_integer
from sb3_ppo_variants.training.ranks import place_in_job

# Runs use the process's random generators, so a worker with several threads must still take them one at a time.
_BUSY = threading.RLock()
# Kept, since it can then tell its process from a later one with the same id.
_process = cache(psutil.Process)


def worker_count(n_jobs: int | None) -> int:
    if place_in_job()[1] > 1:
        raise ValueError("it has workers of its own, so it cannot combine with torchrun's ranks")
    return joblib.cpu_count() if n_jobs in (None, -1) else check_integer("n_jobs", n_jobs, 1)


def is_orphan(command_pid: int | None) -> bool:
    """Whether this is a local worker whose command has been killed. ``command_pid`` is None on a cluster."""
    if command_pid in (None, os.getpid()):
        return False
    try:
        # On Windows a process keeps its dead parent's id, so os.getppid() cannot tell.
        return not _process(command_pid).is_running() or _process(command_pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def in_workers(
    function: Callable[..., Any], calls: Iterable[tuple[Any, ...]], n_jobs: int, **options: Any
) -> Iterator[Any]:
    """The results as they come. Local workers do not outlive this process.

    :param calls: The arguments of each
    :param options: For ``joblib.Parallel``
    """
    options |= {"initializer": _end_with_command, "initargs": (os.getpid(),)}
    workers = joblib.Parallel(n_jobs, batch_size=1, return_as="generator_unordered", **options)
    return workers(joblib.delayed(_alone)(function, *arguments) for arguments in calls)


def _alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with _BUSY:
        return function(*arguments)


def _end_with_command(command_pid: int) -> None:
    """A run notices by itself that its command was killed, and saves first. An idle worker would wait for minutes."""

    def watch() -> None:
        while not is_orphan(command_pid):
            time.sleep(0.5)
        with _BUSY:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
