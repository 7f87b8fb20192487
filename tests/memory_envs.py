"""Envs with masks, and a task that needs memory."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from tests.helpers import ACTION_SPACES, VECTOR, NoiseEnv


def outcomes(space):
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * space.n
    return [space.n] if isinstance(space, gym.spaces.Discrete) else list(space.nvec)


class MaskedNoiseEnv(NoiseEnv):
    """Random masks. An illegal action is an error."""

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self._draw_masks()
        return result

    def step(self, action):
        assert all(legal[int(choice)] for legal, choice in zip(self.legal, np.atleast_1d(action), strict=True)), (
            "illegal"
        )
        self._draw_masks()
        return super().step(action)

    def action_masks(self):
        return np.concatenate(self.legal)

    def _draw_masks(self):
        self.legal = [self.np_random.random(n) < 0.5 for n in outcomes(self.action_space)]
        for legal in self.legal:
            legal[self.np_random.integers(len(legal))] = True


def masked_env(action="discrete", observation=VECTOR, **kwargs):
    return make_vec_env(lambda: MaskedNoiseEnv(ACTION_SPACES[action], observation), 2, seed=0, **kwargs)


class Recall(gym.Env):
    """Shows one of two cues, then nothing for two steps, and pays 1 for naming it at the end. Chance is 0.5.

    Masked, each cue has two names, of which a hidden coin makes one illegal.
    """

    observation_space = gym.spaces.Box(0, 1, (3,))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, masked=False):
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.coin, self.age = *self.np_random.integers(2, size=2), 0
        return np.eye(3, dtype=np.float32)[self.cue], {}

    def step(self, action):
        assert self.action_masks()[action], "illegal"
        self.age, self.coin = self.age + 1, self.np_random.integers(2)
        ends = self.age == 4
        return np.array([0, 0, self.age == 3], np.float32), float(ends and action % 2 == self.cue), ends, False, {}

    def action_masks(self):
        return (np.arange(4) // 2 == self.coin) | (not self.masked)


gym.register("Recall-v0", Recall)
