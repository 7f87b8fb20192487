"""Whether the defaults learn: five seeds an objective, each scored on 20 fresh, deterministic episodes.

python benchmarks/learning.py
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tables import budget, record

from sb3_ppo_variants import PPOVariant

TASKS = {"CartPole-v1": budget(100_000, 1), "InvertedPendulum-v5": budget(200_000, 1)}


def runs() -> Iterator[dict[str, Any]]:
    for env_id, objective, seed in product(TASKS, ("clip", "fixed_kl", "adaptive_kl"), range(budget(5, 1))):
        model = PPOVariant("MlpPolicy", env_id, objective=objective, seed=seed).learn(TASKS[env_id])
        score, _ = evaluate_policy(model, make_vec_env(env_id, 20, seed=1000), 20)
        yield {"env": env_id, "objective": objective, "seed": seed, "timesteps": TASKS[env_id], "score": score}


if __name__ == "__main__":
    th.set_num_threads(1)
    record(runs(), "learning")
