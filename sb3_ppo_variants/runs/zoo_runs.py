"""Reads the folder that RL Zoo's ``train`` writes: a zip, beside a subfolder with the run's settings and normaliser."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ppo_variants.algorithms import sb3_1
from sb3_ppo_variants.algorithms.saved_model import SavedModel
from sb3_ppo_variants.config import environments, spellings, yaml_io
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.envs.preprocessing import Preprocessing, parts_of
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
        return SavedModel.read(model_file, self._preprocessing)

    def _preprocessing(self, policy_space: spaces.Space) -> Preprocessing:
        has_images = any(map(is_image_space, parts_of(policy_space).values()))
        if has_images or {"frame_stack", "vec_env_wrapper"} & self.config.settings.keys():
            # Only the env can tell what these wrappers were given. Other runs open without it.
            with closing(environments.build_env(self.config, 1)) as env:
                found = Preprocessing.of(env)
        else:
            found = Preprocessing(policy_space, [{"kind": "normalize"}] if self.config["normalize"] else [])
        if normalizers := [stage for stage in found.stages if stage["kind"] == "normalize"]:
            normalizers[-1]["state"] = self._saved_normalizer()  # the Zoo saves the outermost
        return found

    def _saved_normalizer(self) -> normalizer.State:
        file = self.subfolder / "vecnormalize.pkl"
        if not file.exists():
            raise ConfigError(f"{self.subfolder.parent} has no {file.name}")
        with blamed_on(f"{file} is damaged, or needs code that is missing", errors=Exception):
            wrapper = sb3_1.unpickle(file.read_bytes())
            vars(wrapper).setdefault("norm_obs_keys", None)  # which early versions did not have
            return normalizer.state_of(wrapper)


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
    if entry.get("policy_kwargs"):
        with blamed_on(str(file), "policy_kwargs"):
            options = spellings.mapping("policy_kwargs", entry["policy_kwargs"])
            entry["policy_kwargs"] = sb3_1.upgrade_policy_kwargs(options)
    if "NoVel" in env_id:  # the Zoo registers these itself
        entry["gym_packages"] = [*entry.get("gym_packages", ()), "rl_zoo3.import_envs"]
    return resolve_entry(env_id, entry, str(file), {}, "")
