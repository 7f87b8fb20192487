"""Acting in one kernel call a step, and writing straight into SB3's buffer."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.mlp import FusedCritic, FusedMlp, floats
from sb3_ppo_variants.engines.fused.storage import FlatStorage
from sb3_ppo_variants.engines.interface import Observations
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.envs.observations import map_arrays

NO_MATRICES = np.empty((0, 0, 0), np.float32)
_NO_NOISE, _NO_INTEGERS = np.empty((0, 0)), np.empty((0, 0), np.int64)


class FusedCollector:
    """Unless a callback may edit them, the weights stand still, so the critic takes the whole rollout in ``flush``."""

    def __init__(self, mlp: FusedMlp, buffer: RolloutBuffer, watched: bool, generator: np.random.Generator) -> None:
        self._mlp, self._buffer, self._watched, self._generator = mlp, buffer, watched, generator
        assert isinstance(mlp.storage, FlatStorage)
        self._storage = mlp.storage
        self._n_envs = n_envs = buffer.n_envs
        self.critic = FusedCritic(mlp)
        self.store: Callable[..., None] = self._store_all if watched else MethodType(buffers.add, buffer)
        self._step = -1

        # Each step gets its own rows of these, so a callback may keep what it was shown.
        self._sampler = Sampler(mlp, generator)
        self._arguments, actions, log_probs, env_actions = self._sampler.tables(buffer.buffer_size * n_envs)
        shape = (buffer.buffer_size, n_envs, *self._sampler.layout.shape)
        self._env_actions, self._log_probs = env_actions.reshape(shape), log_probs.reshape(shape[:2])
        self._actions = actions.reshape(shape)
        self._shown_dtype = np.int64 if mlp.distribution == at.CATEGORICAL else np.float32
        self._convert = self._sampler.convert

        self._features = np.empty((n_envs, mlp.encoder.width), np.float32)
        self._plain_shape = self._features.shape if mlp.encoder.is_plain else None
        self._take_policys_noise()
        self._sde_stds: np.ndarray | None = None

    def act(
        self, observations: Any, episode_starts: np.ndarray, action_masks: np.ndarray | None, lstm_states: None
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
        actions = self._actions[self._step].astype(self._shown_dtype, copy=False)
        self._shown = actions, self._mlp.values(self._features), self._log_probs[self._step]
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
        if self._watched:
            reset_sde_noise(self._mlp.policy, self._n_envs, self._generator)
            self._take_policys_noise()
            return
        if self._sde_stds is None:
            self._sde_stds = sde_stds(self._mlp.policy)
        self._matrices = self._sampler.for_kernel(sde_matrices(self._sde_stds, self._n_envs, self._generator))

    def follow_edits(self) -> None:
        if self._storage.weights_moved():
            self._storage.adopt_weights()
        if self._mlp.uses_sde:
            self._take_policys_noise()

    def _take_policys_noise(self) -> None:
        self._matrices = self._sampler.policys_matrices(self._n_envs)

    def _store_all(self, observations: Observations, *rest: Any) -> None:
        buffers.add_outputs(self._buffer, *self._shown)
        buffers.add(self._buffer, observations, *rest)


class Sampler:
    """The tables through which the ``act`` kernel draws actions, for a rollout or for one prediction.

    :param generator: Without one, noise comes from torch's global generator
    """

    def __init__(self, mlp: FusedMlp, generator: np.random.Generator | None = None) -> None:
        self._mlp, self._generator, self._width = mlp, generator, len(mlp.group_sizes)
        self._integers = mlp.distribution == at.CATEGORICAL
        self.layout = layout = ActionLayout(mlp.policy.action_space)
        self._clips = layout.bounds is not None and layout.bounds[0].dtype == np.float32
        self._bounds = np.array(layout.bounds).reshape(2, self._width) if self._clips else at.NO_ROWS
        #: What is left to do to the env's actions. The kernel makes integers, and clips in float32.
        self.convert = None if self._clips or self._integers else layout.converter(mlp.policy)

    def tables(self, n_rows: int, deterministic: bool = False) -> tuple[tuple, np.ndarray, np.ndarray, np.ndarray]:
        """The kernel's arguments up to the features, and of those the samples, log-probabilities and env's actions."""
        shape = (n_rows, self._width)
        noiseless = deterministic or self._mlp.uses_sde
        noise = _NO_NOISE if noiseless else self._noise(shape)
        actions, log_probs = np.empty(shape, np.float32), np.empty(n_rows, np.float32)
        clipped = np.empty(shape, np.float32) if self._clips else at.NO_ROWS
        integers = np.empty(shape, np.int64) if self._integers else _NO_INTEGERS
        for_env = clipped if self._clips else integers if self._integers else actions
        return (
            (*self._mlp.arrays, self._bounds, noise, actions, log_probs, clipped, integers),
            actions,
            log_probs,
            for_env,
        )

    def policys_matrices(self, n_envs: int) -> np.ndarray:
        """gSDE's noise as the policy holds it: a matrix an env if it has that many, or else its single one."""
        if not self._mlp.uses_sde:
            return NO_MATRICES
        distribution = self._mlp.policy.action_dist
        matrices = distribution.exploration_matrices  # type: ignore[attr-defined]
        matrices = matrices if len(matrices) == n_envs > 1 else distribution.exploration_mat[None]  # type: ignore[attr-defined]
        return self.for_kernel(matrices.detach().numpy())

    def _noise(self, shape: tuple[int, int]) -> np.ndarray:
        gaussian = self._mlp.distribution == at.GAUSSIAN
        if self._generator:
            return self._generator.standard_normal(shape) if gaussian else self._generator.random(shape)
        return (th.randn if gaussian else th.rand)(shape, dtype=th.float64, device="cpu").numpy()

    def for_kernel(self, matrices: np.ndarray) -> np.ndarray:
        n_features = int(self._mlp.actor[-1, at.N_INPUTS])
        return np.array(matrices.reshape(len(matrices), n_features, self._width).swapaxes(1, 2), np.float32, order="C")


def sde_stds(policy: ActorCriticPolicy) -> np.ndarray:
    with th.no_grad():
        return policy.action_dist.get_std(policy.log_std).numpy()  # type: ignore[attr-defined]


def sde_matrices(stds: np.ndarray, n_envs: int, generator: np.random.Generator) -> np.ndarray:
    return generator.standard_normal((n_envs, *stds.shape), np.float32) * stds


def reset_sde_noise(policy: ActorCriticPolicy, n_envs: int, generator: np.random.Generator) -> None:
    """As ``policy.reset_noise``, which draws from torch's global generator."""
    matrices = th.from_numpy(sde_matrices(sde_stds(policy), n_envs, generator))
    vars(policy.action_dist).update(exploration_matrices=matrices, exploration_mat=matrices[0])
