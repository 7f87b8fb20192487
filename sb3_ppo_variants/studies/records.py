"""Reads what a study has recorded of its trials, and ranks them.

A trial's attributes are written one at a time, so only a complete or pruned trial is sure to have them all.
"""

import math
from typing import Any

from optuna.trial import FrozenTrial, Trial, TrialState

from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig

#: Trials in these states count towards the study's total. A failed one is tried again instead.
COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)


def config_of(trial: FrozenTrial, env_id: str) -> RunConfig:
    """The trial's whole config, with its first seed."""
    return resolve_entry(env_id, trial.user_attrs["config"], f"trial {trial.number}", {}, "")


def final_score(summary: dict[str, Any]) -> float | None:
    """None for a run that failed: one that diverged, or whose metric has no value."""
    score = summary["score"]
    return score if summary["status"] != "diverged" and score is not None and math.isfinite(score) else None


def sign_of(trial: FrozenTrial) -> int:
    return -1 if trial.user_attrs["config"].get("minimize") else 1


def is_base(trial: FrozenTrial | Trial) -> bool:
    return trial.user_attrs.get("base", False)


def base_trial(trials: list[FrozenTrial]) -> FrozenTrial | None:
    """The base config's trial, if one has begun to train and has not failed."""
    begun = (trial for trial in trials if trial.state in COUNTED and "config" in trial.user_attrs)
    return next(filter(is_base, begun), None)


def reached_at(summary: dict[str, Any], sign: int) -> int:
    """The first timestep at which a run evaluated as well as it did in the end."""
    score = summary["score"]
    reached = (step for step, value in summary["evaluations"] if score is not None and sign * value >= sign * score)
    return next(reached, summary["num_timesteps"])


def ranked(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The complete trials, best first. Of two with the same score, the one that got there sooner is better."""
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0])]
    return sorted(
        complete, key=lambda trial: (-sign_of(trial) * trial.values[0], trial.user_attrs["reached_at"], trial.number)
    )


def outcome_of(trial: FrozenTrial) -> str:
    return "failed" if trial.state == TrialState.FAIL else trial.user_attrs.get("outcome", trial.state.name.lower())
