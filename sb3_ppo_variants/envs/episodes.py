"""Reports each episode as it ends."""

from collections.abc import Callable
from typing import Any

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
        for index in step[2].nonzero()[0].tolist():
            # Under Atari's wrappers, a lost life is "done" but does not end the episode.
            if episode := step[3][index].get("episode"):
                self.on_episode(index, episode)
        return step
