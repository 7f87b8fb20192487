"""A trained policy together with its preprocessing, for use on raw observations."""

import threading
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.masking import MaskedPredictor
from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.engines.prediction import Predictor
from sb3_ppo_variants.envs.actions import takes_masks
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.envs.preprocessing import PLAIN, Chain, Frames, Preprocessing, parts_of


class Agent(MaskedPredictor):
    """Acts on observations as the environment gives them: it normalises, stacks and transposes as training did.

    Threads may share it. Each thread has a frame stack of its own.
    """

    def __init__(
        self, policy: BasePolicy, preprocessing: Preprocessing, use_masking: bool = True, engine: str = "auto"
    ) -> None:
        self.engine, self._predictor = engine, Predictor()
        self.use_masking = use_masking and takes_masks(type(policy))
        self.policy = policy
        self.preprocessing = preprocessing
        self.observation_space = preprocessing.raw_space
        self.action_space = policy.action_space
        self.chain = Chain(preprocessing, policy.action_space)
        self._stacks = _FrameStacks(self.chain.blank_frames)

    @classmethod
    def from_model(cls, model: BaseAlgorithm, *, leave_out_wrappers: bool = False) -> "Agent":
        """From a live model, ours or SB3's. It shares the policy, and freezes a copy of the normaliser's statistics.

        :param leave_out_wrappers: As for ``load_agent``
        """
        if isinstance(model, PersistentAlgorithm):
            agent = cls(model.policy, model.get_preprocessing(), getattr(model, "use_masking", True), model.engine)
        elif model.env is None:
            raise ValueError("This model has no env to take its preprocessing from")
        else:
            agent = cls(model.policy, Preprocessing.of(model.env))
        if not leave_out_wrappers:
            agent.preprocessing.require_whole()
        return agent

    def on_wrapped_env(self, env: VecEnv) -> "Agent":
        """An agent for an env that has all of training's wrappers. Its normalisers get our statistics, frozen."""
        self.preprocessing.restore_normalizer(env)
        for normalizer in normalizers_in(env):
            normalizer.training = False
        return Agent(self.policy, Preprocessing(env.observation_space), self.use_masking, self.engine)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's ``predict``, for one raw observation or a batch of them.

        :param episode_start: True, for each env, where the observation is an episode's first. It clears the frame stack
        :param action_masks: One for each observation. A policy that trained with masks needs them
        """
        starts = None if episode_start is None else np.atleast_1d(episode_start)
        if not self.preprocessing.stages:
            return super().predict(observation, state, starts, deterministic, action_masks)
        parts, is_batch = _as_batch(observation, self.observation_space)
        frames = self._stacks.frames(len(next(iter(parts.values()))), starts) if self.chain.blank_frames else {}
        inputs = self.chain.to_policy(parts, frames)
        actions, state = super().predict(inputs, state, starts, deterministic, action_masks)
        actions = self.chain.to_env(actions)
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def reset(self) -> None:
        """Clear this thread's frame stack, if there is one, for a new episode."""
        self._stacks.clear()


class _FrameStacks:
    """The frames of the episodes that each thread is playing. A copy starts empty."""

    def __init__(self, blank_frames: Frames) -> None:
        self._blank_frames = blank_frames
        self._thread = threading.local()
        self._is_in_use = False

    def __reduce__(self) -> tuple[type, tuple[Frames]]:
        return type(self), (self._blank_frames,)

    def clear(self) -> None:
        self._thread.n_envs = 0

    def frames(self, n_envs: int, starts: np.ndarray | None) -> Frames:
        """This thread's, with those of the envs that start an episode cleared."""
        if not hasattr(self._thread, "n_envs"):
            if self._is_in_use and (starts is None or not starts.all()):
                raise ValueError(
                    "This agent stacks frames, and this thread has not begun an episode. Make all of an episode's "
                    "calls from one thread, and begin it there with agent.reset() or episode_start=True."
                )
            self.clear()
        self._is_in_use = True
        if self._thread.n_envs != n_envs:
            self._thread.frames = {name: np.stack([blank] * n_envs) for name, blank in self._blank_frames.items()}
            self._thread.n_envs = n_envs
        elif starts is not None:
            for stack in self._thread.frames.values():
                stack[np.full(n_envs, starts, bool)] = 0
        return self._thread.frames


def _as_batch(observation: Any, space: spaces.Space) -> tuple[dict[str, np.ndarray], bool]:
    """The observation's parts with a batch axis, in their spaces' dtypes, and whether it had that axis already."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict got an (observation, info) pair: unpack env.reset()'s result and pass the first")
    if not isinstance(space, spaces.Dict):
        observation = {PLAIN: observation}
    elif not isinstance(observation, dict) or observation.keys() != space.keys():
        raise ValueError(f"The observation must be a dict with the keys {list(space.keys())}, got {observation!r}")
    parts = {}
    for key, part in parts_of(space).items():
        array = np.asarray(observation[key], part.dtype)
        is_batch = is_vectorized_observation(array, part)
        parts[key] = array if is_batch else array[None]
    return parts, is_batch
