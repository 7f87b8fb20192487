"""SB3's ``VecEnv`` over simulators that step all their envs in one call: Gymnasium's vector envs, and EnvPool."""

import secrets
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ppo_variants.checks import check_integer, did_you_mean
from sb3_ppo_variants.envs.episodes import ended_envs
from sb3_ppo_variants.envs.observations import map_arrays, take_rows
from sb3_ppo_variants.errors import missing_extra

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


class GymnasiumVecEnv(BatchedVecEnv):
    """Adapts a ``gymnasium.vector.VectorEnv``, in any autoreset mode.

    SB3 needs an episode's first observation in the step that ends the one before. Unless the env resets in that same
    step, it must therefore honour ``reset(options={"reset_mask": ...})``, as the sync and async ones do.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise ValueError(f"GymnasiumVecEnv takes a gymnasium.vector.VectorEnv, as from make_vec, got {env!r}")
        self.simulator = env
        base = env.unwrapped
        self._separate_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Sync and async envs write their mode into a metadata dict that their sub-envs' class shares.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._same_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        layers = [env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        for layer in layers:
            if type(layer) in _PARTIAL_RESETS:
                layer.reset = partial(_reset_with_mask, layer)  # type: ignore[method-assign, assignment]
        self._known_to_reset_in_part = (self._separate_envs or type(base) is CartPoleVectorEnv) and all(
            type(layer).__module__.startswith("gymnasium.") for layer in layers
        )
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self._separate_envs:
            return super().get_attr(attr_name, indices)
        if not all(self.env_method("has_wrapper_attr", attr_name)):  # an error in a worker would close an async env
            raise AttributeError(f"The envs have no attribute {attr_name!r}")
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if not self._separate_envs:
            return super().set_attr(attr_name, value, indices)
        self._require_all(indices)
        self.simulator.unwrapped.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if not self._separate_envs:
            return super().env_method(method_name, *args, indices=indices, **kwargs)
        if method_name != "get_wrapper_attr":
            self._require_all(indices)
        results = self.simulator.unwrapped.call(method_name, *args, **kwargs)
        return [results[index] for index in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.simulator.render()

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, BatchedInfo]:
        return self.simulator.reset(seed=seed, options=options)

    def _restart(self, ended: np.ndarray, observations: Any, infos: list[Info]) -> Restart:
        if self._same_step:
            finals = [info.pop("final_obs") for info in infos]
            final_infos = [info.pop("final_info", {}) for info in infos]
            return Restart(finals, final_infos, take_rows(observations, ended), infos)
        mask = np.zeros(self.num_envs, bool)
        mask[ended] = True
        fresh, info = self.simulator.reset(options={"reset_mask": mask.copy()})
        if not self._known_to_reset_in_part and _bytes_of(fresh, ~mask) != _bytes_of(observations, ~mask):
            raise ValueError(
                f"{self.simulator} cannot reset some of its envs and leave the others: it must honour "
                "reset(options={'reset_mask': ...}), or have AutoresetMode.SAME_STEP"
            )
        first_infos = [info_of(info, env) for env in ended.tolist()]
        return Restart(self._rows(observations, ended), infos, take_rows(fresh, ended), first_infos)


def _bytes_of(observations: Any, rows: np.ndarray) -> Any:
    return map_arrays(lambda array: np.asarray(array).tobytes(), take_rows(observations, rows))


def _reset_with_mask(layer: Any, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, BatchedInfo]:
    """``reset`` for those of Gymnasium's own classes that ignore a reset mask, or refuse one."""
    if options and "reset_mask" in options:
        return _PARTIAL_RESETS[type(layer)](layer, options["reset_mask"])
    return type(layer).reset(layer, seed=seed, options=options)


def _reset_cartpoles(env: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """Does now what the env's next step would."""
    env.state[:, mask] = env.np_random.uniform(env.low, env.high, (len(env.state), np.count_nonzero(mask)))
    env.steps[mask], env.prev_done[mask] = 0, False
    return env.state.T.astype(np.float32), {}


def _reset_without_counting(normalizer: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """The statistics hold the other envs' observations already."""
    observations, info = normalizer.env.reset(options={"reset_mask": mask})
    was_counting, normalizer.update_running_mean = normalizer.update_running_mean, False
    observations = normalizer.observations(observations)
    normalizer.update_running_mean = was_counting
    return observations, info


def _reset_keeping_sums(wrapper: Any, mask: np.ndarray) -> tuple[Any, BatchedInfo]:
    """The wrapper clears its sums over the episode for every env, so the other envs' are put back."""
    sums = {name: array[~mask] for name, array in vars(wrapper).items() if isinstance(array, np.ndarray)}
    result = type(wrapper).reset(wrapper, options={"reset_mask": mask})
    for name, kept in sums.items():
        vars(wrapper)[name][~mask] = kept
    return result


_PARTIAL_RESETS = {
    CartPoleVectorEnv: _reset_cartpoles,
    NormalizeObservation: _reset_without_counting,
    NormalizeReward: _reset_keeping_sums,
    RecordEpisodeStatistics: _reset_keeping_sums,
}


_TOO_CHEAP_FOR_THREADS = ("envpool.classic_control", "envpool.toy_text")
_SEEDS = 2**30  # a pool adds each env's index to its seed, in 32 signed bits


class EnvPoolVecEnv(BatchedVecEnv):
    """A synchronous pool. EnvPool fixes its seeds as it is made, so the reset after ``seed`` makes a new one.

    :param env_id: One of ``envpool.list_all_envs()``
    :param options: For ``envpool.make``. ``num_threads`` defaults to torch's, or to one for the cheapest tasks
    """

    def __init__(self, env_id: str, n_envs: int = 1, **options: Any) -> None:
        if not find_spec("envpool"):
            raise missing_extra("envpool", "EnvPool", "envpool")
        import envpool

        if env_id not in (known := envpool.list_all_envs()):
            raise ValueError(f"EnvPool has no env {env_id!r}.{did_you_mean(env_id, known)}")
        if fixed := options.keys() & {"num_envs", "batch_size", "max_num_players"}:
            raise ValueError(f"EnvPoolVecEnv steps n_envs single-player envs together, so it cannot take {fixed}")
        self._env_id = env_id
        families = [base.__module__ for base in type(envpool.make_spec(env_id)).__mro__]
        threads = 1 if any(family.startswith(_TOO_CHEAP_FOR_THREADS) for family in families) else th.get_num_threads()
        self._pool_options = {
            "num_envs": check_integer("n_envs", n_envs, 1),
            "num_threads": threads,
        } | options
        self._make(options.get("seed", secrets.randbelow(_SEEDS)))
        actions = self.simulator.action_space
        if isinstance(actions, spaces.Box):  # float32, as Gymnasium has it for the same tasks
            actions = spaces.Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
        super().__init__(n_envs, self.simulator.observation_space, actions)

    def _make(self, seed: int) -> None:
        import envpool

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.simulator = envpool.make_gymnasium(self._env_id, **self._pool_options | {"seed": seed % _SEEDS})
            _ = self.simulator.observation_space, self.simulator.action_space  # made on first use

    def _reset_all(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, BatchedInfo]:
        if seed is not None:
            self.simulator.close()
            self._make(seed)
        return self.simulator.reset(options=options)

    def _restart(self, ended: np.ndarray, observations: Any, infos: list[Info]) -> Restart:
        # Left alone, the pool would spend the next step of these envs on the reset.
        firsts, info = self.simulator.reset(ended.astype(np.int32))
        return Restart(self._rows(observations, ended), infos, firsts, [info_of(info, i) for i in range(len(ended))])
