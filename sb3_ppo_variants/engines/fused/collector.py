"""Acting in one kernel call a step, and writing straight into SB3's buffer."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.critic import FusedCritic
from sb3_ppo_variants.engines.fused.features import floats
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.fused.sampler import Sampler
from sb3_ppo_variants.engines.interface import Observations
from sb3_ppo_variants.envs.observations import map_arrays


class FusedCollector:
    """While nobody watches, the weights stand still: the critic then takes the whole rollout at once, in ``flush``."""

    def __init__(self, mlp: FusedMlp, buffer: RolloutBuffer, watched: bool) -> None:
        self._mlp, self._buffer, self._watched = mlp, buffer, watched
        self._n_envs = n_envs = buffer.n_envs
        self.critic = FusedCritic(mlp)
        self.store: Callable[..., None] = self._store_all if watched else MethodType(buffers.add, buffer)
        self._step = -1

        # Each step gets its own rows of these, so a callback may keep what it was shown.
        self._sampler = Sampler(mlp)
        self._arguments, actions, log_probs, env_actions = self._sampler.tables(buffer.buffer_size * n_envs)
        shape = (buffer.buffer_size, n_envs, *(buffer.action_space.shape or ()))
        self._env_actions, self._log_probs = env_actions.reshape(shape), log_probs.reshape(shape[:2])
        self._actions = actions.reshape(shape) if mlp.distribution == at.GAUSSIAN else self._env_actions
        self._convert = self._sampler.convert

        self._features = np.empty((n_envs, mlp.encoder.width), np.float32)
        self._plain_shape = self._features.shape if mlp.encoder.is_plain else None
        self._take_policys_noise()
        self._sde_stds: np.ndarray | None = None

    def act(
        self, observations: Any, episode_starts: np.ndarray, action_masks: Any, lstm_states: Any
    ) -> tuple[np.ndarray, None]:
        self._step = step = self._step + 1
        if step >= len(self._log_probs):
            raise ValueError(f"The rollout buffer holds only {step} steps")
        if self._plain_shape and observations.shape == self._plain_shape:
            self._features[...] = observations
        else:
            self._features = self._mlp.encode(observations, self._n_envs)
        masks = at.NO_ROWS if action_masks is None else floats(action_masks, (self._n_envs, sum(self._mlp.group_sizes)))
        if not passes.act(*self._arguments, self._features, masks, self._matrices, step * self._n_envs):
            raise FloatingPointError
        return self._convert(self._env_actions[step]) if self._convert else self._env_actions[step], None

    def outputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._shown = self._actions[self._step], self._mlp.values(self._features), self._log_probs[self._step]
        return self._shown

    def flush(self) -> None:
        buffer, steps = self._buffer, self._buffer.pos
        if steps and not self._watched:
            buffer.actions[:steps] = self._actions[:steps].reshape(steps, self._n_envs, -1)
            buffer.log_probs[:steps] = self._log_probs[:steps]
            n_rows = steps * self._n_envs
            observations = map_arrays(lambda stored: stored[:steps].reshape(n_rows, -1), buffer.observations)
            # A step at a time, so that a run is the same to the last bit whether or not it is watched.
            buffer.values[:steps] = self._mlp.all_values(observations, n_rows, self._n_envs).reshape(steps, -1)

    def reset_noise(self) -> None:
        policy: Any = self._mlp.policy
        if self._watched:
            policy.reset_noise(self._n_envs)
            self._take_policys_noise()
            return
        if self._sde_stds is None:
            with th.no_grad():
                self._sde_stds = policy.action_dist.get_std(policy.log_std).numpy()
        self._matrices = self._sampler.new_matrices(self._n_envs, self._sde_stds)

    def follow_edits(self) -> None:
        if self._mlp.storage.weights_moved():
            self._mlp.storage.adopt_weights()
        if self._mlp.uses_sde:
            self._take_policys_noise()

    def _take_policys_noise(self) -> None:
        self._matrices = self._sampler.policys_matrices(self._n_envs)

    def _store_all(self, observations: Observations, *rest: Any) -> None:
        buffers.add_outputs(self._buffer, *self._shown)
        buffers.add(self._buffer, observations, *rest)
