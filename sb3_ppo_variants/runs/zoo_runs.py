"""Reads the folder that RL Zoo's ``train`` writes: a zip, beside a subfolder with the run's settings and normaliser."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.errors import ConfigError

_ALGOS = {"ppo": "ppo_variant", "ppo_lstm": "ppo_variant_lstm"}


@dataclass(frozen=True)
class ZooRun:
    """:param subfolder: Named after the env. It holds args.yml, config.yml and perhaps vecnormalize.pkl"""

    subfolder: Path
    config: RunConfig

    @classmethod
    def at(cls, folder: Path) -> "ZooRun | None":
        """None unless the Zoo wrote this folder."""
        arguments = next(folder.glob("*/args.yml"), None)
        return None if arguments is None else cls(arguments.parent, _read_config(arguments))

    @property
    def last_model_name(self) -> str:
        return f"{self.subfolder.name}.zip"

    def read(self, model_file: Path) -> SavedModel:
        """One of the run's zips, with the preprocessing that the Zoo keeps apart from it."""
        if not self.config["normalize"]:
            return SavedModel.read(model_file)
        statistics = self.subfolder / "vecnormalize.pkl"
        if not statistics.exists():
            raise ConfigError(f"{self.subfolder.parent} has no {statistics.name}")
        wrapper = pickle.loads(statistics.read_bytes())
        stages = [{"kind": "normalize", "state": normalizer.state_of(wrapper)}]
        if n_stack := self.config.get("frame_stack"):
            stages.append({"kind": "frame_stack", "state": {"n_stack": n_stack}})
        return SavedModel.read(model_file, Preprocessing(wrapper.observation_space, stages))


def _read_config(arguments_file: Path) -> RunConfig:
    file = arguments_file.with_name("config.yml")
    arguments, entry = (yaml_io.read_mapping(each, python_tags_as_data=True) for each in (arguments_file, file))
    with blamed_on(str(arguments_file), errors=(KeyError, IndexError)):
        env_id: Any = arguments["env"]
        # The Zoo's own string class is written as the arguments that would build it.
        env_id = env_id["args"][0] if isinstance(env_id, dict) else env_id[0] if isinstance(env_id, list) else env_id
        entry["algo"] = _ALGOS.get(arguments["algo"], arguments["algo"])
    entry |= {key: arguments[key] for key in ("env_kwargs", "gym_packages", "seed") if arguments.get(key) is not None}
    if arguments.get("n_timesteps", -1) > 0:
        entry["n_timesteps"] = arguments["n_timesteps"]
    if "NoVel" in env_id:  # the Zoo registers these itself
        entry["gym_packages"] = [*entry.get("gym_packages", ()), "rl_zoo3.import_envs"]
    return resolve_entry(env_id, entry, str(file), {}, "")
