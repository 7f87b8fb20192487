"""Batches of observations, which are an array or a dict of arrays, and checks that they are finite."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ppo_variants.errors import NonFiniteError

_FEW = 48


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    return {key: function(array) for key, array in arrays.items()} if isinstance(arrays, dict) else function(arrays)


def take_rows(arrays: Any, rows: Any) -> Any:
    """Index an array or a tensor, or each in a dict of them, at any depth."""
    return {key: take_rows(array, rows) for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[rows]


def bytes_in(arrays: Any) -> int:
    return sum(map(bytes_in, arrays.values())) if isinstance(arrays, dict) else arrays.nbytes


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
