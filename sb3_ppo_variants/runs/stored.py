"""Opens a trained model with what is known of its run: one of our folders, an RL Zoo folder, or a bare zip."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms import archive
from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config import environments
from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.evaluation import Episode, play_episodes
from sb3_ppo_variants.runs.zoo_runs import ZooRun
from sb3_ppo_variants.training.randomness import globals_preserved


def load_agent(
    path: archive.Location, device: th.device | str = "auto", best: bool = False, *, leave_out_wrappers: bool = False
) -> Agent:
    """Load a saved model for acting. The file holds pickles, so load only files that you trust.

    :param path: A model's zip, or a run folder, ours or RL Zoo's
    :param best: For a run folder: take its best model rather than its last
    :param leave_out_wrappers: Act without the vector wrappers that cannot be rebuilt, instead of refusing the model
    """
    folder = Path(path) if isinstance(path, str | os.PathLike) else None
    if folder and (folder / layout.MODEL).is_file():
        saved = SavedModel.read(folder / (layout.BEST_MODEL if best else layout.MODEL))  # which needs no config or env
    elif folder and ZooRun.at(folder):
        saved = StoredRun.at(folder, best).read()
    elif best:
        raise ValueError(f"best=True needs a run folder, and {path} has no {layout.MODEL}")
    else:
        saved = SavedModel.read(path)
    if not leave_out_wrappers:
        saved.preprocessing.require_whole()
    return saved.agent(device)


@dataclass(frozen=True)
class StoredRun:
    """``config`` is None for a bare zip."""

    file: Path
    config: RunConfig | None
    zoo_run: ZooRun | None = None

    @classmethod
    def at(cls, path: Path, best: bool = False) -> "StoredRun":
        """:param path: A run folder, or a zip, which is taken with the folder that it lies in if that is a run's"""
        if not path.exists():
            raise ConfigError(f"{path} is not a run folder or a model file: it does not exist")
        folder = path if path.is_dir() else path.parent
        if best and path.is_file() and path.name != layout.BEST_MODEL:
            raise ConfigError(f"{path} is one model, so there is no best to choose: give its run folder instead")
        if (folder / layout.CONFIG).exists() and (path.is_dir() or layout.is_run_folder(folder)):
            config, last, zoo_run = load_config(conf_file=folder / layout.CONFIG), layout.MODEL, None
        elif zoo_run := ZooRun.at(folder):
            config, last = zoo_run.config, zoo_run.last_model_name
        elif path.is_dir():
            raise ConfigError(f"{folder} is not a run folder: it has no {layout.CONFIG}, and no RL Zoo args.yml")
        else:
            return cls(path, None)
        file = folder / (layout.BEST_MODEL if best else last) if path.is_dir() else path
        if not file.exists():
            raise ConfigError(f"{folder} has no {file.name}")
        return cls(file, config, zoo_run)

    def read(self) -> SavedModel:
        if self.config and not self.zoo_run:
            environments.env_spec(self.config)  # imports the run's packages, which the model may need
        with blamed_on(str(self.file)):
            return self.zoo_run.read(self.file) if self.zoo_run else SavedModel.read(self.file)

    def play(
        self, config: RunConfig, n_episodes: int, seed: int, on_frame: Callable[[VecEnv, int], None] | None = None
    ) -> list[Episode]:
        """With the stored model, on the env of ``config``."""
        with globals_preserved(th.device("cpu")):
            th.manual_seed(seed)  # gSDE draws its noise as the policy is built
            agent = self.read().agent()
        return play_episodes(agent, config, n_episodes, seed, on_frame)
