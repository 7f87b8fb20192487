"""Steps a second of one rank and of two, with the spinning_up recipe on Hopper-v5, through the command.

    python benchmarks/ranks.py

Medians of interleaved runs' own ``steps_per_second``, which leaves out imports and evaluation.
"""

import json
import statistics
import tempfile
from pathlib import Path

from tables import budget, record, run_python

TRAIN = "-m sb3_ppo_variants train --env Hopper-v5 --recipe spinning_up --seed 0 --eval-freq 0 --no-progress"


def steps_per_second(ranks: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
        run_python(*launcher, *TRAIN.split(), "-n", budget(80_000, 1), "--run-dir", folder)
        return json.loads(Path(folder, "summary.json").read_text())["steps_per_second"]


if __name__ == "__main__":
    runs = [[steps_per_second(ranks) for ranks in (1, 2)] for _ in range(budget(3, 1))]
    speeds = [statistics.median(each) for each in zip(*runs, strict=True)]
    rows = [
        {"ranks": n, "steps_per_second": speed, "speedup": round(speed / speeds[0], 2)}
        for n, speed in enumerate(speeds, 1)
    ]
    record(rows, "ranks")
