"""Envs with off-centre observations, and ways to act on them, for the tests of preprocessing."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper

from tests.helpers import noise_env

OFF_CENTRE = spaces.Box(5, 50, (5,))


RAW = np.random.default_rng(0).uniform(5, 50, (6, 5)).astype(np.float32)


def raw_env(observation=OFF_CENTRE, n_envs=2):
    return noise_env("box", observation, n_envs)


def act(model, raw=RAW):
    return model.predict(model.get_vec_normalize_env().normalize_obs(raw), deterministic=True)[0]


def episode_actions(actor, env, steps=25):
    env.seed(5)
    observations, starts, history = env.reset(), np.ones(env.num_envs, bool), []
    for _ in range(steps):
        history.append(actor.predict(observations, episode_start=starts, deterministic=True)[0])
        observations, _, starts, _ = env.step(history[-1])
    return history


def frozen(env):
    inner = env
    while isinstance(inner, VecEnvWrapper):
        inner.training = False
        inner = inner.venv
    return env


class Doubled(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return 2 * observations, *rest
