"""Saving and loading: Stable-Baselines3's own, plus the state that it knows nothing of."""

import copy
import inspect
import io
import math
import os
import warnings
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms import archive
from sb3_ppo_variants.algorithms.building import check_observation_kind
from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.envs.lean_dummy import LeanDummyVecEnv
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.objectives.builtin import unpack_objective
from sb3_ppo_variants.policies.recurrence import LstmStates
from sb3_ppo_variants.training.extensions.builtin import make_extensions, pack_extensions
from sb3_ppo_variants.training.randomness import GLOBAL_GENERATORS, derived_seed, globals_preserved
from sb3_ppo_variants.training.settings import RULES
from sb3_ppo_variants.training.trainer import Trainer, follow_discount

Model = TypeVar("Model", bound="PersistentAlgorithm")

_SB3_ARGUMENTS = inspect.signature(PPO).parameters
#: The settings that go into our member alone.
_OUR_SETTINGS = [name for name in RULES if name not in _SB3_ARGUMENTS]
#: These go there too, while SB3 gets the nearest value that it understands.
_SIMPLIFIED = ["ent_coef", "max_grad_norm"]
_NOT_SAVED_BY_SB3 = [
    "trainer",
    "_predictor",
    "_preprocessing",
    "_requested_device",
    "_last_lstm_states",
    "_saved_lstm_states",
]

MISSING_STATISTICS = (
    "This model trained with VecNormalize, but its file, written by Stable-Baselines3, lacks the statistics. "
    "Join them with PPOVariant.load(zip_path, env=VecNormalize.load(pkl_path, env)).save(new_path)."
)


