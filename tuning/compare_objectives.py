"""Tune each objective on an equal budget, then compare: python tuning/compare_objectives.py [N_TRIALS [N_TIMESTEPS]]"""

import sys

from sb3_ppo_variants import bench, load_config, report, tune


def main(n_trials: int = 30, n_timesteps: int = 50_000) -> None:
    winners = []
    for objective in ("clip", "fixed_kl", "adaptive_kl"):
        config = load_config("Pendulum-v1", objective=objective, n_timesteps=n_timesteps)
        result = tune(config, f"runs/compare/{objective}", n_trials=n_trials, progress_bar=True)
        print(f"{objective}: {result.verdict}")
        winners.append(result.best.with_settings(name=f"{objective}, trial {result.finalists[0].trial}"))

    # These seeds played no part in choosing the winners.
    runs = [winner.with_settings(seed=seed) for winner in winners for seed in range(1000, 1500, 100)]
    bench(runs, "runs/compare/winners", progress_bar=True)
    print(report("runs/compare/winners").page)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
