"""What sweeps and studies both need of their worker processes."""

import os

import joblib

from sb3_ppo_variants.checks import check_integer
from sb3_ppo_variants.training.ranks import place_in_job


def worker_count(n_jobs: int | None) -> int:
    if place_in_job()[1] > 1:
        raise ValueError("it has workers of its own, so it cannot combine with torchrun's ranks")
    return joblib.cpu_count() if n_jobs in (None, -1) else check_integer("n_jobs", n_jobs, 1)


def is_orphan(command_pid: int | None) -> bool:
    """Whether this is a local worker whose command has been killed. ``command_pid`` is None on a cluster."""
    return command_pid is not None and command_pid not in (os.getpid(), os.getppid())
