"""Our tuner beside RL Zoo's, for the same wall time on two cores, and memory over a long study. About an hour.

    python benchmarks/tuner.py

Both start from the Zoo's values without gSDE, with the same step budget a trial, two jobs and five evaluations a trial.
Each uses its own search space, pruner and choice of winner. `bench` then trains both winners on ten fresh seeds.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
import psutil
from stable_baselines3.common.callbacks import BaseCallback
from tables import budget, record, run_python

from sb3_ppo_variants import bench, load_config, tune
from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.yaml_io import SHIPPED
from sb3_ppo_variants.reports import statistics

TASKS = budget({"Pendulum-v1": 50_000, "LunarLander-v3": 100_000}, {"CartPole-v1": 256})
SECONDS = 300
N_JOBS, N_TRIALS = budget((2, 10_000), (1, 1))
SEEDS = budget((0, 1, 2), (0,))  # a study each: one slow draw can take all of the Zoo's time
FRESH_SEEDS = budget(range(5000, 6000, 100), (5000, 5100))
MEMORY_READINGS = budget((10, 50, 100, 150, 200), (1,))  # at these trials
RETRAINING_SECONDS = 55  # of ours, set aside for the finalists


class CountSteps(BaseCallback):
    """Counts the Zoo's steps, which it does not record itself."""

    def _on_step(self) -> bool:
        if self.n_calls % 16 == 0:
            with open("steps.txt", "a") as file:
                print(16 * self.training_env.num_envs, file=file)
        return True


def zoo_search(env_id: str, seed: int, folder: Path) -> tuple[dict[str, Any], Any]:
    from rl_zoo3.hyperparams_opt import convert_onpolicy_params

    entry = yaml_io.read_mapping(SHIPPED / "ppo.yml")[env_id] | {"policy": "MlpPolicy", "callback": "tuner.CountSteps"}
    entry = {key: value for key, value in entry.items() if key not in ("by_objective", "use_sde")}
    entry |= budget({}, {"n_envs": 1})
    (folder / "zoo.yml").write_text(yaml_io.to_text({env_id: entry}))
    flags = f"--algo ppo --env {env_id} -n {TASKS[env_id]} --conf-file zoo.yml -optimize --num-threads 1"
    flags += f" --n-jobs {N_JOBS} --n-trials {N_TRIALS}"
    flags += f" --n-evaluations 5 --seed {seed} --study-name zoo --storage {folder / 'zoo.log'} --no-optim-plots"
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from rl_zoo3.train import train; train()"
    with suppress(subprocess.TimeoutExpired):  # it has no time budget of its own
        run_python("-c", code, *flags.split(), cwd=folder, timeout=SECONDS)
    journal = optuna.storages.journal.JournalFileBackend(str(folder / "zoo.log"))
    study = optuna.load_study(study_name="zoo", storage=optuna.storages.JournalStorage(journal))
    figures = {"trials": sum(trial.state.is_finished() for trial in study.trials), "seconds": SECONDS}
    figures["steps"] = sum(map(int, (folder / "steps.txt").read_text().split()))
    completed = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    best = convert_onpolicy_params(study.best_params) if completed else {}
    return figures, load_config(env_id, n_timesteps=TASKS[env_id], by_objective=None, use_sde=False, **best)


def our_search(env_id: str, seed: int, folder: Path) -> tuple[dict[str, Any], Any]:
    flags = f"--env {env_id} -n {TASKS[env_id]} --n-jobs {N_JOBS} --n-trials {N_TRIALS}"
    flags += f" --timeout {SECONDS - RETRAINING_SECONDS} --seed {seed} --hyperparams by_objective:None use_sde:False"
    started = time.perf_counter()
    run_python("-m", "sb3_ppo_variants", "tune", *flags.split(), "--run-dir", folder / "ours")
    seconds, trials = round(time.perf_counter() - started), pd.read_csv(folder / "ours" / "trials.csv")
    figures = {"trials": len(trials), "seconds": seconds, "steps": int(trials["steps"].sum())}
    return figures, load_config(conf_file=folder / "ours" / "best.yml")


def compare(scratch: Path, seed: int) -> Iterator[dict[str, Any]]:
    for env_id in TASKS:
        (folder := scratch / f"{env_id}_{seed}").mkdir()
        for name, search in {"rl_zoo3": zoo_search, "ours": our_search}.items():
            figures, winner = search(env_id, seed, folder)
            runs = [winner.with_settings(name=name, seed=fresh, eval_freq=0) for fresh in FRESH_SEEDS]
            summaries = [
                json.loads((each.run_dir / "summary.json").read_text())
                for each in bench(runs, folder / "fresh", n_jobs=budget(None, 1))
            ]
            mean, low, high = statistics.mean(np.array([summary["mean_reward"] for summary in summaries]))
            yield {
                "env": env_id,
                "tuner": name,
                "seed": seed,
                **figures,
                "million_steps_an_hour": round(figures["steps"] / figures["seconds"] * 3600 / 1e6, 1),
                **{key: round(float(value), 1) for key, value in {"score": mean, "low": low, "high": high}.items()},
            }


def footprint(scratch: Path) -> Iterator[dict[str, Any]]:
    """One process runs every trial, and reads its own memory and open files as each is drawn."""
    readings = {}

    def space(trial: optuna.Trial) -> dict[str, Any]:
        process = psutil.Process()
        readings[trial.number] = {
            "memory_mb": round(process.memory_info().rss / 2**20),
            "open_files": process.num_fds(),
        }
        return {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)}

    tune(
        load_config("CartPole-v1", n_timesteps=4096),
        scratch / "long",
        n_trials=MEMORY_READINGS[-1] + 1,
        n_jobs=1,
        search_space=space,
    )
    return ({"trial": number, **readings[number]} for number in MEMORY_READINGS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        record(footprint(Path(directory)), "tuner_footprint")
        record((row for seed in SEEDS for row in compare(Path(directory), seed)), "tuner")
