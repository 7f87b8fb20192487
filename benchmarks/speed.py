"""Training speed beside SB3 or sb3-contrib, SBX, RLtools and rejax, with the same hyperparameters. Linux only.

    python benchmarks/speed.py [--only NAME ...] [--repeats 3]

Each contender has a process of its own. Once warm, it is timed at each thread count and keeps its best. Then the
contenders take turns, and each figure is the median over the repeats. Run it with nothing else running.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from contenders import our_model, sb3_model
from tables import CHECKING, budget, record
from workloads import WORKLOADS

HERE = Path(__file__).parent
#: Made by ``make benchmark``, for the peers that are no dependency of ours.
PEERS_PYTHON = HERE / ".venv/bin/python"
SEPARATE_PEERS = ("sbx", "rltools", "rejax")
THREAD_COUNTS = [count for count in budget((1, 2, 4, 8), (1,)) if count <= len(os.sched_getaffinity(0))]


class Contender:
    def __init__(self, name: str, workload: str, stack: ExitStack) -> None:
        self._command = [
            PEERS_PYTHON if name in SEPARATE_PEERS else sys.executable,
            HERE / "contenders.py",
            name,
            workload,
        ]
        self._name, self._stack, self._steps = name, stack, budget(WORKLOADS[workload].timesteps, 1)
        self._processes: dict[int, Any] = {}
        started = time.perf_counter()
        self.ask(1, 1)
        self.cold_seconds = time.perf_counter() - started
        self.threads = min(THREAD_COUNTS, key=lambda threads: self.ask(threads, self._steps))

    def steps_per_second(self) -> float:
        return self._steps / self.ask(self.threads, self._steps)

    def ask(self, threads: int, steps: int) -> float:
        key = threads if self._name == "rltools" else 0
        if key not in self._processes:
            env = os.environ | ({"MKL_NUM_THREADS": str(threads)} if key else {})
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._processes[key] = self._stack.enter_context(subprocess.Popen(self._command, env=env, **pipes))
        print(json.dumps([threads, steps]), file=self._processes[key].stdin, flush=True)
        if not (answer := self._processes[key].stdout.readline()):
            raise RuntimeError(f"{self._name} stopped: its error is above")
        figure, self.peak_mb = json.loads(answer)
        return figure


def measure(workload: str, repeats: int) -> Iterator[dict[str, Any]]:
    names = ["ours", *WORKLOADS[workload].contenders]
    if CHECKING:
        present = ["ours", "sb3", *(SEPARATE_PEERS if PEERS_PYTHON.exists() else ())]
        names = [name for name in names if name in present]
    with ExitStack() as stack:
        contenders = {name: Contender(name, workload, stack) for name in names}
        runs = [{name: each.steps_per_second() for name, each in contenders.items()} for _ in range(repeats)]
        speeds = {name: statistics.median(run[name] for run in runs) for name in contenders}
        peaks = {name: round(each.peak_mb) for name, each in contenders.items()}
        bare_env = min(contenders["ours"].ask(threads, 0) for threads in THREAD_COUNTS)
    for name, each in contenders.items():
        yield {
            "workload": workload,
            "contender": name,
            "threads": each.threads,
            "steps_per_second": round(speeds[name]),
            "ours_over_it": round(speeds["ours"] / speeds[name], 2),
            "bare_env_us": round(bare_env, 1),
            "peak_mb": peaks[name],
            "cold_start_seconds": round(each.cold_seconds, 1),
        }


def check_every_workload() -> None:
    """Build both sides' models in this one process, which is far quicker than a process for each."""
    for workload in WORKLOADS.values():
        for build in (our_model, sb3_model):
            build(workload).env.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, help="measure these workloads, and keep the others' rows"
    )
    parser.add_argument("--repeats", type=int, default=budget(3, 1))
    args = parser.parse_args()
    if CHECKING:
        check_every_workload()
    # Between them, the tiny budget's two have every contender.
    names = args.only or budget(list(WORKLOADS), ["cartpole", "pendulum_64_envs"])
    rows = (row for name in names for row in measure(name, args.repeats))
    record(rows, "speed", update_by="workload" if args.only else None)


if __name__ == "__main__":
    main()
