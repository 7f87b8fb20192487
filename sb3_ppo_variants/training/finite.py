"""Finiteness checks, cheap enough for every step."""

import math
from typing import Any

import numpy as np

from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.errors import NonFiniteError

_FEW = 48


def check_batch(quantity: str, batch: Any, timestep: int, key: str = "", first_env: int = 0) -> None:
    """Check an array with a row for each env, or a dict of them."""
    if isinstance(batch, dict):
        for name, array in batch.items():
            check_batch(quantity, array, timestep, name, first_env)
    # The dot product is the quickest test, but large finite numbers can fail it.
    elif batch.dtype.kind == "f" and not math.isfinite(np.vdot(batch, batch)):
        for env, *index in np.argwhere(~np.isfinite(batch))[:1].tolist():
            place = (f" under key {key!r}" if key else "") + (f" at index {index}" if index else "")
            detail = f"env {first_env + env} has {batch[(env, *index)]}{place}; check the environment"
            raise NonFiniteError(quantity, timestep, detail)


def check_step(observations: Any, rewards: np.ndarray, timestep: int) -> None:
    # For a few numbers, Python's own sum is quicker than any call into NumPy.
    few = type(observations) is np.ndarray and observations.size <= _FEW
    if few and math.isfinite(sum(observations.ravel().tolist(), sum(rewards.ravel().tolist()))):
        return
    check_batch("observation", observations, timestep)
    check_batch("reward", rewards, timestep)


def check_minibatch(stats: MinibatchStats, timestep: int) -> None:
    if not math.isfinite(stats.loss):
        parts = f"policy {stats.policy_loss:g}, value {stats.value_loss:g}, entropy {stats.entropy_loss:g}"
        raise NonFiniteError("loss", timestep, f"its parts are {parts}; {_likely_cause(stats)}")
    if not math.isfinite(stats.gradient_norm):
        raise NonFiniteError("gradient", timestep, f"its norm is {stats.gradient_norm}; {_likely_cause(stats)}")


def _likely_cause(stats: MinibatchStats) -> str:
    if stats.approx_kl > 1e6:
        return "the probability ratio overflowed, so lower learning_rate or n_epochs, or set target_kl"
    return "lower learning_rate, or normalise observations and rewards"
