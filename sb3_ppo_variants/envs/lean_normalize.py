"""SB3's ``VecNormalize`` at a tenth of its cost."""

import copy
from functools import cache
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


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
        for index in dones.nonzero()[0].tolist():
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

    def _absorb(self, batch: np.ndarray, moments: RunningMeanStd) -> np.ndarray:
        """Count a batch of observations in, if training, and normalise it."""
        # New arrays, as in SB3, so that a reference to the statistics is a snapshot. The reshapes guard the bounds.
        mean, var = np.array(moments.mean, np.float64), np.array(moments.var, np.float64)
        size, width = len(batch), mean.size
        flat_mean, flat_var = mean.ravel(), var.reshape(width)
        rows = np.array(batch, np.float64, order="C").reshape(size, width)
        if self.training:
            if size == 1:
                batch_mean, squares = rows[0], np.zeros(width)
            else:
                batch_mean, batch_var = _mean_and_var(batch)
                batch_mean, squares = (np.array(x, np.float64).ravel() for x in (batch_mean, batch_var * size))
            _kernels().merge(flat_mean, flat_var, moments.count, batch_mean, squares, size)
            moments.mean, moments.var, moments.count = mean, var, size + moments.count
        out = np.empty(batch.shape, np.float32)
        _kernels().standardise(rows, flat_mean, flat_var, self.epsilon, self.clip_obs, out.ravel())
        return out

    def _absorb_rewards(self, rewards: np.ndarray) -> np.ndarray:
        wide = np.array(rewards, np.float64).reshape(len(self.returns))
        if self.training:
            self.returns = returns = self.returns * self.gamma + wide
            mean, var = (returns[0], 0.0) if len(returns) == 1 else _mean_and_var(returns)
            self.ret_rms.update_from_moments(mean, var, len(returns))  # type: ignore[arg-type]
        out = wide.astype(np.float32)
        if self.norm_reward:
            _kernels().scale(wide, float(self.ret_rms.var), self.epsilon, self.clip_reward, out)
        return out


def _mean_and_var(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.mean`` and ``np.var`` over the envs, without their Python wrappers."""
    if batch.dtype.char not in "fd":
        return batch.mean(0), batch.var(0)
    mean = np.add.reduce(batch) / len(batch)
    deviations = batch - mean
    return mean, np.add.reduce(deviations * deviations) / len(batch)


@cache
def _kernels() -> Any:
    """Importing Numba takes a while, so it waits for the first step."""
    from sb3_ppo_variants.envs import moments

    moments.KERNELS.load()
    return moments
