"""SB3's ``VecEnv`` over a simulator that steps all its envs in one call."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ppo_variants.envs.episodes import ended_envs
from sb3_ppo_variants.envs.observations import map_arrays, take_rows

Info = dict[str, Any]
#: A dict of arrays with a row an env, as Gymnasium and EnvPool give, or a list of dicts.
BatchedInfo = Info | list[Info]


def info_of(batched: BatchedInfo, env: int) -> Info:
    """One env's part. In Gymnasium's layout, ``_key`` says which envs have ``key``."""
    if isinstance(batched, list):
        return dict(batched[env])
    row = {}
    for key, column in batched.items():
        is_mask = key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][env]):
            row[key] = info_of(column, env) if isinstance(column, dict) else column[env] if np.ndim(column) else column
    return row


class Infos(Sequence[Info]):
    """SB3's list of infos, in which each dict is made when it is first asked for."""

    def __init__(self, batched: BatchedInfo, n_envs: int) -> None:
        self._batched = batched
        self._envs = range(n_envs)
        self._made: dict[int, Info] = {}

    def __len__(self) -> int:
        return len(self._envs)

    def __getitem__(self, index: Any) -> Any:
        env = self._envs[index]
        if isinstance(env, range):
            return [self[each] for each in env]
        if env not in self._made:
            info = self._made[env] = info_of(self._batched, env)
            info["TimeLimit.truncated"] = False
            info.pop("episode", None)  # SB3 would take it for Monitor's record
        return self._made[env]

    def __setitem__(self, index: int, info: Info) -> None:
        self._made[self._envs[index]] = info


class Restart(NamedTuple):
    """For the envs whose episodes have ended, in their order."""

    final_observations: list[Any]
    final_infos: list[Info]
    first_observations: Any
    first_infos: list[Info]


class BatchedVecEnv(VecEnv):
    """It keeps ``Monitor``'s records itself, and does no work for each env on a step where no episode ends."""

    #: Lets the rollout loop leave the infos unread until one does.
    reports_only_at_episode_ends = True
    #: Gets the env's index and the record of each episode that ends, or that a reset cuts short.
    on_episode: Callable[[int, Info], None] | None = None
    simulator: Any

    def __init__(self, num_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__(num_envs, observation_space, action_space)
        self._started = time.time()
        self._returns, self._first_steps, self._steps = np.zeros(num_envs), np.zeros(num_envs, int), 0
        self._infos = Infos({}, num_envs)  # the last step's

    @abstractmethod
    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, BatchedInfo]: ...

    @abstractmethod
    def _restart(self, ended: np.ndarray, observations: Any, infos: list[Info]) -> Restart:
        """Begin new episodes in these envs, and leave the others as they are.

        :param observations: This step's, of every env
        :param infos: This step's, of the envs that ended
        """

    def reset(self) -> VecEnvObs:
        under_way = (self._first_steps < self._steps).nonzero()[0]
        self._close_records(under_way, [self._infos[env] for env in under_way.tolist()])
        observations, info = self._reset_all(self._seeds[0], self._options[0] or None)
        self.reset_infos = [info_of(info, env) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return map_arrays(np.array, observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.simulator.step(self._actions)
        observations = map_arrays(np.array, observations)  # a simulator may reuse its arrays
        dones = np.logical_or(terminated, truncated)
        infos = self._infos = Infos(info, self.num_envs)
        self._returns += rewards
        self._steps += 1
        rewards = np.array(rewards, np.float32)
        if envs := ended_envs(dones):
            ended = dones.nonzero()[0]
            timed_out = np.logical_not(terminated)[ended].tolist()
            restart = self._restart(ended, observations, [info_of(info, env) for env in envs])
            records = self._close_records(ended, restart.final_infos)
            for i, env in enumerate(envs):
                infos[env] = restart.final_infos[i] | {
                    "TimeLimit.truncated": timed_out[i],
                    "terminal_observation": restart.final_observations[i],
                    "episode": records[i],
                }
                self.reset_infos[env] = restart.first_infos[i]
            firsts = restart.first_observations
            for key, array in observations.items() if isinstance(observations, dict) else [(None, observations)]:
                array[ended] = firsts if key is None else firsts[key]
        return observations, rewards, dones, infos  # type: ignore[return-value]

    def _close_records(self, envs: np.ndarray, last_infos: list[Info]) -> list[Info]:
        """``Monitor``'s records of these envs' episodes. Their counts begin again."""
        seconds = round(time.time() - self._started, 6)
        returns, lengths = self._returns[envs].tolist(), (self._steps - self._first_steps[envs]).tolist()
        self._returns[envs], self._first_steps[envs] = 0, self._steps
        records = [{"r": total, "l": length, "t": seconds} for total, length in zip(returns, lengths, strict=True)]
        if self.on_episode:
            for env, record, info in zip(envs.tolist(), records, last_infos, strict=True):
                success = info.get("is_success")
                self.on_episode(env, record if success is None else {"is_success": float(success), **record})
        return records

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
