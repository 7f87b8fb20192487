"""Decides what the next trial is: the base config, a failed trial again, or something new from the sampler."""

import copy
import json
import warnings
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_ppo_variants.studies.plan import Plan
from sb3_ppo_variants.studies.records import COUNTED, base_trial, ranked, sign_of
from sb3_ppo_variants.training.randomness import derived_seed

Proposal = tuple[dict[str, Any], dict[str, Any]]  # parameters and user attributes

MAX_ATTEMPTS = 3
_STARTUP_TRIALS = 10
# After this many draws of configs that have been tried, the space counts as exhausted.
_MOST_DRAWS = 300


def propose(trials: list[FrozenTrial], plan: Plan) -> Proposal | None:
    if base_trial(trials) is None:
        return {}, {"base": True}
    retried = {trial.user_attrs.get("retry_of") for trial in trials}
    for trial in trials:
        attempt = trial.user_attrs.get("attempt", 1)
        # As enqueued: a trial that died as it began has drawn only some of them.
        params = trial.system_attrs.get("fixed_params")
        if trial.state == TrialState.FAIL and params and trial.number not in retried and attempt < MAX_ATTEMPTS:
            return params, {"retry_of": trial.number, "attempt": attempt + 1}
    return _new_parameters(trials, plan)


def _new_parameters(trials: list[FrozenTrial], plan: Plan) -> Proposal | None:
    """Draw in a scratch study, so that a repeated config never enters the real one."""
    tried = {_fingerprint(trial.user_attrs["config"]) for trial in trials if "config" in trial.user_attrs}
    # Seeded by the trial's number, so that neither workers nor restarts draw the same start-up trials.
    seed = derived_seed(plan.trial_seeds[0], len(trials))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_STARTUP_TRIALS, multivariate=True, group=True, constant_liar=True, seed=seed
        )
    scratch = optuna.create_study(direction=plan.direction, sampler=sampler)
    scratch.add_trials(_as_lessons(trials))
    for _ in range(_MOST_DRAWS):
        trial = scratch.ask()
        config = plan.config_for(plan.space.draw(trial, plan.base)).with_settings(seed=plan.trial_seeds[0])
        if _fingerprint(config.as_entry()) not in tried:
            return trial.params, {}
        if scratch.sampler is sampler:
            scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    return None


def _as_lessons(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """The trials as the sampler should see them. TPE uses only their order."""
    places = {trial.number: place for place, trial in enumerate(ranked(trials))}
    lessons = []
    for trial in trials:
        if trial.state in COUNTED and trial.params:
            lesson = copy.copy(trial)
            lesson.user_attrs, lesson.system_attrs = {}, {}
            if trial.number in places:
                lesson.values = [-sign_of(trial) * places[trial.number]]
            elif trial.user_attrs.get("outcome") in ("diverged", "no score", "out of time"):
                lesson.intermediate_values = {}  # ranks it last, however well it began
            lessons.append(lesson)
    return lessons


def _fingerprint(entry: dict[str, Any]) -> str:
    return json.dumps(entry, sort_keys=True)
