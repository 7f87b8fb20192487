"""SB3's ``VecEnv`` over a simulator that steps all its envs in one call."""

import time
from abc import abstractmethod
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ppo_variants.envs.episodes import ended_envs
from sb3_ppo_variants.envs.infos import Infos
from sb3_ppo_variants.envs.observations import map_arrays, take_rows


class Restart(NamedTuple):
    """For the envs whose episodes have ended, in their order."""

    final_observations: list[Any]
    first_observations: Any


class BatchedVecEnv(VecEnv):
    """It keeps ``Monitor``'s records itself, and does no work for each env on a step where no episode ends."""

    #: Lets the rollout loop leave the infos unread until one does.
    reports_only_at_episode_ends = True
    simulator: Any

    def __init__(self, num_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__(num_envs, observation_space, action_space)
        self._started = time.time()

    @abstractmethod
    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]: ...

    @abstractmethod
    def _restart(self, ended: np.ndarray, observations: Any, infos: Infos) -> Restart:
        """Begin new episodes in these envs, and leave the others as they are."""

    def reset(self) -> VecEnvObs:
        observations, info = self._reset_all(self._seeds[0], self._options[0] or None)
        self.reset_infos = list(Infos(info, self.num_envs))
        self._reset_seeds()
        self._reset_options()
        self._returns, self._first_steps, self._steps = np.zeros(self.num_envs), np.zeros(self.num_envs, int), 0
        return map_arrays(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.simulator.step(self._actions)
        observations = map_arrays(np.array, observations)  # a simulator may reuse its arrays
        dones, infos = np.logical_or(terminated, truncated), Infos(info, self.num_envs)
        self._returns += rewards
        self._steps += 1
        rewards = np.array(rewards, np.float32)
        if ended_envs(dones):
            ended = dones.nonzero()[0]
            timed_out, seconds = np.logical_not(terminated)[ended].tolist(), round(time.time() - self._started, 6)
            returns, lengths = self._returns[ended].round(6).tolist(), (self._steps - self._first_steps[ended]).tolist()
            self._returns[ended], self._first_steps[ended] = 0, self._steps
            finals, firsts = self._restart(ended, observations, infos)
            for i, env in enumerate(ended.tolist()):
                infos[env] |= {
                    "TimeLimit.truncated": timed_out[i],
                    "terminal_observation": finals[i],
                    "episode": {"r": returns[i], "l": lengths[i], "t": seconds},
                }
            for key, array in observations.items() if isinstance(observations, dict) else [(None, observations)]:
                array[ended] = firsts if key is None else firsts[key]
        return observations, rewards, dones, infos  # type: ignore[return-value]

    def close(self) -> None:
        self.simulator.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The envs are one object, so each has the simulator's attribute."""
        return [getattr(self.simulator, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self.simulator.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Calls the simulator's method once. It must give a row an env, as ``action_masks`` does, or nothing."""
        self._require_all(indices)
        rows = getattr(self.simulator, method_name)(*args, **kwargs)
        return [None] * self.num_envs if rows is None else rows

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"The envs of {self.simulator} are one object, so {indices} cannot be addressed alone")

    @staticmethod
    def _rows(observations: Any, rows: np.ndarray) -> list[Any]:
        taken = take_rows(observations, rows)  # a copy, since the rows are about to be overwritten
        return [take_rows(taken, index) for index in range(len(rows))]
