"""Values from the policy's own ``predict_values``, and advantages from the buffer's own method."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.minibatches import as_starts, to_device
from sb3_ppo_variants.engines.eager.reference import acting_mode
from sb3_ppo_variants.engines.interface import Observations


class TorchCritic:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy: Any = policy
        self._device = policy.device

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        memory = () if lstm_states is None else (lstm_states.vf, as_starts(episode_starts, self._device))
        with acting_mode(self._policy):
            return self._policy.predict_values(to_device(observations, self._device), *memory)

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        memory: tuple[Any, ...] = ()
        if lstm_states is not None:
            state = tuple(part[:, env : env + 1].contiguous() for part in lstm_states.vf)
            memory = state, as_starts(np.zeros(1), self._device)
        with acting_mode(self._policy):
            return self._policy.predict_values(self._policy.obs_to_tensor(observation)[0], *memory).item()

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
