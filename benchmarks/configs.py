"""What the shipped configs score, and RL Zoo's values beside them. The same command resumes.

python benchmarks/configs.py
"""

from collections.abc import Iterator
from typing import Any

from tables import record

from sb3_ppo_variants import bench, load_suite, report


def scores(suite: str) -> Iterator[dict[str, Any]]:
    bench(load_suite(suite), f"runs/{suite}", progress_bar=True)
    result = report(f"runs/{suite}")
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
    for name in ("configs", "configs_zoo"):
        record(scores(name), name)
