"""Opens a trained model with what is known of its run: one of our folders, an RL Zoo folder, or a bare zip."""

from dataclasses import dataclass
from pathlib import Path

from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config import environments
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.folder import RunFolder
from sb3_ppo_variants.runs.zoo_runs import ZooRun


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
        if config := RunFolder(folder).config() if (folder / layout.PROGRESS).exists() or path.is_dir() else None:
            last, zoo_run = layout.MODEL, None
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
        if self.config:
            environments.env_spec(self.config)  # imports the run's packages, which the model may need
        with blamed_on(str(self.file)):
            return self.zoo_run.read(self.file) if self.zoo_run else SavedModel.read(self.file)
