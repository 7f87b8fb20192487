"""Values and advantages, for a rollout or an update."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines.fused.features import floats
from sb3_ppo_variants.engines.fused.kernels import advantages
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.interface import Observations


class FusedCritic:
    def __init__(self, mlp: FusedMlp) -> None:
        self._mlp = mlp

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        return th.from_numpy(self._mlp.values(self._mlp.encode(observations, len(episode_starts))))

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        return self._mlp.values(self._mlp.encode(observation, 1)).item()

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        # A callback may have replaced any of these, and the kernel checks neither types nor bounds.
        steps = (buffer.buffer_size, buffer.n_envs)
        rewards, values, starts = (floats(x, steps) for x in (buffer.rewards, buffer.values, buffer.episode_starts))
        end_values, end_dones = (floats(x, steps[1:]) for x in (last_values.numpy(), dones))
        gamma, gae_lambda = float(buffer.gamma), float(buffer.gae_lambda)
        buffer.advantages = np.empty(steps, np.float32)
        advantages.estimate(rewards, values, starts, end_values, end_dones, gamma, gae_lambda, buffer.advantages)
        buffer.returns = buffer.advantages + buffer.values
