"""What the commands cost: start-up, train's overhead, bench's scaling and a large report.

python benchmarks/commands.py
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from tables import budget, record, run_python

from sb3_ppo_variants import LeanDummyVecEnv, load_config, train
from sb3_ppo_variants.config.building import build_model

SUITE = "envs: [CartPole-v1]\nsettings: {clip: {}, adaptive_kl: {objective: adaptive_kl}}\n"
SUITE += f"seeds: {budget(8, 1)}\n"
SHORTER = budget({}, {"n_timesteps": 1, "final_eval_episodes": 1})


def seconds(*arguments: Any) -> float:
    started = time.perf_counter()
    run_python("-m", "sb3_ppo_variants", *arguments)
    return time.perf_counter() - started


def share_of_bare_speed(folder: Path, **overrides: Any) -> float:
    """``train``, with its progress bar, logs and checkpoints, over ``learn`` alone. Warm, and evaluation aside."""
    shares = []
    for seed in range(budget(6, 2)):
        config = load_config("CartPole-v1", seed=seed, **SHORTER, **overrides)
        model = build_model(config, make_vec_env("CartPole-v1", config["n_envs"], vec_env_cls=LeanDummyVecEnv))
        started = time.perf_counter()
        model.learn(config["n_timesteps"])
        bare = model.num_timesteps / (time.perf_counter() - started)
        shares.append(train(config, tempfile.mkdtemp(dir=folder), progress_bar=True).summary["steps_per_second"] / bare)
    return statistics.median(shares[1:])


def large_sweep(folder: Path) -> Path:
    """One real run of a million steps, with a log row for each 256, copied as 5 tasks x 10 settings x 5 seeds."""
    config = train(
        load_config("MountainCar-v0", objective="adaptive_kl", by_objective=None, seed=0, **SHORTER), folder / "one"
    ).config
    for number in range(budget(250, 2)):
        copy = Path(shutil.copytree(folder / "one", folder / "many" / str(number)))
        text = config.with_settings(name=f"setting {number // 5 % 10}", seed=number % 5).to_yaml()
        (copy / "config.yml").write_text(text.replace(config.env_id, f"Task{number // 50}"))
    return folder / "many"


def measure(folder: Path) -> Iterator[tuple[str, float]]:
    yield "help_seconds", statistics.median(seconds("--help") for _ in range(budget(9, 1)))
    yield "train_share_of_bare_speed", share_of_bare_speed(folder)
    (folder / "defaults.yml").write_text("default: {}")
    yield "train_share_of_bare_speed_at_sb3_defaults", share_of_bare_speed(folder, conf_file=folder / "defaults.yml")
    (folder / "suite.yml").write_text(SUITE)
    one, two = (
        seconds("bench", folder / "suite.yml", "-n", budget(200_000, 1), "--n-jobs", n, "--run-dir", folder / str(n))
        for n in (1, 2)
    )
    yield "bench_one_worker_seconds", one
    yield "bench_two_workers_speedup", one / two
    yield "report_250_runs_seconds", seconds("report", large_sweep(folder))


if __name__ == "__main__":
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        record(({"figure": name, "value": round(value, 3)} for name, value in measure(Path(scratch))), "commands")
