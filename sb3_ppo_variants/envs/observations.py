"""Batches of observations, which are an array or a dict of arrays."""

from collections.abc import Callable
from typing import Any


def take_rows(arrays: Any, rows: Any) -> Any:
    """Index an array or a tensor, or each in a dict of them."""
    return {key: take_rows(array, rows) for key, array in arrays.items()} if isinstance(arrays, dict) else arrays[rows]


def map_arrays(function: Callable[[Any], Any], arrays: Any) -> Any:
    return {key: function(array) for key, array in arrays.items()} if isinstance(arrays, dict) else function(arrays)
