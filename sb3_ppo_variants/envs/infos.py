"""A vector env's dict of arrays, read as SB3's list of dicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Infos(Sequence[dict[str, Any]]):
    """A dict an env, each made when it is first asked for from a dict of arrays in Gymnasium's layout."""

    def __init__(self, batched: dict[str, Any], n_envs: int) -> None:
        self.batched = batched
        self._envs = range(n_envs)
        self._made: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return len(self._envs)

    def __getitem__(self, index: Any) -> Any:
        env = self._envs[index]
        if isinstance(env, range):
            return [self[each] for each in env]
        if env not in self._made:
            self._made[env] = row_of(self.batched, env) | {"TimeLimit.truncated": False}
        return self._made[env]

    def __setitem__(self, index: int, info: dict[str, Any]) -> None:
        self._made[self._envs[index]] = info


def row_of(batched: dict[str, Any], env: int) -> dict[str, Any]:
    """``_key`` says which envs have ``key``."""
    row = {}
    for key, column in batched.items():
        is_mask = key.startswith("_") and key[1:] in batched
        if not is_mask and (f"_{key}" not in batched or batched[f"_{key}"][env]):
            row[key] = row_of(column, env) if isinstance(column, dict) else column[env] if np.ndim(column) else column
    return row
