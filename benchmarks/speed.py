"""Training speed beside Stable-Baselines3 or sb3-contrib: same hyperparameters, SB3's own vector env, warm.

    python benchmarks/speed.py [--only NAME ...] [--repeats 3]

Contenders take turns, and each figure is the median over the repeats. SB3 is timed at each thread count, and its
best counts. Run it with nothing else running.
"""

import argparse
import os
import statistics
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from tables import record

from sb3_ppo_variants import MaskablePPOVariant, PPOVariant, RecurrentPPOVariant

OBJECTIVES = ("clip", "fixed_kl", "adaptive_kl")


@dataclass
class Workload:
    env_id: Any
    timesteps: int
    normalize: bool = False
    n_envs: int = 1
    engine: str = "auto"
    policy: str = "MlpPolicy"
    peer: Any = PPO
    ours: Any = PPOVariant
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    learn_kwargs: dict[str, Any] = field(default_factory=dict)

    def make_env(self) -> VecEnv:
        env = make_vec_env(self.env_id, self.n_envs, seed=0)
        return VecNormalize(env) if self.normalize else env


def read_locals(locals_: dict[str, Any], globals_: dict[str, Any]) -> bool:
    return locals_["values"] is not None


def masked_cartpole() -> gym.Env:
    """A cheap masked env: no pushing outwards near the edges."""
    return ActionMasker(gym.make("CartPole-v1"), lambda env: [(x := env.unwrapped.state[0]) > -2, x < 2])


MASKED = {"peer": MaskablePPO, "ours": MaskablePPOVariant}
RECURRENT = {"peer": RecurrentPPO, "ours": RecurrentPPOVariant, "policy": "MlpLstmPolicy"}
SMALL_LSTM = {"batch_size": 256, "policy_kwargs": {"lstm_hidden_size": 64}}
WIDE = {"n_steps": 512, "n_epochs": 20, "policy_kwargs": {"net_arch": [256, 256]}}
WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 20_480),
    "halfcheetah": Workload("HalfCheetah-v5", 20_480, normalize=True),
    "halfcheetah_256": Workload("HalfCheetah-v5", 10_240, normalize=True, hyperparameters=WIDE),
    "cartpole_torch": Workload("CartPole-v1", 20_480, engine="torch"),
    "cartpole_callback": Workload("CartPole-v1", 20_480, learn_kwargs={"callback": read_locals}),
    "cartpole_8_envs": Workload(
        "CartPole-v1", 20_480, n_envs=8, hyperparameters={"n_steps": 32, "batch_size": 256, "n_epochs": 20}
    ),
    "masked_contrib_env": Workload(partial(InvalidActionEnvDiscrete, 80, n_invalid_actions=60), 10_240, **MASKED),
    "masked_cartpole": Workload(masked_cartpole, 10_240, **MASKED),
    "recurrent": Workload("CartPole-v1", 2048, **RECURRENT),
    "recurrent_8_envs": Workload("CartPole-v1", 8192, n_envs=8, hyperparameters=SMALL_LSTM, **RECURRENT),
}


def steps_per_second(workload: Workload, algorithm: Any, threads: int, timesteps: int) -> float:
    th.set_num_threads(threads)
    model = algorithm(workload.policy, workload.make_env(), seed=0, device="cpu", **workload.hyperparameters)
    started = time.perf_counter()
    model.learn(timesteps, **workload.learn_kwargs)
    return model.num_timesteps / (time.perf_counter() - started)


def env_microseconds(workload: Workload, steps: int = 5000) -> float:
    env = workload.make_env()
    env.reset()
    actions = [np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(steps)]
    started = time.perf_counter()
    for action in actions:
        env.step(action)
        if workload.peer is MaskablePPO:
            env.env_method("action_masks")
    return (time.perf_counter() - started) / (steps * env.num_envs) * 1e6


def measure(name: str, repeats: int) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    thread_counts = [count for count in (1, 2, 4, 8) if count <= (os.cpu_count() or 1)]
    contenders: dict[Any, tuple[Any, int]] = {count: (workload.peer, count) for count in thread_counts}
    contenders |= {o: (partial(workload.ours, objective=o, engine=workload.engine), 1) for o in OBJECTIVES}
    for algorithm, threads in contenders.values():
        steps_per_second(workload, algorithm, threads, timesteps=1)  # one rollout and update, to warm up
    runs = [
        {key: steps_per_second(workload, *contender, workload.timesteps) for key, contender in contenders.items()}
        for _ in range(repeats)
    ]
    speeds = {key: statistics.median(run[key] for run in runs) for key in contenders}
    best_threads = max(thread_counts, key=speeds.__getitem__)
    env_cost = env_microseconds(workload)
    return [
        {
            "workload": name,
            "objective": objective,
            "steps_per_second": round(speeds[objective]),
            "sb3_steps_per_second": round(speeds[best_threads]),
            "sb3_threads": best_threads,
            "speedup": round(speeds[objective] / speeds[best_threads], 2),
            "vec_env_us_per_step": round(env_cost, 1),
        }
        for objective in OBJECTIVES
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="print these workloads, and keep no table")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = (row for name in args.only or WORKLOADS for row in measure(name, args.repeats))
    record(rows, None if args.only else "speed")


if __name__ == "__main__":
    main()
