"""Peak memory and start-up time, each run in a new process. Linux only.

    python benchmarks/footprint.py

"first_learn_seconds" is the first rollout and update less a second one: the cost of loading or compiling kernels.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch as th
from contenders import our_model, sb3_model
from tables import CHECKING, budget, record, run_python
from workloads import WORKLOADS

TIMESTEPS = budget({"cartpole": 100_000, "recurrent": 2000}, {"cartpole": 1})
# Each with its length, as a multiple of those.
RUNS = budget([("sb3", 1), ("compiling", 1), ("cached", 1), ("cached", 10)], [("cached", 1)])


def child(algorithm: str, name: str, timesteps: str) -> None:
    th.set_num_threads(1)
    model = (sb3_model if algorithm == "sb3" else our_model)(WORKLOADS[name])
    marks = [time.perf_counter()]
    for steps in (1, 1, int(timesteps)):
        model.learn(steps)
        marks.append(time.perf_counter())
    first_learn = (marks[1] - marks[0]) - (marks[2] - marks[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"peak_mb": round(peak), "first_learn_seconds": round(first_learn, 2)}))


def runs() -> Iterator[dict[str, Any]]:
    for name, timesteps in TIMESTEPS.items():
        with tempfile.TemporaryDirectory() as cache:
            for algorithm, length in RUNS:
                env = os.environ | ({} if CHECKING else {"NUMBA_CACHE_DIR": cache})
                output = run_python(__file__, algorithm, name, length * timesteps, env=env)
                figures = json.loads(output.splitlines()[-1])
                yield {"workload": name, "run": algorithm, "timesteps": length * timesteps, **figures}


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else record(runs(), "footprint")
