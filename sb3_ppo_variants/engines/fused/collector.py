"""Acting in one kernel call a step, and writing straight into SB3's buffer."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import advantages, passes
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.interface import Observations


class FusedCollector:
    def __init__(self, mlp: FusedMlp, buffer: RolloutBuffer) -> None:
        self._mlp = mlp
        self._buffer = buffer
        self._n_envs = buffer.n_envs
        self.store: Callable[..., None] = MethodType(buffers.add, buffer)
        self._action_shape = (buffer.n_envs, *(buffer.action_space.shape or ()))
        self._integer_actions = mlp.distribution == at.CATEGORICAL

        # Each step gets its own rows of these, so a callback may keep what it was shown.
        steps = (buffer.buffer_size, buffer.n_envs)
        draw = th.randn if mlp.distribution == at.GAUSSIAN else th.rand
        noise = draw((*steps, buffer.action_dim), dtype=th.float64, device="cpu").numpy()
        outputs = (np.empty(shape, np.float32) for shape in (noise.shape, (*steps, 1), steps))
        self._rows = zip(noise, *outputs, strict=True)

    def act(
        self, observations: Observations, episode_starts: np.ndarray, action_masks: Any = None, lstm_states: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, None]:
        mlp = self._mlp
        noise, actions, values, log_probs = next(self._rows)
        masks = at.NO_MASKS if action_masks is None else _floats(action_masks, (self._n_envs, sum(mlp.group_sizes)))
        if not passes.act(
            *mlp.arrays, mlp.encode(observations, self._n_envs), masks, noise, actions, values, log_probs
        ):
            raise FloatingPointError
        if self._integer_actions:
            actions = actions.astype(np.int64)
        return actions.reshape(self._action_shape), values, log_probs, None

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        return th.from_numpy(self._mlp.values(self._mlp.encode(observations, self._n_envs)))

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        return self._mlp.values(self._mlp.encode(observation, 1)).item()

    def follow_edits(self) -> None:
        if self._mlp.storage.weights_moved():
            self._mlp.storage.adopt_weights()

    def compute_advantages(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        buffer = self._buffer
        # A callback may have replaced any of these, and the kernel checks neither types nor bounds.
        steps = (buffer.buffer_size, self._n_envs)
        rewards, values, starts = (_floats(x, steps) for x in (buffer.rewards, buffer.values, buffer.episode_starts))
        end_values, end_dones = (_floats(x, steps[1:]) for x in (last_values.numpy(), dones))
        gamma, gae_lambda = float(buffer.gamma), float(buffer.gae_lambda)
        buffer.advantages = np.empty(steps, np.float32)
        advantages.estimate(rewards, values, starts, end_values, end_dones, gamma, gae_lambda, buffer.advantages)
        buffer.returns = buffer.advantages + buffer.values


def _floats(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.array(array, np.float32, order="C").reshape(shape)
