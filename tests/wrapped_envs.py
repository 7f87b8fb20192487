"""An env in its own units, and wrappers of the kinds that users put around one."""

import threading

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnvWrapper


class Tank(gym.Env):
    """Keep the level near 500. A leak may end the episode."""

    observation_space = gym.spaces.Box(-1e5, 1e5, (2,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def __init__(self, leak=0.04, pay=1.0, split="train", info=None):
        self.leak, self.pay, self.split, self.info = leak, pay, split, info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.age = self.np_random.uniform(400, 600), 0
        return self._show(), {}

    def step(self, action):
        self.level += float(action[0]) - self.np_random.uniform(0, 60)
        self.age += 1
        leaks = self.np_random.random() < self.leak
        return self._show(), -self.pay * abs(self.level - 500), leaks, False, {"poured": float(action[0]), **self.info}

    def _show(self):
        return np.array([self.level, self.age], np.float32)


def top_up(observation):
    return np.clip(530 - observation[:1], 0, 100)


class Ramp:
    """Pours 10, 20, 30 and so on."""

    poured = 0

    def __call__(self, observation):
        self.poured = min(100, self.poured + 10)
        return self.poured


ramp = Ramp()
ramp_method = Ramp().__call__
locked = Ramp()
locked.lock = threading.Lock()


class EndWhenOff(gym.Wrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or abs(self.unwrapped.level - 500) > self.by, truncated, info


class ScaleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 0.01 * reward + 3


class HalveAction(gym.ActionWrapper):
    """Its space says nothing of the change."""

    def action(self, action):
        return action / 2


class ScaleInPlace(gym.ObservationWrapper):
    def observation(self, observation):
        observation /= 500
        return observation


class Effort(gym.Wrapper):
    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | {"effort": float(action[0])}


class ReadsRecord(gym.Wrapper):
    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | ({"seen": info["episode"]["r"]} if "episode" in info else {})


class NeverEnding(gym.Wrapper):
    """Starts the next episode by itself, and tells nobody."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return (self.env.reset()[0] if terminated or truncated else observation), reward, False, False, {}


class Lives(gym.Wrapper):
    """Says "done" every three steps, but resets only after a real end, as Atari's wrapper does."""

    over = True

    def step(self, action):
        self.last, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.last, reward, self.over or self.unwrapped.age % 3 == 0, False, info

    def reset(self, **kwargs):
        return self.env.reset(**kwargs) if self.over else (self.last, {})


class DryRun(gym.Wrapper):
    """Takes steps of its own, and then starts again."""

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        self.env.step(np.ones(1, np.float32))
        return self.env.reset(**kwargs)


class RunningMean(gym.ObservationWrapper):
    total, count = 0, 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class RunningMax(gym.ObservationWrapper):
    """Of a coarse reading, so that any long history gives the same."""

    highest = 1

    def observation(self, observation):
        self.highest = max(self.highest, 1 + (observation[0] < 480))
        return observation / self.highest


class Noisy(gym.ObservationWrapper):
    def __init__(self, env, seed=None):
        super().__init__(env)
        self.noise = np.random.default_rng(seed)

    def observation(self, observation):
        return observation + self.noise.normal(size=2).astype(np.float32)


class Change(gym.ObservationWrapper):
    """Remembers one observation, even across a reset."""

    last = 0

    def observation(self, observation):
        change, self.last = observation - self.last, observation
        return change


class VecRunningMean(VecEnvWrapper):
    mean = 0

    def reset(self):
        return self.venv.reset() - self.mean

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        self.mean = 0.99 * self.mean + 0.01 * observations.mean(0)
        return observations - self.mean, *rest


class VecTimeLimit(VecEnvWrapper):
    def __init__(self, venv, steps):
        super().__init__(venv)
        self.steps = steps

    def reset(self):
        self.ages = np.zeros(self.num_envs, int)
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.ages += 1
        for index in np.flatnonzero(~dones & (self.ages >= self.steps)).tolist():
            infos[index] |= {"terminal_observation": observations[index].copy(), "TimeLimit.truncated": True}
            observations[index], dones[index] = self.venv.env_method("reset", indices=index)[0][0], True
        self.ages[dones] = 0
        return observations, rewards, dones, infos


class Licensed(Tank):
    """A simulator of which a process may have only so many. With ``once``, closing one does not free its place."""

    live = 0

    def __init__(self, most=1, once=False):
        if Licensed.live >= most:
            raise RuntimeError("no licence is free")
        Licensed.live += 1
        super().__init__()
        self.once = once

    def close(self):
        Licensed.live -= not self.once


class GlobalDice(Tank):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=0)
        self.level = np.random.uniform(400, 600)
        return self._show(), {}


gym.register("Tank-v0", Tank, max_episode_steps=40)
gym.register("EndlessTank-v0", Tank, kwargs={"leak": 0})
gym.register("Licensed-v0", Licensed, max_episode_steps=10)
gym.register("GlobalDice-v0", GlobalDice, max_episode_steps=10)
gym.register("NormalisedInside-v0", lambda: gym.wrappers.NormalizeReward(Tank()), max_episode_steps=10)
