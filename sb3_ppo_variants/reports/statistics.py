"""Means and aggregates with bootstrap intervals, after Agarwal et al. 2021 (arXiv 2108.13264)."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2000


class Estimate(NamedTuple):
    """The bounds are NaN where a sample has one seed."""

    value: Any
    low: Any
    high: Any


def with_worst_for_failed(scores: Sequence[float | None], failed: Sequence[bool], sign: int) -> np.ndarray:
    """A run that failed, or has no finite score, counts as the worst of them: it neither drops out nor wins.

    :param scores: With what the failed runs had reached, which may be the worst
    :param sign: -1 if lower scores are better
    """
    known = np.array(scores, float)
    finite = np.isfinite(known)
    worst = sign * min(sign * known[finite], default=np.nan)
    return np.where(finite & ~np.array(failed, bool), known, worst)


def paired_differences(
    ours: Sequence[Mapping[str, float]], theirs: Sequence[Mapping[str, float]]
) -> dict[str, Estimate]:
    """Ours less theirs, for each name, over the pairs in which both have it."""
    differences = defaultdict(list)
    for own, other in zip(ours, theirs, strict=True):
        for name in filter(other.__contains__, own):
            differences[name].append(own[name] - other[name])
    return {name: mean(np.array(each)) for name, each in differences.items()}


def mean(scores: np.ndarray) -> Estimate:
    """Over seeds, on the last axis. NaN stands for a seed that did not get that far."""
    return _estimate([scores], np.nanmean if np.isnan(scores).any() else np.mean)


def difference(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """Between the means of two independent sets of seeds."""
    return _estimate([ours, theirs], lambda x, y, axis: x.mean(axis) - y.mean(axis))


def pooled_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean over tasks of each one's mean normalised score."""
    return _estimate(tasks, lambda *samples, axis: np.mean([sample.mean(axis) for sample in samples], axis=0))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all the tasks' normalised scores."""
    return _estimate(tasks, lambda *samples, axis: stats.trim_mean(np.concatenate(samples, axis), 0.25, axis))


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random task. A tie counts as half."""

    def statistic(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[: len(ours)], samples[len(ours) :], strict=True)
        wins = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
        return (1 + np.mean(wins, axis=0)) / 2

    return _estimate([*ours, *theirs], statistic)


def _estimate(samples: Sequence[np.ndarray], statistic: Callable[..., Any]) -> Estimate:
    """Each sample is resampled on its own, which stratifies by task."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of points that no seed reached, or on which all agree
        value = statistic(*samples, axis=-1)
        if min(sample.shape[-1] for sample in samples) < 2:
            return Estimate(value, np.nan * value, np.nan * value)
        options = {"n_resamples": RESAMPLES, "confidence_level": CONFIDENCE, "method": "percentile", "batch": 500}
        result = stats.bootstrap(samples, statistic, axis=-1, random_state=np.random.default_rng(0), **options)
    return Estimate(value, *result.confidence_interval)
