"""A small env for own_env.py: keep a room at 20 degrees without wasting heat."""

import gymnasium as gym
import numpy as np


class Thermostat(gym.Env):
    observation_space = gym.spaces.Box(-50, 100, (2,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([10, -5], [25, 15])
        return np.array([self.inside, self.outside], np.float32), {}

    def step(self, heat):
        self.inside += 0.1 * (self.outside - self.inside) + 1.5 * heat
        reward = -abs(self.inside - 20) - 0.1 * heat
        return np.array([self.inside, self.outside], np.float32), float(reward), False, False, {}


gym.register("Thermostat-v0", Thermostat, max_episode_steps=48)
