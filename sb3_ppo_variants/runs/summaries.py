"""What ``summary.json`` says of a run."""

import platform
import warnings
from importlib.metadata import version
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ppo_variants import __version__
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.evaluation import Episode, count_cut, means_of, score_of
from sb3_ppo_variants.runs.recorder import Recorder
from sb3_ppo_variants.training.ranks import place_in_job


def final_figures(episodes: list[Episode], config: RunConfig) -> dict[str, Any]:
    means = means_of(episodes)
    for name in config.get("metrics", {}).keys() - means.keys():
        warnings.warn(
            f"The metric {name!r} has no value: the final evaluation's info lacked it, or had a NaN", stacklevel=2
        )
    return {
        "mean_reward": means["reward"],
        "std_reward": float(np.std([episode.reward for episode in episodes])),
        "metrics": {name: value for name, value in means.items() if name != "reward"},
        "score": score_of(means, config),
        "n_eval_episodes": len(episodes),
        "cut_episodes": count_cut(episodes),
    }


def identity(config: RunConfig) -> dict[str, Any]:
    known: dict[str, Any] = {
        key: config[key]
        for key in ("algo", "baseline", "trained_agent", "seed", "n_timesteps")
        if key in config.settings
    }
    return {"format_version": layout.FORMAT_VERSION, "env": config.env_id, **known}


def summarise(config: RunConfig, model: BaseAlgorithm, recorder: Recorder, outcome: dict[str, Any]) -> dict[str, Any]:
    wall_time, eval_time = recorder.wall_time, recorder.state.eval_time
    packages = ("stable-baselines3", "torch", "gymnasium", "numpy", "numba")
    return {
        **identity(config),
        "num_timesteps": model.num_timesteps,
        **outcome,
        "train_mean_reward": recorder.train_mean_reward,
        "best": dict(zip(("timestep", "score"), recorder.best, strict=True)) if recorder.best else None,
        "evaluations": recorder.state.evaluations,
        "wall_time": round(wall_time, 3),
        "eval_time": round(eval_time, 3),
        "steps_per_second": round(model.num_timesteps / (wall_time - eval_time)),
        "device": str(model.device),
        "ranks": place_in_job()[1],
        "engine": getattr(model, "active_engine", None),
        "versions": {
            "sb3-ppo-variants": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in packages},
        },
    }