class PersistentAlgorithm(OnPolicyAlgorithm):
    """The part of ``PPOVariant`` that saves and loads a model together with its trainer and its preprocessing."""

    trainer: Trainer
    engine: str
    _preprocessing: Preprocessing | None  # as loaded; while there is an env, the env's own counts
    _last_lstm_states: LstmStates = None
    _saved_lstm_states: np.ndarray | None = None  # as loaded: actor and critic, hidden and cell

    def save(
        self, path: archive.Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save to a zip that ``PPO.load`` also opens. A failed or interrupted save leaves an earlier file whole.

        Once ranks have trained together, only rank 0 writes to a path.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or a binary file
        :param exclude: Further attributes to leave out
        :param include: Attributes to save although SB3 leaves them out by default
        """
        if self.trainer.team and self.trainer.team.ranks.rank and isinstance(path, str | os.PathLike):
            return
        as_sb3 = copy.copy(self)
        as_sb3.max_grad_norm = self.max_grad_norm or math.inf
        as_sb3.ent_coef = RULES["ent_coef"].value_at("ent_coef", self.ent_coef, self._current_progress_remaining)
        content = io.BytesIO()
        OnPolicyAlgorithm.save(as_sb3, content, exclude, include)

        state = {name: getattr(self, name) for name in _OUR_SETTINGS + _SIMPLIFIED} | self.trainer.state_dict()
        state["extensions"] = pack_extensions(self.trainer.extensions)
        state["preprocessing"] = self.get_preprocessing().state_dict()
        if self._last_lstm_states is not None:
            state["lstm_states"] = th.stack([th.stack(pair) for pair in self._last_lstm_states]).cpu().numpy()
        archive.add_state(content, state)
        archive.write(path, content)

    @classmethod
    def load(
        cls: type[Model],
        path: archive.Location,
        env: GymEnv | str | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Model:
        """Load a zip saved by this class or by SB3's ``PPO``. It holds pickles, so load only files that you trust.

        :param env: Needed to train on. If the model trained with ``VecNormalize``, the statistics are put back
        :param custom_objects: Values to use in place of saved ones, which are then not unpickled
        :param force_reset: Whether the next ``learn`` starts with a reset of the env
        :param kwargs: Constructor arguments to change, or saved values to replace
        """
        content = archive.read(path)
        saved = archive.read_attributes(content, str(path)) | archive.read_undecoded(content)
        replaced = cls._checked_replacements(saved, custom_objects or {}, kwargs)
        spaces = [saved.get(key, {}) for key in {"observation_space", "action_space"} - replaced.keys()]
        if any("'gym.spaces" in space.get(":type:", "") for space in spaces) and not find_spec("gym"):
            raise ValueError(
                f"{path} was saved with OpenAI Gym. load_agent and `ppo-variants train -i` open it as it is; "
                "for load, pip install gym shimmy"
            )
        device = replaced.pop("device", device)
        state = _read_state(content, str(path), replaced)
        trainer = Trainer(state.pop("objective"), make_extensions(state.get("extensions")))
        preprocessing = Preprocessing.from_state(state.get("preprocessing"))
        if env is not None:
            env = cls._wrap_env(maybe_make_env(env, verbose=0))
            env = preprocessing.restore_normalizer(env) if preprocessing else env

        # SB3 sets these as attributes before it sets the model up, which checks them.
        plain_arguments = cls._arguments() - {"objective_kwargs", "extensions"}
        attributes = {name: value for name, value in state.items() if name in RULES or name in plain_arguments}
        attributes |= {"trainer": trainer, "_preprocessing": preprocessing, "_requested_device": device}
        attributes["_saved_lstm_states"] = state.get("lstm_states")
        if "stats_window_size" in attributes:
            attributes["_stats_window_size"] = attributes.pop("stats_window_size")
        # As an argument, SB3 compares policy_kwargs with the saved ones.
        unread = {key: value for key, value in replaced.items() if key not in kwargs.keys() & {"policy_kwargs"}}

        # SB3 would reseed the process from the saved seed. Tensors land on the CPU, and move once the device is known.
        with GLOBAL_GENERATORS, nullcontext() if "seed" in replaced else globals_preserved(th.device("cpu")):
            model = super().load(content, env, "cpu", unread, print_system_info, force_reset, **attributes)
            if "seed" in replaced:
                state.pop("random_streams", None)
            elif model.seed is not None and model.num_timesteps:
                # The first seed again would replay the run's first episodes.
                model.set_random_seed(derived_seed(model.seed, model.num_timesteps))
        model._check_policy(kwargs.get("policy", model.policy_class))
        trainer.load_state_dict(state)
        trainer.hold_std(model.policy)
        trainer.look_ahead(model.num_timesteps, model.n_envs, model._total_timesteps)
        follow_discount(model.env, saved.get("gamma", model.gamma), model.gamma)
        if env is not None and lacks_statistics(vars(model), model.get_preprocessing()):
            warnings.warn(MISSING_STATISTICS, stacklevel=2)
        return model

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Change the env. As in ``load``, one that lacks the model's normaliser gets it."""
        super().set_env(self.get_preprocessing().restore_normalizer(self._wrap_env(env, self.verbose)), force_reset)
        if self.trainer.team:
            self.trainer.team.seeded_apart = False

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """As SB3's, with the lean vector env. One that the user made is left as it is."""
        if isinstance(env, gym.Env):  # some kinds would fail obscurely in the vector env
            check_observation_kind(env.observation_space)
        wrapped = OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env, VecEnv):
            wrapped.unwrapped.__class__ = LeanDummyVecEnv
        return wrapped

    def get_preprocessing(self) -> Preprocessing:
        """The wrappers that turn raw observations into this model's input."""
        if self.env is not None:
            return Preprocessing.of(self.env)
        return self._preprocessing or Preprocessing(self.observation_space)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_OUR_SETTINGS, *_NOT_SAVED_BY_SB3]

    @classmethod
    def _arguments(cls) -> set[str]:
        # A subclass's constructor may pass **kwargs on to its parents'.
        constructors = [base.__init__ for base in cls.__mro__[: cls.__mro__.index(PersistentAlgorithm)]]  # type: ignore[misc]
        return {
            name
            for constructor in constructors
            for name, parameter in inspect.signature(constructor).parameters.items()
            if parameter.default is not parameter.empty and not name.startswith("_")
        }

    @classmethod
    def _checked_replacements(
        cls, saved: Collection[str], custom_objects: dict[str, Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """What ``load`` was given in place of saved values. SB3 takes any name, and so drops a misspelt one."""
        for_learn = kwargs.keys() & inspect.signature(cls.learn).parameters.keys() - {*saved}
        for name in sorted(for_learn):
            warnings.warn(f"{name} has no effect in load: pass it to learn", stacklevel=3)
        given = {name: value for name, value in kwargs.items() if name not in (*for_learn, "policy")}
        for what, names in (("argument to load:", given), ("key of custom_objects:", custom_objects)):
            for name in names.keys() - {*saved}:
                check_choice(what, name, sorted(cls._arguments()))
        if "lr_schedule" in given:  # which SB3 makes anew from learning_rate
            given.setdefault("learning_rate", given["lr_schedule"])
        return custom_objects | given

    def _check_policy(self, policy: str | type) -> None:
        if self.policy_aliases.get(policy, policy) is not self.policy_class:  # type: ignore[arg-type]
            raise ValueError(
                f"The file has the policy {self.policy_class.__name__}, not policy={policy!r}. "
                "Leave that argument out, or put the weights into another class with policy_class=..."
            )


def _read_state(content: io.BytesIO, name: str, replaced: dict[str, Any]) -> dict[str, Any]:
    """Our member with ``load``'s changes, and with the objective as an object."""
    # Naming a built-in objective again keeps its state. Any other is not unpickled if it is replaced.
    packed = archive.read_undecoded(content).get("objective", {})
    keeps_objective = "objective" not in replaced or replaced["objective"] == packed.get("name")
    state = archive.read_state(content, name, replaced.keys() - ({"objective"} if keeps_objective else set()))
    packed = state.get("objective", {"name": "clip", "options": {}})
    objective = unpack_objective(packed, replaced.get("objective"), replaced.get("objective_kwargs"))
    return state | replaced | {"objective": objective}


def lacks_statistics(attributes: dict[str, Any], preprocessing: Preprocessing) -> bool:
    """Whether a model with these attributes trained with a normaliser that it no longer has."""
    # SB3's off-policy algorithms set this attribute always, and the others only under VecNormalize.
    on_policy = "n_steps" in attributes and "replay_buffer_class" not in attributes
    return on_policy and attributes.get("_last_original_obs") is not None and not preprocessing.normalizer_states
