"""One trial, in a worker: claim it, train it, and record how it went."""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import TrialState
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.errors import RunInterrupted
from sb3_ppo_variants.runs.training import train
from sb3_ppo_variants.runs.workers import is_orphan
from sb3_ppo_variants.studies.plan import Plan
from sb3_ppo_variants.studies.proposals import propose
from sb3_ppo_variants.studies.records import COUNTED, base_trial, final_score, is_base, reached_at
from sb3_ppo_variants.studies.storages import Storage, fail_trial

#: Without ``trial_timeout``, a trial may take this many times as long as the base config did, and at least a minute.
TIME_FACTOR, LEAST_SECONDS = 10, 60.0


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def run_next_trial(plan: Plan) -> bool:
    """False if there was none to run."""
    if time.time() >= plan.deadline or is_orphan(plan.command_pid):
        return False
    with quiet_optuna(), warnings.catch_warnings(), plan.location.opened() as storage, ExitStack() as alive:
        # Advice about one trial's settings is noise in a search.
        warnings.simplefilter("ignore", UserWarning)
        with storage.turn():
            claimed = _claim(plan, storage, alive)
        if claimed is None:
            return False
        trial, config = claimed
        try:
            _Attempt(plan, trial, config).run()
        except optuna.exceptions.UpdateFinishedTrialError:
            pass  # its heartbeats were missed, and another worker has taken it over
        except Exception as error:
            fail_trial(trial.study, trial.number, f"{type(error).__name__}: {error}")
            raise
    return True


def _claim(plan: Plan, storage: Storage, alive: ExitStack) -> tuple[optuna.Trial, RunConfig] | None:
    study = plan.study_in(storage)
    storage.fail_dead_trials(study)
    trials = study.get_trials(deepcopy=False)
    if sum(trial.state in COUNTED for trial in trials) >= plan.n_trials:
        return None
    if not any(trial.state == TrialState.WAITING for trial in trials):
        if (proposal := propose(trials, plan)) is None:
            return None
        study.enqueue_trial(*proposal)
    trial = study.ask()
    alive.enter_context(storage.vouching_for(study, trial.number))
    drawn = {} if is_base(trial) else plan.space.draw(trial, plan.base)
    config = plan.config_for(drawn).with_settings(seed=plan.trial_seeds[0])
    trial.set_user_attr("command", plan.command_id)
    trial.set_user_attr("config", config.as_entry())
    return trial, config


class _Attempt:
    """Trains each seed in turn. The first reports its evaluations to the pruner, and later ones their mean score."""

    def __init__(self, plan: Plan, trial: optuna.Trial, config: RunConfig) -> None:
        self._plan, self._trial, self._config = plan, trial, config
        self._started = time.monotonic()
        self._summaries: list[dict[str, Any]] = []
        self._model: BaseAlgorithm | None = None
        self._time_limit = self._find_time_limit()

    def run(self) -> None:
        try:
            outcome = self._train_seeds()
        except optuna.TrialPruned:
            outcome = "pruned"
        except RunInterrupted:
            outcome = "out of time"
        trial, summaries = self._trial, self._summaries
        steps = sum(summary["num_timesteps"] for summary in summaries) + getattr(self._model, "num_timesteps", 0)
        record = {"outcome": outcome, "steps": steps, "seconds": round(time.monotonic() - self._started, 2)}
        record |= {"seeds": self._plan.trial_seeds, "scores": [summary["score"] for summary in summaries]}
        record["cut_episodes"] = sum(summary.get("cut_episodes", 0) for summary in summaries)
        if outcome == "complete":
            record["reached_at"] = fmean(reached_at(summary, self._config.sign) for summary in summaries)
        for key, value in record.items():
            trial.set_user_attr(key, value)
        if outcome == "complete":
            trial.study.tell(trial, self._mean_score())
        else:
            # The sampler ignores a failed trial, but learns from a pruned one.
            trial.study.tell(trial, state=TrialState.PRUNED)

    def _train_seeds(self) -> str:
        for seed in self._plan.trial_seeds:
            if self._summaries:
                self._report(self._plan.n_evaluations + len(self._summaries), self._mean_score())
            run = train(
                self._config.with_settings(seed=seed),
                should_stop=self._out_of_time,
                on_start=lambda _, model: setattr(self, "_model", model),
                on_evaluation=self._on_evaluation,
            )
            self._model = None
            self._summaries.append(run.summary)
            if run.summary["status"] == "diverged":
                return "diverged"
            if final_score(run.summary) is None:
                return "no score"
        return "complete"

    def _on_evaluation(self, timestep: int, score: float) -> None:
        if math.isinf(self._time_limit):
            self._time_limit = self._find_time_limit()
        if not self._summaries:
            # By its number, since trials evaluate at slightly different timesteps.
            number = min(timestep // self._config["eval_freq"], self._plan.n_evaluations)
            self._report(number, score, may_prune=timestep < self._config["n_timesteps"])

    def _report(self, step: int, value: float, may_prune: bool = True) -> None:
        self._trial.report(value, step)
        if may_prune and not is_base(self._trial) and self._trial.should_prune():
            raise optuna.TrialPruned

    def _mean_score(self) -> float:
        return fmean(summary["score"] for summary in self._summaries)

    def _out_of_time(self) -> bool:
        if is_orphan(self._plan.command_pid):
            os._exit(1)  # the next command finds this trial dead, and runs it again
        return time.monotonic() - self._started > self._time_limit

    def _find_time_limit(self) -> float:
        if self._plan.trial_timeout is not None:
            return self._plan.trial_timeout
        base = base_trial(self._trial.study.get_trials(deepcopy=False))
        if base is None or not base.state.is_finished() or not base.user_attrs["steps"]:
            return math.inf
        # By its pace, since it may have diverged early.
        whole = self._plan.base["n_timesteps"] * len(self._plan.trial_seeds) / base.user_attrs["steps"]
        return max(LEAST_SECONDS, TIME_FACTOR * whole * base.user_attrs["seconds"])
