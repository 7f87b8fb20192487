"""What users call beside ``learn``, against SB3's PPO: one thread, warm, medians of interleaved runs.

python benchmarks/interfaces.py
"""

import statistics
import tempfile
import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import workloads  # noqa: F401
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from tables import budget, record

from sb3_ppo_variants import PPOVariant


def calls(algorithm: Any, folder: Path) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each call, and how often to repeat it in one timing."""

    def build(env_id: str, policy: str = "MlpPolicy", **kwargs: Any) -> Any:
        return algorithm(policy, env_id, seed=0, device="cpu", **kwargs)

    def predicting(model: Any, rows: int = 0, deterministic: bool = True) -> Callable[[], Any]:
        observation = model.observation_space.sample()
        observation = np.stack([observation] * rows) if rows else observation
        return lambda: model.predict(observation, deterministic=deterministic)

    def learn_with_callbacks() -> None:
        n_steps = budget(2048, 64)
        evaluation = EvalCallback(
            Monitor(gym.make("Pendulum-v1")), eval_freq=n_steps, best_model_save_path=folder, verbose=0
        )
        build("Pendulum-v1", n_steps=n_steps).learn(2 * n_steps, [evaluation, CheckpointCallback(n_steps, folder)])

    cartpole, pendulum = build("CartPole-v1"), build("Pendulum-v1", n_steps=64).learn(64)
    wide = build("Pendulum-v1", n_steps=64, n_epochs=1, policy_kwargs={"net_arch": [1024, 1024]}).learn(64)
    small_file, wide_file = folder / "small.zip", folder / "wide.zip"
    return {
        "predict, CartPole": (predicting(cartpole), 1000),
        "predict, CartPole, sampled": (predicting(cartpole, deterministic=False), 1000),
        "predict, Pendulum": (predicting(pendulum), 1000),
        "predict, Dict": (predicting(build("DictCartPole-v0", "MultiInputPolicy")), 500),
        "predict, 4096 observations": (predicting(pendulum, 4096), 20),
        "predict, 1024x1024": (predicting(wide), 200),
        "evaluate_policy, 5 Pendulum episodes": (lambda: evaluate_policy(pendulum, pendulum.env, 5), 1),
        "constructor to first step": (lambda: build("CartPole-v1").learn(1, lambda *_: False), 10),
        "learn with EvalCallback and CheckpointCallback": (learn_with_callbacks, 1),
        "save": (lambda: pendulum.save(small_file), 10),
        "load": (lambda: algorithm.load(small_file, device="cpu"), 10),
        "save, 1024x1024": (lambda: wide.save(wide_file), 1),
        "load, 1024x1024": (lambda: algorithm.load(wide_file, device="cpu"), 1),
    }


def seconds_a_call(call: Callable[[], Any], repeats: int) -> float:
    repeats = budget(repeats, 1)
    return timeit.timeit(call, number=repeats) / repeats


def rows() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        sides = calls(PPOVariant, Path(ours)), calls(PPO, Path(theirs))
        for name in sides[0]:
            runs = [[seconds_a_call(*side[name]) for side in sides] for _ in range(budget(4, 2))]
            our_time, their_time = (statistics.median(times[1:]) for times in zip(*runs, strict=True))
            yield {
                "call": name,
                "ours_us": round(our_time * 1e6, 1),
                "sb3_us": round(their_time * 1e6, 1),
                "speedup": round(their_time / our_time, 2),
            }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    record(rows(), "interfaces")
