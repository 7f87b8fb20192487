"""Opens a trained model with what is known of its run: one of our folders, an RL Zoo folder, or a bare zip."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config import environments, yaml_io
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.folder import RunFolder

_ZOO_ALGOS = {"ppo": "ppo_variant", "ppo_lstm": "ppo_variant_lstm"}


@dataclass(frozen=True)
class StoredRun:
    """``config`` is None for a bare zip. ``statistics`` is the Zoo's separate file for the normaliser."""

    file: Path
    config: RunConfig | None
    statistics: Path | None = None

    @classmethod
    def at(cls, path: Path, best: bool = False) -> "StoredRun":
        """:param path: A run folder, or a zip, which is taken with the folder that it lies in if that is a run's"""
        if not path.exists():
            raise ConfigError(f"{path} is not a run folder or a model file: it does not exist")
        folder = path if path.is_dir() else path.parent
        if config := RunFolder(folder).config() if (folder / layout.PROGRESS).exists() or path.is_dir() else None:
            last, statistics = layout.MODEL, None
        elif arguments := next(folder.glob("*/args.yml"), None):
            config, last = _zoo_config(arguments), f"{arguments.parent.name}.zip"
            statistics = arguments.with_name("vecnormalize.pkl") if config["normalize"] else None
        elif path.is_dir():
            raise ConfigError(f"{folder} is not a run folder: it has no {layout.CONFIG}, and no RL Zoo args.yml")
        else:
            return cls(path, None)
        file = folder / (layout.BEST_MODEL if best else last) if path.is_dir() else path
        for needed in filter(None, (file, statistics)):
            if not needed.exists():
                raise ConfigError(f"{folder} has no {needed.name}")
        return cls(file, config, statistics)

    def read(self) -> SavedModel:
        if self.config:
            environments.env_spec(self.config)  # imports the run's packages, which the model may need
        with blamed_on(str(self.file)):
            return SavedModel.read(self.file, self._zoo_preprocessing())

    def _zoo_preprocessing(self) -> Preprocessing | None:
        if self.statistics is None or self.config is None:
            return None
        wrapper = pickle.loads(self.statistics.read_bytes())
        stages = [{"kind": "normalize", "state": normalizer.state_of(wrapper)}]
        if n_stack := self.config.get("frame_stack"):
            stages.append({"kind": "frame_stack", "state": {"n_stack": n_stack}})
        return Preprocessing(wrapper.observation_space, stages)


def _zoo_config(arguments_file: Path) -> RunConfig:
    file = arguments_file.with_name("config.yml")
    arguments, entry = (yaml_io.read_mapping(each, python_tags_as_data=True) for each in (arguments_file, file))
    with blamed_on(str(arguments_file), errors=(KeyError, IndexError)):
        env_id: Any = arguments["env"]
        # The Zoo's own string class is written as the arguments that would build it.
        env_id = env_id["args"][0] if isinstance(env_id, dict) else env_id[0] if isinstance(env_id, list) else env_id
        entry["algo"] = _ZOO_ALGOS.get(arguments["algo"], arguments["algo"])
    entry |= {key: arguments[key] for key in ("env_kwargs", "gym_packages", "seed") if arguments.get(key) is not None}
    if arguments.get("n_timesteps", -1) > 0:
        entry["n_timesteps"] = arguments["n_timesteps"]
    if "NoVel" in env_id:  # the Zoo registers these itself
        entry["gym_packages"] = [*entry.get("gym_packages", ()), "rl_zoo3.import_envs"]
    return resolve_entry(env_id, entry, str(file), {}, "")
