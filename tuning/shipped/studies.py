"""The studies behind the shipped configs. They take hours, and resume: python tuning/shipped/studies.py [ENV ...]"""

import sys
from pathlib import Path
from typing import Any

from sb3_ppo_variants import load_config, tune

HERE = Path(__file__).parent
SEED = 1000  # the shipped configs are judged on seeds 0 to 4
KL = ("fixed_kl", "adaptive_kl")
FEW = {"search_space": HERE / "classic_space.yml", "n_finalists": 2, "final_seeds": 3}
# The objectives that fell short of the Zoo's published return with its values, the steps of a trial, and the options.
CLASSIC: dict[str, tuple[tuple[str, ...], int, dict[str, Any]]] = {
    "CartPole-v1": (("adaptive_kl",), 100_000, FEW | {"n_trials": 16, "seeds_per_trial": 3}),
    "Pendulum-v1": (("clip", *KL), 100_000, {"search_space": HERE / "pendulum_space.yml", "n_trials": 60}),
    "Acrobot-v1": (KL, 500_000, FEW | {"n_trials": 14}),
    "MountainCar-v0": (("clip", *KL), 1_000_000, FEW | {"n_trials": 16}),
    "LunarLander-v3": (KL, 500_000, FEW | {"n_trials": 12}),
}
MUJOCO: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": FEW | {"search_space": HERE / "mujoco_space.yml", "n_trials": 50},
    "Hopper-v5": FEW | {"search_space": HERE / "hopper_space.yml", "n_trials": 13},
    "Walker2d-v5": {"search_space": HERE / "mujoco_space.yml", "n_trials": 26, "n_finalists": 4, "final_seeds": 4},
}


def tune_classic(env_id: str) -> None:
    """From the Zoo's values, with a rate that decays."""
    objectives, n_timesteps, options = CLASSIC[env_id]
    rate = str(load_config(env_id, by_objective=None)["learning_rate"]).removeprefix("lin_")
    changes = {"n_timesteps": n_timesteps, "learning_rate": f"lin_{rate}", "final_eval_episodes": 50, "seed": SEED}
    for objective in objectives:
        base = load_config(env_id, objective=objective, by_objective=None, **changes)
        print(env_id, objective, tune(base, f"runs/shipped/{env_id}/{objective}", **options).verdict)


def tune_mujoco(env_id: str) -> None:
    base = load_config(env_id, HERE / "mujoco_base.yml", eval_episodes=3, seed=SEED)
    print(env_id, tune(base, f"runs/shipped/{env_id}", **MUJOCO[env_id]).verdict)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CLASSIC, *MUJOCO]:
        (tune_mujoco if name in MUJOCO else tune_classic)(name)
