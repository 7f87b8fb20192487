"""Envs that configs can name, with ``gym_packages: tests.toy_envs``."""

import os
import time

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ppo_variants.runs.evaluation import final_seed


class Toy(gym.Env):
    """Five steps, each paying ``pay`` plus noise for repeating the sign that it shows. It can misbehave."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0, noise=0.01, fault=None, fault_at=300, delay=0.0, broken_while="/", pay_on_seed_0=None):
        self.pay, self.noise, self.delay, self.steps = pay, noise, delay, 0
        self.fault, self.fault_at = fault if os.path.exists(broken_while) else None, fault_at
        # Pays more in the final evaluation of a run with seed 0, and in no other run.
        if pay_on_seed_0 and th.initial_seed() == final_seed({"seed": 0}):
            self.pay = pay_on_seed_0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show(), {}

    def step(self, action):
        self.steps += 1
        reward = self.pay * (action == (self.shown[0] > 0)) + self.noise * self.np_random.normal()
        if self.delay:
            time.sleep(self.delay)
        if self.fault and self.steps >= self.fault_at:
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "raise":
                raise RuntimeError("the simulator broke")
            reward = np.nan
        return self._show(), reward, False, False, {}

    def _show(self):
        self.shown = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.shown


class Altered(gym.Wrapper):
    """Changes the toy without making it another task."""

    def __init__(self, env, **attributes):
        super().__init__(env)
        vars(env.unwrapped).update(attributes)


class Measured(gym.Wrapper):
    """Adds ``info`` keys: on every step, on some, and on the last."""

    def reset(self, **kwargs):
        self.age = 0
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.age += 1
        info |= {"age": self.age, "earned": reward} | ({"odd_age": self.age} if self.age % 2 else {})
        info |= {"final": 10 * self.age, "is_success": reward > 0.5} if truncated else {}
        return observation, reward, terminated, truncated, info


def copy_sign(observation):
    return int(observation[0] > 0)


class Signs(gym.ObservationWrapper):
    """Makes a perfect score easy to reach."""

    def observation(self, observation):
        return np.sign(observation)


class Marks(BaseCallback):
    """Appends the timestep of each rollout's start to a file."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def _on_rollout_start(self):
        with open(self.path, "a") as file:
            print(self.model.num_timesteps, file=file)

    def _on_step(self):
        return True


gym.register("Toy-v0", Toy, max_episode_steps=5, reward_threshold=4.0)
gym.register("OtherToy-v0", Toy, max_episode_steps=5, kwargs={"pay": 100.0})
gym.register("Endless-v0", Toy)
