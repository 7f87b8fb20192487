"""A trained policy together with its preprocessing, for use on raw observations."""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import is_vectorized_observation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ppo_variants.algorithms.archive import Location
from sb3_ppo_variants.algorithms.persistence import MISSING_STATISTICS
from sb3_ppo_variants.algorithms.ppo_variant import PPOVariant
from sb3_ppo_variants.envs.normalizer import normalizers_in

# Acting needs none of these, whose pickled code may not load where the agent is deployed.
_TRAINING_ONLY: dict[str, Any] = {
    "learning_rate": 0.0,
    "lr_schedule": None,
    "clip_range": 0.0,
    "clip_range_vf": None,
    "vf_clip_mode": "clamp",
    "ent_coef": 0.0,
    "objective": "unclipped",
    "engine": "auto",
    "rollout_buffer_class": None,
    "rollout_buffer_kwargs": {},
    "verbose": 0,
}


def load_agent(path: Location, device: th.device | str = "auto") -> "Agent":
    """Load a saved model for acting. The file holds pickles, so load only files that you trust."""
    return Agent(PPOVariant.load(path, device=device, custom_objects=copy.deepcopy(_TRAINING_ONLY)))


class Agent:
    """Acts on observations as the environment gives them: it normalises, stacks and transposes as training did.

    :param model: A trained model. Its normaliser's statistics are copied, and stay frozen
    """

    def __init__(self, model: PPOVariant) -> None:
        if model.lacks_statistics():
            raise ValueError(MISSING_STATISTICS)
        self.policy = model.policy
        self._preprocessing = model.get_preprocessing()
        self.observation_space = self._preprocessing.raw_space
        self.action_space = model.action_space
        self._wrappers: VecEnv | None = None
        if foreign := self._preprocessing.foreign_wrappers:
            warnings.warn(
                f"The model trained with {', '.join(foreign)} outside its VecNormalize, which an agent cannot rebuild. "
                "If that changes observations or actions, use PPOVariant.load with the env wrapped as in training.",
                stacklevel=3,
            )

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's ``predict``, for one raw observation or a batch of them.

        :param episode_start: True, for each env, where the observation is an episode's first. It clears the frame stack
        """
        if not self._preprocessing.stages:
            return self.policy.predict(observation, state, episode_start, deterministic)
        batch, n_envs = _as_batch(observation, self.observation_space)
        actions, state = self.policy.predict(
            self._preprocess(batch, n_envs or 1, episode_start), state, episode_start, deterministic
        )
        return (actions if n_envs else actions.squeeze(axis=0)), state

    def reset(self) -> None:
        """Clear the frame stack, if there is one, for a new episode."""
        self._wrappers = None

    def _preprocess(self, batch: Any, n_envs: int, episode_start: Any) -> Any:
        if self._wrappers is None or self._wrappers.num_envs != n_envs:
            self._feed = _Feed(n_envs, self.observation_space, self.action_space)
            self._wrappers = self._preprocessing.wrap(self._feed)
            for normalizer in normalizers_in(self._wrappers):
                normalizer.training = False
        self._feed.observations = batch
        self._feed.starts = np.broadcast_to(np.asarray(episode_start, bool), n_envs)
        return self._wrappers.step_wait()[0]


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
            batch = self.observations
            final = {key: rows[index] for key, rows in batch.items()} if isinstance(batch, dict) else batch[index]
            infos[index]["terminal_observation"] = final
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
