"""Saving and loading: Stable-Baselines3's own, plus the state that it knows nothing of."""

import copy
import inspect
import io
import math
import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms import archive
from sb3_ppo_variants.algorithms.arguments import SCHEDULED
from sb3_ppo_variants.algorithms.teamwork import Team
from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.envs.lean_dummy import LeanDummyVecEnv
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.objectives.builtin import OBJECTIVES, Objective, check_options, make_objective
from sb3_ppo_variants.schedules import current_value
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.extensions.registry import builtin_name, load_states, make_extensions, states_of
from sb3_ppo_variants.training.randomness import RandomStreams, derived_seed, globals_preserved
from sb3_ppo_variants.training.returns import ReturnScale

Model = TypeVar("Model", bound="PersistentAlgorithm")

#: Attributes that go into our member as they are, by the key that they have there.
_ATTRIBUTES = {
    "total_budget": "_total_budget",
    **{name: name for name in ("engine", "vf_clip_mode", "critic_learning_rate", "critic_epochs")},
    **{name: name for name in ("recompute_advantage", "standardize_returns", "fixed_std")},
}
#: These go there too, while SB3 gets the nearest value that it understands.
_SIMPLIFIED = ("ent_coef", "max_grad_norm")
_NOT_SAVED_BY_SB3 = (
    "extensions",
    "_return_scale",
    "_team",
    "_predictor",
    "_objective",
    "_engines",
    "_streams",
    "_preprocessing",
    "_requested_device",
    "_warned_of_clipping",
    "_last_lstm_states",
    "_saved_lstm_states",
    "_mask_source",
    "_rollout_ends",
)

MISSING_STATISTICS = (
    "This model trained with VecNormalize, but its file, written by Stable-Baselines3, lacks the statistics. "
    "Join them with PPOVariant.load(zip_path, env=VecNormalize.load(pkl_path, env)).save(new_path)."
)


