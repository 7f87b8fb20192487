"""Tune on your own env, over your own space: python tuning/own_env.py [N_TRIALS [N_TIMESTEPS]]"""

import sys
from pathlib import Path

from sb3_ppo_variants import load_config, tune


def main(n_trials: int = 20, n_timesteps: int = 20_000) -> None:
    # "module:id" makes each worker import the module that registers the env.
    config = load_config("thermostat:Thermostat-v0", n_timesteps=n_timesteps, normalize=True)
    space = Path(__file__).with_name("thermostat_space.yml")
    print(tune(config, "runs/own_env", n_trials=n_trials, search_space=space, progress_bar=True).verdict)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
