"""The chain between an env and the policy: observations pass up through its stages, and actions come back down.

In training the stages are vector wrappers. ``Preprocessing`` records them as plain data, which is what a model saves.
``Chain`` does the same arithmetic without an env: on NumPy arrays for an agent, and on torch tensors for export.
A new kind of stage is one subclass of ``Stage``, listed in ``STAGES``.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import check_shape_equal
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
    VecVideoRecorder,
)

from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.envs.episodes import EpisodeListener
from sb3_ppo_variants.envs.lean_normalize import LeanVecNormalize

#: The key of an observation whose space is not a Dict.
PLAIN = "observation"
_CHANGE_NOTHING = (EpisodeListener, VecCheckNan, VecMonitor, VecVideoRecorder)

State = dict[str, Any]
Array = Any  # NumPy's or torch's, with a row an env
#: The last observations that each frame stack holds, by name. They are zeros at the start of an episode.
Frames = dict[str, Array]


def parts_of(space: spaces.Space) -> dict[str, spaces.Space]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {PLAIN: space}


class Stage(ABC):
    """One kind of vector wrapper. An instance takes from a wrapper what it needs to do that wrapper's arithmetic.

    That is written once for both array libraries: ``xp`` is ``numpy`` or ``torch``.

    :param number: How many stages of this kind come before it
    """

    kind: ClassVar[str]  # as saved
    classes: ClassVar[tuple[type[VecEnvWrapper], ...]]  # a subclass of these may do something else

    def __init__(self, wrapper: Any, number: int) -> None:
        #: For one env.
        self.blank_frames: dict[str, np.ndarray] = {}

    @staticmethod
    @abstractmethod
    def state_of(wrapper: Any) -> State: ...

    @classmethod
    def wrap(cls, env: VecEnv, state: State) -> VecEnvWrapper:
        return cls.classes[0](env, **state)

    def to_policy(self, key: str, batch: Array, frames: Frames, xp: ModuleType) -> Array:
        """One part of the observations, on its way to the policy."""
        return batch

    def to_env(self, actions: Array, xp: ModuleType) -> Array:
        return actions


class _Normalize(Stage):
    kind, classes = "normalize", (VecNormalize, LeanVecNormalize)

    def __init__(self, wrapper: VecNormalize, number: int) -> None:
        super().__init__(wrapper, number)
        moments = wrapper.obs_rms if wrapper.norm_obs else {}
        by_key = moments if isinstance(moments, dict) else {PLAIN: moments}
        self._scales = {key: (rms.mean, np.sqrt(rms.var + wrapper.epsilon)) for key, rms in by_key.items()}
        self._limit = float(wrapper.clip_obs)

    @staticmethod
    def state_of(wrapper: VecNormalize) -> State:
        return normalizer.state_of(wrapper)

    @classmethod
    def wrap(cls, env: VecEnv, state: State) -> VecEnvWrapper:
        wrapper = LeanVecNormalize(env, **state["settings"])
        normalizer.set_statistics(wrapper, state)
        return wrapper

    def to_policy(self, key: str, batch: Array, frames: Frames, xp: ModuleType) -> Array:
        if key not in self._scales:
            return batch
        mean, std = self._scales[key]
        # In float64, as in SB3. Clipping after rounding gives the same, and every ONNX runtime has it.
        scaled = (xp.asarray(batch, dtype=xp.float64) - xp.asarray(mean)) / xp.asarray(std)
        return xp.asarray(scaled, dtype=xp.float32).clip(-self._limit, self._limit)


class _FrameStack(Stage):
    kind, classes = "frame_stack", (VecFrameStack,)

    def __init__(self, wrapper: VecFrameStack, number: int) -> None:
        stacks = _stacks_of(wrapper)
        self._names = {key: f"{key}_frames{number or ''}" for key in stacks}
        self._axes = {key: stack.stack_dimension for key, stack in stacks.items()}
        self.blank_frames = {self._names[key]: np.zeros_like(stack.stacked_obs[0]) for key, stack in stacks.items()}
        self._widths = {key: stack.stacked_shape[stack.repeat_axis] // stack.n_stack for key, stack in stacks.items()}

    @staticmethod
    def state_of(wrapper: VecFrameStack) -> State:
        orders = {key: "first" if stack.channels_first else "last" for key, stack in _stacks_of(wrapper).items()}
        is_dict = isinstance(wrapper.observation_space, spaces.Dict)
        return {"n_stack": wrapper.stacked_obs.n_stack, "channels_order": orders if is_dict else orders[PLAIN]}

    def to_policy(self, key: str, batch: Array, frames: Frames, xp: ModuleType) -> Array:
        name, axis, width = self._names[key], self._axes[key], self._widths[key]
        kept = frames[name][:, width:] if axis == 1 else frames[name][..., width:]
        frames[name] = xp.concatenate([kept, xp.asarray(batch, dtype=kept.dtype)], axis)
        return frames[name]


def _stacks_of(wrapper: VecFrameStack) -> dict[str, StackedObservations]:
    return getattr(wrapper.stacked_obs, "sub_stacked_observations", {PLAIN: wrapper.stacked_obs})


class _Transpose(Stage):
    kind, classes = "transpose", (VecTransposeImage,)

    def __init__(self, wrapper: VecTransposeImage, number: int) -> None:
        super().__init__(wrapper, number)
        parts = {} if wrapper.skip else parts_of(wrapper.venv.observation_space)
        self._images = {key for key, part in parts.items() if is_image_space(part)}

    @staticmethod
    def state_of(wrapper: VecTransposeImage) -> State:
        return {"skip": wrapper.skip}

    def to_policy(self, key: str, batch: Array, frames: Frames, xp: ModuleType) -> Array:
        return xp.swapaxes(xp.swapaxes(batch, 2, 3), 1, 2) if key in self._images else batch


STAGES: dict[str, type[Stage]] = {stage.kind: stage for stage in (_Normalize, _FrameStack, _Transpose)}


def _stage_of(wrapper: VecEnv) -> type[Stage] | None:
    return next((stage for stage in STAGES.values() if isinstance(wrapper, stage.classes)), None)


def _has_stage(env: VecEnv) -> bool:
    return isinstance(env, VecEnvWrapper) and (_stage_of(env) is not None or _has_stage(env.venv))


@dataclass
class Preprocessing:
    """
    :param raw_space: The observation space that the first stage takes
    :param stages: Innermost first: each a ``kind`` in ``STAGES``, and its ``state``
    :param foreign_wrappers: Names of the wrappers in the chain that cannot be rebuilt: unknown ones, and subclasses
    """

    raw_space: spaces.Space
    stages: list[dict[str, Any]] = field(default_factory=list)
    foreign_wrappers: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, env: VecEnv) -> "Preprocessing":
        """An unknown wrapper that is inside the normaliser, or inside every stage, is part of the env."""
        found = cls(env.observation_space)
        while isinstance(env, VecEnvWrapper):
            if stage := _stage_of(env):
                found.stages.insert(0, {"kind": stage.kind, "state": stage.state_of(env)})
                found.raw_space = env.venv.observation_space
            if type(env) not in (stage.classes if stage else _CHANGE_NOTHING):
                is_inside_normalizer = found.normalizer_states and not normalizer.normalizers_in(env)
                if not stage and (is_inside_normalizer or not _has_stage(env)):
                    break
                found.foreign_wrappers.append(type(env).__name__)
            env = env.venv
        return found

    def state_dict(self) -> dict[str, Any] | None:
        return vars(self) if self.stages else None

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> "Preprocessing | None":
        return cls(**state) if state else None

    @property
    def normalizer_states(self) -> list[normalizer.State]:
        return [stage["state"] for stage in self.stages if stage["kind"] == "normalize"]

    def require_whole(self, how_to_allow: str = "pass leave_out_wrappers=True") -> None:
        """:raises ValueError: If acting through the recorded stages might differ from training"""
        if self.foreign_wrappers:
            raise ValueError(
                f"The model trained with {', '.join(self.foreign_wrappers)}, which cannot be rebuilt, so it could act "
                "otherwise than in training. Use PPOVariant.load with the env wrapped as it was. Or, if that code "
                f"changes no observation or action, or you apply it yourself, {how_to_allow}"
            )

    def wrap(self, env: VecEnv) -> VecEnv:
        """Rebuild every stage around an env that gives raw observations."""
        for stage in self.stages:
            env = STAGES[stage["kind"]].wrap(env, stage["state"])
        return env

    def restore_normalizer(self, env: VecEnv) -> VecEnv:
        """``env``, with the recorded normaliser in its place if there was one."""
        states, present = self.normalizer_states, normalizer.normalizers_in(env)
        if not states:
            return env
        if present:
            if len(present) != len(states):
                raise ValueError(f"The model trained with {len(states)} VecNormalize, but this env has {len(present)}")
            for wrapper, state in zip(present, states, strict=True):
                normalizer.fill_in(wrapper, state)
            return env

        # The normaliser may belong underneath these, so they are rebuilt along with it.
        while isinstance(env, VecFrameStack | VecTransposeImage):
            env = env.venv
        advice = "Pass the env wrapped as in training, with a new normaliser: it will be given the saved statistics."
        if foreign := ", ".join(self.foreign_wrappers):
            raise ValueError(f"The model's preprocessing stood inside {foreign}, which cannot be rebuilt. {advice}")
        try:
            check_shape_equal(self.raw_space, env.observation_space)
        except (AssertionError, AttributeError) as error:
            raise ValueError(
                f"Observation spaces do not match: the model's normaliser takes {self.raw_space}, "
                f"and this env gives {env.observation_space}. {advice}"
            ) from error
        return self.wrap(env)


class Chain:
    """The recorded stages, frozen. It changes nothing in itself, so threads may share it."""

    def __init__(self, preprocessing: Preprocessing, action_space: spaces.Space) -> None:
        self._is_dict = isinstance(preprocessing.raw_space, spaces.Dict)
        self._stages: list[Stage] = []
        env: VecEnv = DummyVecEnv([lambda: _SpacesOnly(preprocessing.raw_space, action_space)])
        for saved in preprocessing.stages:
            stage = STAGES[saved["kind"]]
            env = stage.wrap(env, saved["state"])
            self._stages.append(stage(env, sum(isinstance(earlier, stage) for earlier in self._stages)))
        #: For one env.
        self.blank_frames = {name: blank for stage in self._stages for name, blank in stage.blank_frames.items()}

    def to_policy(self, parts: dict[str, Array], frames: Frames, xp: ModuleType = np) -> Array | dict[str, Array]:
        """
        :param parts: A batch of raw observations, under the keys of ``parts_of``
        :param frames: Its arrays are replaced by the next step's
        """
        for stage in self._stages:
            parts = {key: stage.to_policy(key, batch, frames, xp) for key, batch in parts.items()}
        return parts if self._is_dict else parts[PLAIN]

    def to_env(self, actions: Array, xp: ModuleType = np) -> Array:
        for stage in reversed(self._stages):
            actions = stage.to_env(actions, xp)
        return actions


class _SpacesOnly(gym.Env):
    """Enough of an env for wrappers to work out their spaces."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        # VecNormalize edits the Dict space that it is given.
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
