"""Retrains the best few trials and the base config on fresh seeds: a search's best score is partly luck."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from optuna.trial import FrozenTrial

from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.reports import statistics
from sb3_ppo_variants.reports.text import with_interval
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.sweeps import bench
from sb3_ppo_variants.studies.records import config_of, final_score, is_base, reached_at


@dataclass(frozen=True)
class Finalist:
    """
    :param config: With the trial's first seed
    :param scores: One for each fresh seed. A run that failed has the worst score of any finalist's run
    :param failures: How many of its runs diverged, or ended without a score
    :param cut_episodes: How many of those runs' evaluation episodes were cut at ``eval_max_steps``
    """

    trial: int
    is_base: bool
    config: RunConfig
    search_score: float | None
    scores: list[float]
    estimate: statistics.Estimate
    reached_at: float
    failures: int
    cut_episodes: int

    @property
    def name(self) -> str:
        return f"trial {self.trial}" + (" (base)" if self.is_base else "")

    @property
    def remarks(self) -> list[str]:
        failed = [f"{self.failures} of {len(self.scores)} runs diverged or had no score"] if self.failures else []
        return failed + [layout.cut_remark(self.cut_episodes)] * bool(self.cut_episodes)


def retrain(
    chosen: list[FrozenTrial], base: RunConfig, seeds: list[int], folder: Path, n_jobs: int, progress_bar: bool
) -> list[Finalist]:
    """Best first: the fewest failures, then the best mean. A tie goes to whichever got there sooner, or the base."""
    configs = {trial.number: config_of(trial, base.env_id) for trial in chosen}
    runs = [
        config.with_settings(name=f"trial_{number}", task=base.task, seed=seed)
        for number, config in configs.items()
        for seed in seeds
    ]
    summaries = []
    for outcome in bench(runs, folder, n_jobs, progress_bar=progress_bar):
        if (summary := layout.read_summary(outcome.run_dir)) is None:
            raise RuntimeError(f"Retraining failed in {outcome.run_dir}: {outcome.error}")
        summaries.append(summary)
    failed = [final_score(summary) is None for summary in summaries]
    all_scores = statistics.with_worst_for_failed([summary["score"] for summary in summaries], failed, base.sign)
    finalists = []
    for index, trial in enumerate(chosen):
        own = slice(index * len(seeds), (index + 1) * len(seeds))
        finalist = Finalist(
            trial.number,
            is_base(trial),
            configs[trial.number],
            search_score=trial.value if trial.user_attrs.get("outcome") == "complete" else None,
            scores=all_scores[own].tolist(),
            estimate=statistics.mean(all_scores[own]),
            reached_at=fmean(reached_at(summary, base.sign) for summary in summaries[own]),
            failures=sum(failed[own]),
            cut_episodes=sum(summary.get("cut_episodes", 0) for summary in summaries[own]),
        )
        finalists.append(finalist)
    return sorted(finalists, key=lambda each: _rank(each, base.sign))


def _rank(finalist: Finalist, sign: int) -> tuple[float, ...]:
    if finalist.failures == len(finalist.scores):
        return math.inf, not finalist.is_base
    return finalist.failures, -sign * finalist.estimate.value, finalist.reached_at, not finalist.is_base


def verdict(finalists: list[Finalist]) -> str:
    remarks = [f" {each.name.capitalize()}: {remark}." for each in finalists for remark in each.remarks]
    return _comparison(finalists[0], next(each for each in finalists if each.is_base)) + "".join(remarks)


def _comparison(winner: Finalist, base: Finalist) -> str:
    if winner.failures == len(winner.scores):
        return "There is no winner, since every run on a fresh seed failed. best.yml is the base config."
    score = f"{with_interval(winner.estimate)} on {len(winner.scores)} fresh seeds"
    if winner is base:
        return f"Nothing beat the base config, which scores {score}."
    if winner.failures < base.failures:
        return f"Trial {winner.trial} scores {score}, and fails less often than the base config."
    if winner.estimate.value == base.estimate.value:
        return f"Trial {winner.trial} scores {score}, as the base config does, but gets there sooner."
    gain = statistics.mean(winner.config.sign * np.subtract(winner.scores, base.scores))
    doubt = "" if gain.low > 0 else ", which may be chance"
    return f"Trial {winner.trial} scores {score}. Its gain over the base config is {with_interval(gain)}{doubt}."
