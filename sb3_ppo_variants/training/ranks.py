"""The processes that train one policy together, through torch.distributed."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import torch as th
from torch import distributed as dist

from sb3_ppo_variants.checks import POSITIVE, check_number
from sb3_ppo_variants.errors import RankError

Result = TypeVar("Result")

#: How long a rank waits for the others. Rank 0's evaluations and checkpoints count towards it.
TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS = "PPO_VARIANTS_RANK_TIMEOUT", 600


def place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks, from torchrun or from a process group that the user has started."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if dist.is_available() and dist.is_torchelastic_launched():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def own_device(device: th.device) -> th.device:
    """Ranks on one machine take its GPUs in turn, unless one was named."""
    if device.type != "cuda" or device.index is not None or place_in_job()[1] == 1:
        return device
    return th.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % th.cuda.device_count())


def join_ranks() -> "Ranks | None":
    """None for a process on its own. The first call waits for all the others."""
    if place_in_job()[1] == 1:
        return None
    if not dist.is_initialized():
        with _losses_named():
            dist.init_process_group("gloo", timeout=_timeout())
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return _ranks_of(dist.group.WORLD)


class Ranks:
    """Every rank must make the same calls in the same order. The groups are ours alone, with our time limit."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        with _losses_named(), ThreadPoolExecutor(1, initializer=_never_preempt) as thread:
            self._on_cpu = thread.submit(dist.new_group, backend="gloo", timeout=_timeout()).result()
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Only a freed group has ended its threads. One that drops a tensor while Python shuts down aborts the rank."""
        with suppress(ValueError):  # the user may have destroyed every group
            dist.destroy_process_group(self._on_cpu)
        vars(self).clear()
        _ranks_of.cache_clear()

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with _losses_named():
            dist.all_gather_object(values, value, self._on_cpu)
        return values

    def from_first(self, make: Callable[[], Result]) -> Result:
        """What ``make`` gives on rank 0, the only one to call it. If it raises, all do."""
        return self.each(lambda: None if self.rank else make())[0]  # type: ignore[return-value]

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """What ``work`` gives on each rank. If it raises on one, all do. It must not talk to the others."""
        try:
            result = work()
        except Exception as error:
            ours = type(error).__module__.startswith("sb3_ppo_variants.")
            self.gather((None, error if ours else RankError(f"Rank {self.rank} failed: {error!r}")))
            raise
        results, errors = zip(*self.gather((result, None)), strict=True)
        for failure in filter(None, errors):
            raise failure
        return list(results)

    def average(
        self, tensors: Sequence[th.Tensor] = (), numbers: Sequence[float] = (), share: float = 1.0
    ) -> list[float]:
        """Move the tensors this share of the way to their means, and give the numbers' means, in one message."""
        device = tensors[0].device if tensors else th.device("cpu")
        with th.no_grad():
            flat = th.cat(
                [*(tensor.flatten() for tensor in tensors), th.tensor(numbers, dtype=th.float32, device=device)]
            )
            with _losses_named():
                dist.all_reduce(flat, group=self._group_for(device))
            *means, tail = flat.div_(self.size).split([*(tensor.numel() for tensor in tensors), len(numbers)])
            for tensor, mean in zip(tensors, means, strict=True):
                if share == 1:
                    tensor.copy_(mean.view(tensor.shape))
                else:
                    tensor.lerp_(mean.view(tensor.shape).to(tensor.dtype), share)
        return tail.tolist()

    def _group_for(self, device: th.device) -> Any:
        if device.type != "cuda":
            return self._on_cpu
        th.cuda.set_device(device)
        return self._on_gpus

    @cached_property
    def _on_gpus(self) -> Any:
        """gloo takes CUDA tensors too. NCCL is faster, but refuses two ranks on one GPU, and some builds lack it."""
        gpus = self.gather(str(th.cuda.get_device_properties().uuid) if dist.is_nccl_available() else None)
        use_nccl = None not in gpus and len(set(gpus)) == self.size
        return dist.new_group(backend="nccl", timeout=_timeout()) if use_nccl else self._on_cpu


@cache
def _ranks_of(world: Any) -> Ranks:
    return Ranks()


def _never_preempt() -> None:
    """For the thread that starts gloo's threads, which inherit this.

    With a rank on every core, threads that displace each other as they wake stall some messages for a whole time
    slice, which makes the average one seven times as slow.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT_SECONDS))
    seconds = float(text) if text.replace(".", "", 1).isdecimal() else text
    return timedelta(seconds=check_number(f"{TIMEOUT_VARIABLE} (in seconds)", seconds, POSITIVE))


@contextmanager
def _losses_named() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            f"Another rank has died, or has not answered for {_timeout().total_seconds():g} seconds "
            f"({TIMEOUT_VARIABLE}): {str(error).splitlines()[0]}"
        ) from error
