"""The vector wrappers between raw observations and the policy, recorded so that they can be put back."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.utils import check_shape_equal
from stable_baselines3.common.vec_env import (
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

_LEAVE_OBSERVATIONS_ALONE = (VecCheckNan, VecMonitor, VecVideoRecorder)


@dataclass
class Preprocessing:
    """
    :param raw_space: The observation space that the first stage takes
    :param stages: Innermost first: each a ``kind`` (normalize, frame_stack or transpose) and its ``state``
    :param foreign_wrappers: Names of unknown wrappers that stood outside a normaliser, and cannot be rebuilt
    """

    raw_space: spaces.Space
    stages: list[dict[str, Any]] = field(default_factory=list)
    foreign_wrappers: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, env: VecEnv) -> "Preprocessing":
        found = cls(env.observation_space)
        while isinstance(env, VecEnvWrapper):
            if stage := _describe(env):
                found.stages.insert(0, stage)
                found.raw_space = env.venv.observation_space
            elif not isinstance(env, _LEAVE_OBSERVATIONS_ALONE):
                if not normalizer.normalizers_in(env):
                    break  # from here inwards, it is all "the environment"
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

    def wrap(self, env: VecEnv) -> VecEnv:
        """Rebuild every stage around an env that gives raw observations."""
        for stage in self.stages:
            if stage["kind"] == "normalize":
                env = normalizer.rebuild(env, stage["state"])
            else:
                env = {"frame_stack": VecFrameStack, "transpose": VecTransposeImage}[stage["kind"]](
                    env, **stage["state"]
                )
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
        advice = "Pass the env wrapped as in training, with a new VecNormalize: it will be given the saved statistics."
        if self.foreign_wrappers:
            raise ValueError(f"The model's VecNormalize stood inside {', '.join(self.foreign_wrappers)}. {advice}")
        try:
            check_shape_equal(self.raw_space, env.observation_space)
        except (AssertionError, AttributeError) as error:
            raise ValueError(
                f"Observation spaces do not match: the model's normaliser takes {self.raw_space}, "
                f"and this env gives {env.observation_space}. {advice}"
            ) from error
        return self.wrap(env)


def _describe(wrapper: VecEnvWrapper) -> dict[str, Any] | None:
    if isinstance(wrapper, VecNormalize):
        return {"kind": "normalize", "state": normalizer.state_of(wrapper)}
    if type(wrapper) is VecFrameStack:
        stack = wrapper.stacked_obs
        return {"kind": "frame_stack", "state": {"n_stack": stack.n_stack, "channels_order": _channels_order(stack)}}
    if type(wrapper) is VecTransposeImage:
        return {"kind": "transpose", "state": {"skip": wrapper.skip}}
    return None


def _channels_order(stack: StackedObservations) -> Any:
    if isinstance(stack.observation_space, spaces.Dict):
        return {key: _channels_order(part) for key, part in stack.sub_stacked_observations.items()}
    return "first" if stack.channels_first else "last"
