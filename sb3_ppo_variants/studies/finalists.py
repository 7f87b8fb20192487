"""Retrains the best few trials and the base config on fresh seeds: a search's best score is partly luck."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from optuna.trial import FrozenTrial

from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.reports import statistics
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.sweeps import bench
from sb3_ppo_variants.studies.records import config_of, is_base, reached_at


@dataclass(frozen=True)
class Finalist:
    trial: int
    is_base: bool
    config: RunConfig  # with the trial's first seed
    search_score: float | None
    scores: list[float]  # one for each fresh seed
    estimate: statistics.Estimate
    reached_at: float

    @property
    def name(self) -> str:
        return f"trial {self.trial}" + (" (base)" if self.is_base else "")


def retrain(
    chosen: list[FrozenTrial], env_id: str, seeds: list[int], folder: Path, n_jobs: int, progress_bar: bool
) -> list[Finalist]:
    """Best first. A tie goes to the one that got there sooner, and then to the base config."""
    configs = {trial.number: config_of(trial, env_id) for trial in chosen}
    runs = [config.with_settings(name=f"trial_{n}", seed=seed) for n, config in configs.items() for seed in seeds]
    summaries = []
    for outcome in bench(runs, folder, n_jobs, progress_bar=progress_bar):
        if (summary := layout.read_summary(outcome.run_dir)) is None:
            raise RuntimeError(f"Retraining failed in {outcome.run_dir}: {outcome.error}")
        summaries.append(summary)
    sign = runs[0].sign
    all_scores = statistics.with_worst_for_missing([summary["score"] for summary in summaries], sign)
    finalists = []
    for index, trial in enumerate(chosen):
        place = slice(index * len(seeds), (index + 1) * len(seeds))
        own, scores = summaries[place], all_scores[place].tolist()
        search_score = trial.value if trial.user_attrs.get("outcome") == "complete" else None
        estimate, soon = statistics.mean(np.array(scores)), fmean(reached_at(summary, sign) for summary in own)
        finalists.append(
            Finalist(trial.number, is_base(trial), configs[trial.number], search_score, scores, estimate, soon)
        )
    return sorted(finalists, key=lambda each: (-sign * each.estimate.value, each.reached_at, not each.is_base))
