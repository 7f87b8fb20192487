"""Tune one objective: python tuning/tune_one.py [N_TRIALS [N_TIMESTEPS]]"""

import sys

from sb3_ppo_variants import load_config, tune


def main(n_trials: int = 40, n_timesteps: int = 50_000) -> None:
    config = load_config("Pendulum-v1", objective="adaptive_kl", n_timesteps=n_timesteps)
    print(tune(config, "runs/tune_one", n_trials=n_trials, progress_bar=True).verdict)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
