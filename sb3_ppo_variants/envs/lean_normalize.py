"""SB3's ``VecNormalize`` at a tenth of its cost. Operations keep SB3's order and precision, and so its very bits."""

import copy
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ppo_variants.envs.episodes import ended_envs


class LeanVecNormalize(VecNormalize):
    """A ``VecNormalize`` with a compiled step. Its results are the same, and it reads and writes SB3's files."""

    def step_wait(self) -> VecEnvStepReturn:
        observations: Any
        observations, rewards, dones, infos = self.venv.step_wait()
        self.old_obs, self.old_reward = observations, rewards
        if not self.norm_obs:
            observations = self.normalize_obs(observations)
        elif isinstance(self.obs_rms, dict):
            observations = observations.copy()
            for key, batch in observations.items():
                observations[key] = self._absorb(batch, self.obs_rms[key]) if key in self.obs_rms else batch.copy()
        else:
            observations = self._absorb(observations, self.obs_rms)

        rewards = self._absorb_rewards(rewards)
        for index in ended_envs(dones):
            self.returns[index] = 0
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = self.normalize_obs(infos[index]["terminal_observation"])
        return observations, rewards, dones, infos

    def save(self, save_path: str) -> None:
        """Write a file that SB3 opens without this package."""
        plain = copy.copy(self)
        vars(plain).update(vars(self))
        plain.__class__ = VecNormalize  # type: ignore[assignment]
        plain.save(save_path)

    @staticmethod
    def load(load_path: str, venv: VecEnv) -> "LeanVecNormalize":
        """Open a file of either class. It is a pickle, so open only files that you trust."""
        loaded: Any = VecNormalize.load(load_path, venv)
        if type(loaded) is VecNormalize:
            loaded.__class__ = LeanVecNormalize
        return loaded

    def _absorb(self, batch: np.ndarray, rms: RunningMeanStd) -> np.ndarray:
        """Count a batch of observations in, if training, and normalise it."""
        # New arrays, as in SB3, so that a reference to the statistics is a snapshot.
        mean, var = np.array(rms.mean, float, order="C"), np.array(rms.var, float, order="C")
        flat = moments = batch.astype(float).ravel()
        size, out = len(batch) if self.training else 0, np.empty(batch.shape, np.float32)
        if size > 1:
            batch_mean, batch_var = _mean_and_var(batch)
            moments = np.array([batch_mean, batch_var * size], float).ravel()
        _compiled_absorb()(
            flat, mean.ravel(), var.ravel(), rms.count, moments, size, self.epsilon, self.clip_obs, out.ravel()
        )
        if size:
            rms.mean, rms.var, rms.count = mean, var, size + rms.count
        return out

    def _absorb_rewards(self, rewards: np.ndarray) -> np.ndarray:
        rms, size = self.ret_rms, len(rewards)
        # For one env, Python's floats are quicker than arrays.
        wide: Any = rewards.item() if size == 1 else rewards.astype(float)
        if self.training:
            returns = (self.returns.item() if size == 1 else self.returns) * self.gamma + wide
            mean, var = (returns, 0.0) if size == 1 else map(float, _mean_and_var(returns))
            mean, var = _merged(float(rms.mean), float(rms.var), rms.count, mean, var * size, size)
            rms.mean, rms.var, rms.count = np.float64(mean), np.float64(var), size + rms.count  # type: ignore[assignment]
            self.returns = np.array([returns]) if size == 1 else returns
        if not self.norm_reward:
            return rewards.astype(np.float32)
        std, limit = math.sqrt(rms.var + self.epsilon), self.clip_reward
        if size == 1 and std:
            return np.array([_standardised(wide, std, limit)], np.float32)
        return np.minimum(np.maximum(rewards.astype(float) / std, -limit), limit).astype(np.float32)


def _mean_and_var(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.mean`` and ``np.var`` over the envs, without their Python wrappers."""
    if batch.dtype.char not in "fd":
        return batch.mean(0), batch.var(0)
    mean = np.add.reduce(batch) / len(batch)
    deviations = batch - mean
    return mean, np.add.reduce(deviations * deviations) / len(batch)


def _merged(mean: float, var: float, count: float, batch_mean: float, squares: float, size: int) -> tuple[float, float]:
    """The mean and variance with a batch counted in (Chan et al. 1979). ``squares`` sums its squared deviations."""
    delta, total = batch_mean - mean, count + size
    return mean + delta * size / total, (var * count + squares + delta * delta * count * size / total) / total


def _standardised(deviation: float, std: float, limit: float) -> float:
    value = deviation / std
    return limit if value > limit else -limit if value < -limit else value  # a NaN stays one


def _absorb_flat(
    batch: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    count: float,
    moments: np.ndarray,
    size: int,
    epsilon: float,
    limit: float,
    out: np.ndarray,
) -> None:
    """Count ``size`` rows into ``mean`` and ``var``, in place, and then normalise the flat ``batch``.

    :param moments: The batch's means, and then for several rows its sums of squared deviations
    """
    width = len(mean)
    if len(var) != width or len(out) != len(batch) or len(batch) % width or len(moments) < min(size, 2) * width:
        raise ValueError("The observations do not have the shape of the normaliser's statistics")
    for i in range(width):
        if size:
            mean[i], var[i] = _merged(mean[i], var[i], count, moments[i], moments[width + i] if size > 1 else 0.0, size)
        std = math.sqrt(var[i] + epsilon)
        for place in range(i, len(batch), width):
            out[place] = _standardised(batch[place] - mean[i], std, limit)


@cache
def _compiled_absorb() -> Callable[..., None]:
    """Importing Numba takes a while, so it waits for the first step."""
    from numba import float32, float64, int64
    from numba.extending import register_jitable

    from sb3_ppo_variants.compiling import Kernels

    for helper in (_merged, _standardised):
        register_jitable(error_model="numpy")(helper)
    kernels, vector = Kernels([Path(__file__)], error_model="numpy"), float64[::1]
    declare = kernels.declare(vector, vector, vector, float64, vector, int64, float64, float64, float32[::1])
    kernel = declare(_absorb_flat)
    kernels.load()
    return kernel
