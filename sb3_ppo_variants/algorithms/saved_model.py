"""Reads from any algorithm's zip what acting and fine-tuning need."""

import base64
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import ConstantSchedule, get_device

from sb3_ppo_variants.algorithms import archive, sb3_1
from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.algorithms.building import build_policy, choose_device
from sb3_ppo_variants.algorithms.persistence import MISSING_STATISTICS, lacks_statistics
from sb3_ppo_variants.envs.preprocessing import Preprocessing

# All that building a policy takes. The rest of a model's data may be pickled code that does not load here.
_NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "_last_original_obs")
_VERSION = "_stable_baselines3_version"
_ONLY_FOR_TRAINING = ("objective", "ent_coef", "critic_learning_rate", "extensions", "random_streams")


@dataclass(frozen=True)
class SavedModel:
    """The part of a zip that acting and fine-tuning need, whichever algorithm wrote it."""

    data: dict[str, Any]
    parameters: dict[str, Any]
    preprocessing: Preprocessing
    objective: dict[str, Any]  # its name and options, where those are plain data
    extras: dict[str, Any]  # the rest of our member that holds no code

    @classmethod
    def read(
        cls, path: archive.Location, preprocessing_for: Callable[[spaces.Space], Preprocessing] = Preprocessing
    ) -> "SavedModel":
        """:param preprocessing_for: For a zip that lacks its own. It gets the policy's observation space"""
        content = archive.read(path)
        state = archive.read_state(content, str(path), skip=_ONLY_FOR_TRAINING)
        saved = archive.read_attributes(content, str(path))
        with zipfile.ZipFile(content) as members:
            version = members.read(_VERSION) if _VERSION in members.namelist() else b""
        data: dict[str, Any] = {key: None if isinstance(value, dict) else value for key, value in saved.items()}
        data |= {key: _decoded(key, saved[key]) for key in _NEEDED if key in saved}
        parameters: dict[str, Any] = load_from_zip_file(content, load_data=False, device="cpu")[1]
        if version.startswith((b"0.", b"1.")):
            data["policy_kwargs"] = sb3_1.upgrade_policy_kwargs(data["policy_kwargs"])
            parameters["policy"] = sb3_1.upgrade_weights(parameters["policy"])
        own = Preprocessing.from_state(state.get("preprocessing"))
        preprocessing = own or preprocessing_for(data["observation_space"])
        if lacks_statistics(data, preprocessing):
            raise ValueError(MISSING_STATISTICS)
        return cls(data, parameters, preprocessing, archive.read_undecoded(content).get("objective", {}), state)

    def agent(self, device: th.device | str = "auto") -> Agent:
        """It leaves out any ``preprocessing.foreign_wrappers``."""
        data = self.data
        policy = build_policy(data, ConstantSchedule(0.0))
        policy.load_state_dict(self.parameters["policy"])
        device = choose_device(device, type(policy), data["policy_kwargs"], "auto", data["observation_space"])
        policy.to(get_device(device))
        if data.get("use_sde"):
            policy.reset_noise()
        return Agent(policy, self.preprocessing, data.get("use_masking", True), self.extras.get("engine", "auto"))


def _decoded(key: str, value: Any) -> Any:
    """One entry of SB3's ``data`` member."""
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    try:
        return sb3_1.unpickle(base64.b64decode(value[":serialized:"]))
    except Exception as error:
        raise ValueError(
            f"Could not restore the model's {key}: {error!r}. Make the code that it names importable. "
            "Code from a script or a notebook loads only under the Python version that saved it."
        ) from error
