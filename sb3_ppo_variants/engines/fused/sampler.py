"""The tables through which the ``act`` kernel draws actions, for a rollout or for one prediction."""

from collections.abc import Callable

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ppo_variants.engines.actions import action_converter
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.mlp import FusedMlp

NO_MATRICES = np.empty((0, 0, 0), np.float32)
_NO_NOISE, _NO_INTEGERS = np.empty((0, 0)), np.empty((0, 0), np.int64)


class Sampler:
    def __init__(self, mlp: FusedMlp) -> None:
        self._mlp = mlp
        self._width = len(mlp.group_sizes)
        self._draw = th.randn if mlp.distribution == at.GAUSSIAN else th.rand
        self._integers = mlp.distribution == at.CATEGORICAL
        space = mlp.policy.action_space
        self._clips = isinstance(space, spaces.Box) and space.dtype == np.float32
        self._bounds = np.array([space.low, space.high]).reshape(2, self._width) if self._clips else at.NO_ROWS  # type: ignore[attr-defined]
        #: What is left to do to the env's actions: the kernel clips only in float32.
        self.convert: Callable[[np.ndarray], np.ndarray] | None = (
            action_converter(mlp.policy) if isinstance(space, spaces.Box) and not self._clips else None
        )

    def tables(self, n_rows: int, deterministic: bool = False) -> tuple[tuple, np.ndarray, np.ndarray, np.ndarray]:
        """The kernel's arguments up to the features, and of those the samples, log-probabilities and env's actions."""
        shape = (n_rows, self._width)
        noiseless = deterministic or self._mlp.uses_sde
        noise = _NO_NOISE if noiseless else self._draw(shape, dtype=th.float64, device="cpu").numpy()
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
        return self._checked(matrices.detach().numpy())

    def new_matrices(self, n_envs: int, stds: np.ndarray) -> np.ndarray:
        return self._checked(th.randn((n_envs, *stds.shape), dtype=th.float32, device="cpu").numpy() * stds)

    def _checked(self, matrices: np.ndarray) -> np.ndarray:
        n_features = int(self._mlp.actor[-1, at.N_INPUTS])
        return np.array(matrices.reshape(len(matrices), n_features, self._width).swapaxes(1, 2), np.float32, order="C")
