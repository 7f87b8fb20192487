"""Envs that each live in a process of their own, which stay out of the way of the command's signals."""

import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import SubprocVecEnv

Result = TypeVar("Result")

_SECONDS_TO_CLOSE = 20


class ProcessVecEnv(SubprocVecEnv):
    """SB3's ``SubprocVecEnv`` for a run. Ctrl-C reaches the command alone, which can finish its update and save."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]]) -> None:
        makers = [partial(_make_in_child, make, random.getrandbits(32)) for make in env_fns]
        try:
            super().__init__(makers, _start_method())  # type: ignore[arg-type]
            self.has_attr("unwrapped")  # waits for them all
        except (EOFError, ConnectionError) as error:
            self.close()
            raise ChildProcessError("An env's process ended as it started. Its error is printed above") from error

    def close(self) -> None:
        """Unlike SB3's, it also ends when a process has died, or when a step was interrupted half way."""
        for remote in self.remotes:
            with suppress(OSError):
                remote.send(("close", None))
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for remote, process in zip(self.remotes, self.processes, strict=True):
            with suppress(EOFError, OSError):
                while remote.poll(max(0, deadline - time.monotonic())):
                    remote.recv_bytes()  # a process cannot end while its last answer lies unread
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                process.kill()
            remote.close()
        self.closed = True


def in_new_process(function: Callable[[], Result]) -> Result:
    """Call it in a process like those of the envs. Its exception is raised here."""
    context = multiprocessing.get_context(_start_method())
    with ProcessPoolExecutor(1, context, _ignore_terminal) as pool:
        return pool.submit(_call, cloudpickle.dumps(function)).result()


def _start_method() -> str:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    # Each evaluation starts new processes. Forked from a server that has the imports, they take milliseconds.
    multiprocessing.set_forkserver_preload(["sb3_ppo_variants.config.env_checks"])
    return "forkserver"


def _call(pickled: bytes) -> Any:
    return cloudpickle.loads(pickled)()


def _ignore_terminal() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setsid"):
        os.setsid()  # a signal to the command's process group then misses this process, and any simulator's


def _make_in_child(make: Callable[[], gym.Env], seed: int) -> gym.Env:
    _ignore_terminal()
    set_random_seed(seed)  # forked processes would otherwise all draw the same numbers
    return _SeedsItsProcess(make())


class _SeedsItsProcess(gym.Wrapper):
    """For an env that draws from the global generators, which in a run's own process are seeded too."""

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            set_random_seed(seed % 2**32)
        return self.env.reset(seed=seed, **options)
