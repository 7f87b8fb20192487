"""SB3's ``DummyVecEnv`` without its deep copies."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_PLAIN: Any = None  # SB3's key for observations that are not a Dict or a Tuple
_IMMUTABLE = frozenset({bool, int, float, str, type(None), *(np.dtype(code).type for code in "?bhilqBHILQefd")})


class LeanDummyVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that copies only what an env could change later. Its results are the same."""

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, infos, actions = self.buf_rews, self.buf_dones, self.buf_infos, self.actions
        stacked: Any = self.buf_obs.get(_PLAIN)
        for index, env in enumerate(self.envs):
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            # Some envs reuse their dict, or the arrays in it.
            shallow = not info or _IMMUTABLE.issuperset(map(type, info.values()))
            infos[index] = info = info.copy() if shallow else _copied(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            dones[index] = done = terminated or truncated
            if done:
                info["terminal_observation"] = deepcopy(observation)
                observation, self.reset_infos[index] = env.reset()
            if stacked is None:
                self._save_obs(index, observation)
            else:
                stacked[index] = observation
        return self._obs_from_buf() if stacked is None else stacked.copy(), rewards.copy(), dones.copy(), infos.copy()

    def _obs_from_buf(self) -> VecEnvObs:
        copies: Any = self.buf_obs.copy()
        for key, array in copies.items():
            copies[key] = array.copy()
        if _PLAIN in copies:
            return copies[_PLAIN]
        return tuple(copies.values()) if isinstance(self.observation_space, spaces.Tuple) else copies


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    copy = info.copy()
    for key, value in info.items():
        if type(value) not in _IMMUTABLE:
            copy[key] = value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)
    return copy
