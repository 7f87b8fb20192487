"""Generalised advantage estimation (Schulman et al. 2016)."""

import numpy as np
from numba import float32, float64

from sb3_ppo_variants.engines.fused.kernels.elementary import ONE, ZERO
from sb3_ppo_variants.engines.fused.kernels.jit import kernel

_VECTOR, _STEPS_BY_ENVS = float32[::1], float32[:, ::1]


@kernel(_STEPS_BY_ENVS, _STEPS_BY_ENVS, _STEPS_BY_ENVS, _VECTOR, _VECTOR, float64, float64, _STEPS_BY_ENVS)
def estimate(
    rewards: np.ndarray,
    values: np.ndarray,
    episode_starts: np.ndarray,
    last_values: np.ndarray,
    last_dones: np.ndarray,
    gamma: float,
    gae_lambda: float,
    advantages: np.ndarray,
) -> None:
    n_steps, n_envs = rewards.shape
    discount, decay = np.float32(gamma), np.float32(gamma * gae_lambda)
    for step in range(n_steps - 1, -1, -1):
        last = step == n_steps - 1
        for env in range(n_envs):
            goes_on = ONE - (last_dones[env] if last else episode_starts[step + 1, env])
            next_value = last_values[env] if last else values[step + 1, env]
            next_advantage = ZERO if last else advantages[step + 1, env]
            error = rewards[step, env] + discount * next_value * goes_on - values[step, env]
            advantages[step, env] = error + decay * goes_on * next_advantage
