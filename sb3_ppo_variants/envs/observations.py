"""Batches of observations, which are an array or a dict of arrays."""

from collections.abc import Callable
from typing import Any


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    return {key: function(array) for key, array in arrays.items()} if isinstance(arrays, dict) else function(arrays)


def take_rows(arrays: Any, rows: Any) -> Any:
    """Index an array or a tensor, or each in a dict of them, at any depth."""
    return {key: take_rows(array, rows) for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[rows]


def bytes_in(arrays: Any) -> int:
    return sum(map(bytes_in, arrays.values())) if isinstance(arrays, dict) else arrays.nbytes
