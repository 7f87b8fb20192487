"""What the shipped configs score, and RL Zoo's values beside them. The same command resumes.

python benchmarks/configs.py
"""

import tempfile
from collections.abc import Iterator
from typing import Any

from tables import CHECKING, record

from sb3_ppo_variants import bench, load_suite, report


def scores(suite: str, folder: str) -> Iterator[dict[str, Any]]:
    runs = load_suite(suite)
    if CHECKING:
        runs = [runs[0].with_settings(n_timesteps=1, final_eval_episodes=1)]
    bench(runs, folder, 1 if CHECKING else None, progress_bar=not CHECKING)
    result = report(folder)
    for problem in result.problems:
        print(problem)
    for run in result.comparison.runs:
        yield {
            "env": run.env,
            "objective": run.entry["objective"],
            "seed": run.entry["seed"],
            "timesteps": run.timesteps,
            "score": None if run.score is None else round(run.score, 2),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("configs", "configs_zoo"):
            record(scores(name, f"{scratch if CHECKING else 'runs'}/{name}"), name)