class PersistentAlgorithm(OnPolicyAlgorithm):
    """The part of ``PPOVariant`` that keeps a model together with its objective, normaliser and random streams."""

    engine: str
    ent_coef: Any
    max_grad_norm: Any
    extensions: list[Extension]
    _objective: Objective
    _return_scale: ReturnScale
    _team: Team | None
    _streams: RandomStreams
    _preprocessing: Preprocessing | None  # as loaded; while there is an env, the env's own counts
    _last_lstm_states: Any = None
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
        if self._team and self._team.ranks.rank and isinstance(path, str | os.PathLike):
            return
        as_sb3 = copy.copy(self)
        as_sb3.max_grad_norm = math.inf if self.max_grad_norm is None else self.max_grad_norm
        progress = self._current_progress_remaining
        as_sb3.ent_coef = current_value("ent_coef", self.ent_coef, progress, SCHEDULED["ent_coef"])
        content = io.BytesIO()
        OnPolicyAlgorithm.save(as_sb3, content, exclude, include)

        state = {key: getattr(self, attribute) for key, attribute in _ATTRIBUTES.items()}
        state["objective"] = _pack(self._objective)
        state |= {name: getattr(self, name) for name in _SIMPLIFIED}
        state["extensions"] = [
            {name: each.options()} if (name := builtin_name(each)) else each for each in self.extensions
        ]
        state["extension_states"] = states_of(self.extensions)
        state["return_scale"] = self._return_scale
        state["preprocessing"] = self.get_preprocessing().state_dict()
        state["random_streams"] = self._streams.state_dict(self.device)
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
        :param kwargs: Constructor arguments to change
        """
        content = archive.read(path)
        replaced = {**(custom_objects or {}), **kwargs}
        # Naming the saved objective again keeps its state, so that one is read unless an object replaces it.
        skip = replaced.keys() - {"objective"}
        try:
            state = archive.read_state(content, str(path), skip)
        except ValueError:
            if "objective" not in replaced:
                raise
            state = archive.read_state(content, str(path), replaced)

        overrides = cls._checked_overrides(kwargs)
        for key, attribute in (_ATTRIBUTES | {name: name for name in _SIMPLIFIED}).items():
            if key in replaced or key in state:
                overrides[attribute] = replaced[key] if key in replaced else state[key]
        overrides["_objective"] = _unpack(state.get("objective"), replaced)
        overrides["extensions"] = make_extensions((state | replaced).get("extensions"))
        overrides["_return_scale"] = ReturnScale(*state.get("return_scale", ()))
        overrides["_saved_lstm_states"] = state.get("lstm_states")
        overrides["_requested_device"] = device
        preprocessing = Preprocessing.from_state(state.get("preprocessing"))
        overrides["_preprocessing"] = preprocessing
        if env is not None:
            env = cls._wrap_env(maybe_make_env(env, verbose=0))
            env = preprocessing.restore_normalizer(env) if preprocessing else env

        # SB3 would reseed the process from the saved seed. Tensors land on the CPU, and move once the device is known.
        with nullcontext() if "seed" in replaced else globals_preserved(th.device("cpu")):
            model = super().load(content, env, "cpu", custom_objects, print_system_info, force_reset, **overrides)
            if "seed" not in replaced:
                model._continue_randomness(state.get("random_streams"))
        load_states(model.extensions, state.get("extension_states", []))
        model._hold_std()
        model._align_objective()
        if env is not None and lacks_statistics(vars(model), model.get_preprocessing()):
            warnings.warn(MISSING_STATISTICS, stacklevel=2)
        return model

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Change the env. As in ``load``, one that lacks the model's normaliser gets it."""
        super().set_env(self.get_preprocessing().restore_normalizer(self._wrap_env(env, self.verbose)), force_reset)
        if self._team:
            self._team.seeded = False

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """As SB3's, with the lean vector env. One that the user made is left as it is."""
        wrapped = OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env, VecEnv):
            wrapped.unwrapped.__class__ = LeanDummyVecEnv
        return wrapped

    def get_preprocessing(self) -> Preprocessing:
        """The wrappers that turn raw observations into this model's input."""
        if self.env is not None:
            return Preprocessing.of(self.env)
        return self._preprocessing or Preprocessing(self.observation_space)

    def _hold_std(self) -> None:
        raise NotImplementedError

    def _align_objective(self) -> None:
        raise NotImplementedError

    def _continue_randomness(self, saved_streams: dict[str, Any] | None) -> None:
        if self.seed is not None and self.num_timesteps:
            # The first seed again would replay the run's first episodes.
            self.set_random_seed(derived_seed(self.seed, self.num_timesteps))
        if saved_streams is not None:
            self._streams.load_state_dict(saved_streams)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_ATTRIBUTES.values(), *_NOT_SAVED_BY_SB3]

    @classmethod
    def _checked_overrides(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        """``load``'s keyword arguments as attributes. Their values are checked when the model is set up."""
        # A subclass's constructor may pass **kwargs on to its parents'.
        constructors = [base.__init__ for base in cls.__mro__[: cls.__mro__.index(PersistentAlgorithm)]]  # type: ignore[misc]
        names = {
            name
            for constructor in constructors
            for name, parameter in inspect.signature(constructor).parameters.items()
            if parameter.default is not parameter.empty and not name.startswith("_")
        }
        for name in kwargs:
            check_choice("argument to load:", name, sorted(names))
        overrides = {name: value for name, value in kwargs.items() if name not in ("objective", "objective_kwargs")}
        if "stats_window_size" in overrides:
            overrides["_stats_window_size"] = overrides.pop("stats_window_size")
        return overrides


def lacks_statistics(attributes: dict[str, Any], preprocessing: Preprocessing) -> bool:
    """Whether a model with these attributes trained with a normaliser that it no longer has."""
    # SB3's off-policy algorithms set this attribute always, and the others only under VecNormalize.
    on_policy = "n_steps" in attributes and "replay_buffer_class" not in attributes
    return on_policy and attributes.get("_last_original_obs") is not None and not preprocessing.normalizer_states


def _pack(objective: Objective) -> dict[str, Any]:
    for name, objective_class in OBJECTIVES.items():
        if type(objective) is objective_class:
            return {"name": name, "options": objective.state_dict()}
    return {"object": objective}


def _unpack(saved: dict[str, Any] | None, replaced: dict[str, Any]) -> Objective:
    """The saved objective with ``load``'s changes. Its options and state carry over unless it is replaced."""
    saved = saved or {"name": "clip", "options": {}}
    objective: Any = replaced.get("objective", saved.get("name", saved.get("object")))
    kept = saved["options"] if isinstance(objective, str) and objective == saved.get("name") else {}
    return make_objective(objective, {**kept, **check_options(replaced.get("objective_kwargs"))})
