"""The one account of an episode, which training's logs, evaluation, baselines and metrics all read.

An episode is the bare env's: it begins with that env's reset, and ends when that env says so or is reset again,
whichever wrapper is behind it. So a time limit in a wrapper ends an episode, and an Atari game's lost life does not.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

#: SB3's ``r``, ``l`` and ``t`` (raw return, length and seconds), and each metric by its name.
Record = dict[str, Any]
OnEpisode = Callable[[int, Record], None]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]

REDUCTIONS: dict[str, Callable[[list[float]], float]] = {"last": lambda values: values[-1], "mean": fmean, "sum": sum}
# A wrapper may hide an episode's end altogether, so this often each env is asked anyway.
_STEPS_BETWEEN_ASKING = 1000


class _Episode:
    """``record`` is filled in at its end. ``played`` is false while only a wrapper's ``reset`` has taken steps."""

    def __init__(self, played: bool) -> None:
        self.played = played
        self.record: Record = {}
        self.values: dict[str, list[float]] = {}
        self.success: SupportsFloat | None = None


class EpisodeAccount(Monitor):
    """The ``Monitor`` directly around the bare env. It also counts the episodes that an early reset ends.

    :param writes_info: Put the record into ``info`` as ``Monitor`` does, for wrappers that may read it there
    """

    def __init__(self, env: gym.Env, writes_info: bool, **monitor_kwargs: Any) -> None:
        super().__init__(env, **monitor_kwargs)
        self.metrics: Mapping[str, str] = {}
        self.writes_info = writes_info
        self.has_wrappers = False
        self.current = _Episode(played=False)
        #: The last reset's seed and the last observation, as the bare env had them.
        self.bare_seed: int | None = None
        self.bare_observation: object = None
        self._info: dict[str, Any] = {}
        self._ended: list[_Episode] = []

    @property
    def account(self) -> "EpisodeAccount":
        """So that ``get_wrapper_attr`` finds it, with or without wrappers around it."""
        return self

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.end_episode()
        result = super().reset(**kwargs)
        self.current, self.bare_seed = _Episode(played=not self.has_wrappers), kwargs.get("seed")
        return result

    def step(self, action: Any) -> Step:
        if self.needs_reset:
            raise RuntimeError("The env was stepped before a reset, or after its episode had ended")
        step = self.env.step(action)
        self.bare_observation, reward, terminated, truncated, self._info = step
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            self.needs_reset = True
            self.end_episode()
            if self.writes_info:
                self._info["episode"] = self.current.record.copy()
            else:
                self._info.pop("episode", None)
        return step

    def take_episodes(self) -> list[Record]:
        """The episodes that have ended since the last call."""
        ended, self._ended = self._ended, []
        return [self._with_metrics(episode) for episode in ended if episode.played]

    def end_episode(self) -> None:
        """Close the record of the episode under way, if it has taken a step."""
        episode = self.current
        if episode.record or not self.rewards:
            return
        episode.record = record = {"r": sum(self.rewards), "l": len(self.rewards), "t": time.time() - self.t_start}
        self.episode_returns.append(record["r"])
        self.episode_lengths.append(len(self.rewards))
        self.episode_times.append(record["t"])
        for key in self.info_keywords:
            record |= {key: self._info[key]} if key in self._info else {}
        if not self.has_wrappers:
            episode.success = self._info.get("is_success")
        self._ended.append(episode)

    def _with_metrics(self, episode: _Episode) -> Record:
        record = episode.record
        if episode.success is not None:
            record["is_success"] = float(episode.success)
        for name, values in episode.values.items():
            record[name] = REDUCTIONS[self.metrics[name]](values)
        return record


class OutermostLayer(gym.Wrapper):
    """Tells the account what shows only outside the user's wrappers: the agent's own steps, and the final ``info``.

    :param metrics: Each ``info`` key with how it is reduced over an episode. Steps that lack a key do not count
    """

    def __init__(self, env: gym.Env, account: EpisodeAccount, metrics: Mapping[str, str]) -> None:
        super().__init__(env)
        self.account, self.take_episodes, self.end_episode = account, account.take_episodes, account.end_episode
        account.metrics, account.has_wrappers = metrics, True
        # That wrapper asserts that the key is free.
        account.writes_info &= not is_wrapped(env, gym.wrappers.RecordEpisodeStatistics)

    def step(self, action: Any) -> Step:
        episode = self.account.current  # taken first, since a wrapper may begin another within this step
        step = self.env.step(action)
        info = step[4]
        episode.played, episode.success = True, info.get("is_success")
        for name in self.account.metrics:
            if name in info:
                episode.values.setdefault(name, []).append(_as_number(name, info[name]))
        return step


class EpisodeListener(VecEnvWrapper):
    """Collects the episodes from each env's account, for ``on_episode`` and for SB3's own logs.

    Those logs read ``info["episode"]``, so whatever else an env or a wrapper has put under that key is dropped.
    """

    def __init__(self, venv: VecEnv, on_episode: OnEpisode) -> None:
        super().__init__(venv)
        self._on_episode, self._steps = on_episode, 0
        self.step_async = venv.step_async  # type: ignore[method-assign]  # one call fewer at each step
        envs = venv.unwrapped
        self._takers: list[Callable[[], list[Record]]] = (
            envs.get_attr("take_episodes")  # in this process, which spares a search through the wrappers each time
            if isinstance(envs, DummyVecEnv)
            else [partial(_take_remotely, envs, index) for index in range(envs.num_envs)]
        )

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        for take in self._takers:
            take()  # what the caller abandons here is not a whole episode
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self._steps += 1
        ask_all = not self._steps % _STEPS_BETWEEN_ASKING
        dones = step[2].tolist()
        for index, info in enumerate(step[3]):
            if dones[index] or ask_all or "episode" in info:
                info.pop("episode", None)
                for record in self._takers[index]():
                    info["episode"] = record
                    self._on_episode(index, record)
        return step


def _take_remotely(envs: VecEnv, index: int) -> list[Record]:
    return envs.env_method("take_episodes", indices=index)[0]


def ended_envs(dones: np.ndarray) -> Sequence[int]:
    """Usually none, which the bytes tell four times as fast as NumPy."""
    return dones.nonzero()[0].tolist() if dones.tobytes().strip(b"\0") else ()


def metrics_in(record: Record) -> dict[str, float]:
    """The numbers that a record has beyond return, length and time."""
    numbers = {key: value for key, value in record.items() if isinstance(value, Real | np.bool_)}
    return {key: float(value) for key, value in numbers.items() if key not in ("r", "l", "t")}


def _as_number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The metric info[{name!r}] must be one number, got {value!r}") from error
