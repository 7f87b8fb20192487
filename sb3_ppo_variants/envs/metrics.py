"""Reduces named ``info`` values to one number an episode."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import gymnasium as gym

REDUCTIONS: dict[str, Callable[[list[float]], float]] = {"last": lambda values: values[-1], "mean": fmean, "sum": sum}


class EpisodeMetrics(gym.Wrapper):
    """Adds each metric to the ``Monitor``'s record of an episode. Steps that lack a key do not count towards it."""

    def __init__(self, env: gym.Env, metrics: Mapping[str, str]) -> None:
        super().__init__(env)
        self._metrics = metrics
        self._values: dict[str, list[float]] = {name: [] for name in metrics}

    def step(self, action: Any) -> Any:
        step = self.env.step(action)
        info = step[4]
        for name, values in self._values.items():
            if name in info:
                values.append(_as_number(name, info[name]))
        if "episode" in info:
            for name, values in self._values.items():
                if values:
                    info["episode"][name] = REDUCTIONS[self._metrics[name]](values)
                    values.clear()
        return step


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The metric info[{name!r}] must be one number, got {value!r}") from error
