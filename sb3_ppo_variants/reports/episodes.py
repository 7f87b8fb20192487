"""Compares policies that have played the same evaluation episodes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sb3_ppo_variants.reports import statistics
from sb3_ppo_variants.runs.evaluation import Episode
from sb3_ppo_variants.runs.tables import write_csv


def paired_differences(ours: Sequence[Episode], theirs: Sequence[Episode]) -> dict[str, statistics.Estimate]:
    """Ours less theirs, in the reward and in each metric, over the episodes in which both have it."""
    differences = defaultdict(list)
    for own, other in zip(ours, theirs, strict=True):
        differences["reward"].append(own.reward - other.reward)
        for name in filter(other.metrics.__contains__, own.metrics):
            differences[name].append(own.metrics[name] - other.metrics[name])
    return {name: statistics.mean(np.array(each)) for name, each in differences.items()}


def write_episodes(path: Path, played: Mapping[str, Sequence[Episode]]) -> None:
    """:param played: By the policy's name"""
    names = list(dict.fromkeys(name for episodes in played.values() for each in episodes for name in each.metrics))
    rows = ([who, *each[:3], *map(each.metrics.get, names)] for who, episodes in played.items() for each in episodes)
    write_csv(path, ["policy", "seed", "reward", "length", *names], rows)
