"""The studies behind the shipped configs. They take hours, and resume: python tuning/shipped/studies.py [ENV ...]"""

import sys
from pathlib import Path

from sb3_ppo_variants import load_config, tune

HERE = Path(__file__).parent
SEED = 1000  # the shipped configs are judged on seeds 0 to 4
KL = ("fixed_kl", "adaptive_kl")
# The objectives that fell short with the Zoo's values, the steps of a trial, and the trials of each study.
CLASSIC = {
    "CartPole-v1": (("adaptive_kl",), 100_000, 16),
    "Pendulum-v1": (("clip", *KL), 100_000, 30),
    "Acrobot-v1": (KL, 500_000, 14),
    "MountainCar-v0": (("clip", *KL), 1_000_000, 16),
    "LunarLander-v3": (KL, 500_000, 12),
}
MUJOCO = {"HalfCheetah-v5": 40, "Hopper-v5": 40, "Walker2d-v5": 40}


def tune_classic(env_id: str) -> None:
    objectives, n_timesteps, n_trials = CLASSIC[env_id]
    rate = str(load_config(env_id, by_objective=None)["learning_rate"]).removeprefix("lin_")
    changes = {"n_timesteps": n_timesteps, "learning_rate": f"lin_{rate}", "final_eval_episodes": 50, "seed": SEED}
    for objective in objectives:
        base = load_config(env_id, objective=objective, by_objective=None, **changes)
        options = {"search_space": HERE / "classic_space.yml", "n_finalists": 2, "final_seeds": 3}
        options["seeds_per_trial"] = 3 if env_id == "CartPole-v1" else 1  # one seed cannot tell steady from lucky
        print(env_id, objective, tune(base, f"runs/shipped/{env_id}/{objective}", n_trials=n_trials, **options).verdict)


def tune_mujoco(env_id: str) -> None:
    base = load_config(env_id, HERE / "mujoco_base.yml", eval_episodes=3, seed=SEED)
    options = {"search_space": HERE / "mujoco_space.yml", "n_finalists": 2, "final_seeds": 2}
    print(env_id, tune(base, f"runs/shipped/{env_id}", n_trials=MUJOCO[env_id], **options).verdict)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CLASSIC, *MUJOCO]:
        (tune_mujoco if name in MUJOCO else tune_classic)(name)
