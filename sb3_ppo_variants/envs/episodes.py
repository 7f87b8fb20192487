"""Reports each episode as it ends."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn


class EpisodeListener(VecEnvWrapper):
    """Calls ``on_episode`` with the env's index and its ``Monitor``'s record, in which rewards are raw."""

    def __init__(self, venv: VecEnv, on_episode: Callable[[int, dict[str, Any]], None]) -> None:
        super().__init__(venv)
        self.on_episode = on_episode

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        for index in ended_envs(step[2]):
            # Under Atari's wrappers, a lost life is "done" but does not end the episode.
            info = step[3][index]
            if episode := info.get("episode"):
                success = {"is_success": float(info["is_success"])} if info.get("is_success") is not None else {}
                self.on_episode(index, success | episode)
        return step


def ended_envs(dones: np.ndarray) -> Sequence[int]:
    """Usually none, which the bytes tell four times as fast as NumPy."""
    return dones.nonzero()[0].tolist() if dones.tobytes().strip(b"\0") else ()


def metrics_in(record: dict[str, Any]) -> dict[str, float]:
    """The numbers that a record has beyond return, length and time."""
    numbers = {key: value for key, value in record.items() if isinstance(value, Real | np.bool_)}
    return {key: float(value) for key, value in numbers.items() if key not in ("r", "l", "t")}
