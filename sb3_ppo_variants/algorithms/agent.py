"""A trained policy together with its preprocessing, for use on raw observations."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ppo_variants.algorithms.masking import MaskedPredictor
from sb3_ppo_variants.algorithms.persistence import PersistentAlgorithm
from sb3_ppo_variants.engines.prediction import Predictor
from sb3_ppo_variants.envs.masks import takes_masks
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.envs.preprocessing import Preprocessing


class Agent(MaskedPredictor):
    """Acts on observations as the environment gives them: it normalises, stacks and transposes as training did."""

    def __init__(
        self, policy: BasePolicy, preprocessing: Preprocessing, use_masking: bool = True, engine: str = "auto"
    ) -> None:
        self.engine, self._predictor = engine, Predictor()
        self.use_masking = use_masking and takes_masks(type(policy))
        self.policy = policy
        self.preprocessing = preprocessing
        self.observation_space = preprocessing.raw_space
        self.action_space = policy.action_space
        self._wrappers: VecEnv | None = None

    @classmethod
    def from_model(cls, model: BaseAlgorithm) -> "Agent":
        """From a live model, ours or SB3's. It shares the policy, and freezes a copy of the normaliser's statistics."""
        if isinstance(model, PersistentAlgorithm):
            return cls(model.policy, model.get_preprocessing(), getattr(model, "use_masking", True), model.engine)
        if model.env is None:
            raise ValueError("This model has no env to take its preprocessing from")
        return cls(model.policy, Preprocessing.of(model.env))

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
        batch, n_envs = _as_batch(observation, self.observation_space)
        actions, state = super().predict(
            self._preprocess(batch, n_envs or 1, episode_start), state, starts, deterministic, action_masks
        )
        return (actions if n_envs else actions.squeeze(axis=0)), state

    def reset(self) -> None:
        """Clear the frame stack, if there is one, for a new episode."""
        self._wrappers = None

    def wrappers_for(self, n_envs: int) -> VecEnv:
        """The training wrappers, frozen, around an env that only hands observations on."""
        if self._wrappers is None or self._wrappers.num_envs != n_envs:
            self._feed = _Feed(n_envs, self.observation_space, self.action_space)
            self._wrappers = self.preprocessing.wrap(self._feed)
            for normalizer in normalizers_in(self._wrappers):
                normalizer.training = False
        return self._wrappers

    def _preprocess(self, batch: Any, n_envs: int, episode_start: Any) -> Any:
        wrappers = self.wrappers_for(n_envs)
        self._feed.observations = batch
        self._feed.starts = np.full(n_envs, episode_start, bool)
        return wrappers.step_wait()[0]


class _Spaces(gym.Env):
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        # VecNormalize edits the Dict space that it is given.
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space


class _Feed(DummyVecEnv):
    """Hands given observations to SB3's own wrappers, which then do exactly what they did in training."""

    observations: Any
    starts: np.ndarray

    def __init__(self, n_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__([lambda: _Spaces(observation_space, action_space)] * n_envs)

    def step_wait(self) -> VecEnvStepReturn:
        infos: list[dict[str, Any]] = [{} for _ in self.starts]
        # VecFrameStack warns of an episode's end without a final observation, though nothing here reads it.
        for index in self.starts.nonzero()[0]:
            infos[index]["terminal_observation"] = take_rows(self.observations, index)
        return self.observations, self.buf_rews, self.starts, infos


def _as_batch(observation: Any, space: spaces.Space) -> tuple[Any, int | None]:
    """The observation with a batch axis, in the space's dtype, and that axis's length if it had one already."""
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict got an (observation, info) pair: unpack env.reset()'s result and pass the first")
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, dict) or observation.keys() != space.keys():
            raise ValueError(f"The observation must be a dict with the keys {list(space.keys())}, got {observation!r}")
        parts = {key: _as_batch(observation[key], part) for key, part in space.items()}
        return {key: batch for key, (batch, _) in parts.items()}, next(iter(parts.values()))[1]
    array = np.asarray(observation, space.dtype)
    return (array, len(array)) if is_vectorized_observation(array, space) else (array[None], None)
