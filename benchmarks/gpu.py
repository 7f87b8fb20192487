"""The torch engine beside Stable-Baselines3's PPO on a CUDA device, with host syncs counted.

    python benchmarks/gpu.py

The image env costs almost nothing, so the figures are the algorithms' own.
"""

import statistics
import time
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from tables import CHECKING

from sb3_ppo_variants import PPOVariant


class StillImage(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)
    frame = observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.frame, float(action == 0), self.np_random.random() < 0.01, False, {}


WORKLOADS = {
    "cnn": ("CnnPolicy", StillImage, 8, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}, 8192),
    "pendulum": ("MlpPolicy", "Pendulum-v1", 1, {}, 2048),
    "cartpole_64_envs": ("MlpPolicy", "CartPole-v1", 64, {"n_steps": 128, "batch_size": 2048, "n_epochs": 4}, 32_768),
}
CONTENDERS = {"sb3": PPO, **{name: partial(PPOVariant, objective=name) for name in ("clip", "adaptive_kl")}}


def run(algorithm: Any, workload: str, count_syncs: bool = False) -> float:
    """Steps a second, or host syncs a thousand steps."""
    policy, env, n_envs, hyperparameters, timesteps = WORKLOADS[workload]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = algorithm(policy, make_vec_env(env, n_envs), device="cuda", seed=0, **hyperparameters)
        th.cuda.set_sync_debug_mode("warn" if count_syncs else "default")
        started = time.perf_counter()
        model.learn(timesteps)
        th.cuda.set_sync_debug_mode("default")
    th.cuda.synchronize()
    if count_syncs:
        return 1000 * sum("called a synchronizing" in str(warning.message) for warning in caught) / timesteps
    return timesteps / (time.perf_counter() - started)


if __name__ == "__main__":
    if CHECKING and not th.cuda.is_available():
        print("No CUDA device, so only the imports were checked")
        raise SystemExit
    th.set_num_threads(1)
    print(th.cuda.get_device_name(), "torch", th.__version__)
    for workload in WORKLOADS:
        syncs = {name: run(algorithm, workload, count_syncs=True) for name, algorithm in CONTENDERS.items()}  # warms up
        runs = [{name: run(algorithm, workload) for name, algorithm in CONTENDERS.items()} for _ in range(3)]
        for name in CONTENDERS:
            speed = statistics.median(speeds[name] for speeds in runs)
            print(f"{workload} {name}: {speed:.0f} steps/s, {syncs[name]:.0f} syncs a thousand steps", flush=True)
