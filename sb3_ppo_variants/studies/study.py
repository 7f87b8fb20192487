"""Runs a study from its base config to its winner."""

import math
import os
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import optuna
from joblib.externals.loky.process_executor import TerminatedWorkerError
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from sb3_ppo_variants.checks import POSITIVE, check_integer, check_number
from sb3_ppo_variants.config import building, environments, local_code
from sb3_ppo_variants.config.env_checks import check_env, completed
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.files import lock_in
from sb3_ppo_variants.runs.evaluation import check_can_evaluate
from sb3_ppo_variants.runs.workers import in_workers, worker_count
from sb3_ppo_variants.studies.finalists import Finalist, retrain, verdict
from sb3_ppo_variants.studies.folder import StudyFolder
from sb3_ppo_variants.studies.plan import Plan
from sb3_ppo_variants.studies.records import base_trial, is_base, ranked
from sb3_ppo_variants.studies.space import SearchSpace, SpaceArgument
from sb3_ppo_variants.studies.storages import Location, Storage, fail_trial
from sb3_ppo_variants.studies.trials import quiet_optuna, run_next_trial
from sb3_ppo_variants.training.randomness import derived_seed

_MOST_WORKER_DEATHS = 3


@dataclass(frozen=True)
class TuningResult:
    """``finalists`` are best first, by their scores on fresh seeds. ``best`` is what ``best.yml`` holds."""

    best: RunConfig
    verdict: str
    finalists: list[Finalist]
    trials: list[FrozenTrial]


def tune(
    config: RunConfig,
    run_dir: str | os.PathLike[str],
    *,
    n_trials: int = 50,
    timeout: float | None = None,
    n_jobs: int | None = None,
    search_space: SpaceArgument = None,
    search: Collection[str] = (),
    seeds_per_trial: int = 1,
    n_evaluations: int = 5,
    pruning: bool = True,
    trial_timeout: float | None = None,
    n_finalists: int = 3,
    final_seeds: int = 5,
    storage: str | None = None,
    study_name: str | None = None,
    heartbeat: int = 10,
    n_threads: int = 1,
    progress_bar: bool = False,
) -> TuningResult:
    """Search around a base config, then retrain the best trials and the base on fresh seeds. The same call resumes.

    :param config: The base config: trial 0, the step budget, and every setting that is not searched.
        Its ``seed``, or 0, seeds the study
    :param n_trials: The study's total, across workers, machines and restarts
    :param timeout: Seconds after which this call starts no more trials. Retraining comes on top
    :param n_jobs: Worker processes; by default, one a core
    :param search_space: A YAML file, the same as a dict, or a function from an Optuna trial to config keys
    :param search: Any of ``"objective"`` and ``"value_clipping"``, to search them too
    :param n_evaluations: Evenly spaced evaluations a run, at which a trial may be pruned
    :param trial_timeout: Seconds a trial; by default ten times the base config's, and at least 60
    :param storage: A ``postgresql://`` URL for several machines; by default, a journal in ``run_dir``
    :param heartbeat: Seconds between a trial's signs of life in a database. Three missed ones mean that it is dead
    :param n_threads: Threads a run
    """
    with blamed_on("tune"):
        n_jobs = worker_count(n_jobs)
        counts = {"n_trials": n_trials, "seeds_per_trial": seeds_per_trial, "n_evaluations": n_evaluations}
        counts |= {
            "n_finalists": n_finalists,
            "final_seeds": final_seeds,
            "heartbeat": heartbeat,
            "n_threads": n_threads,
        }
        for name, count in counts.items():
            check_integer(name, count, 1)
        for name, seconds in {"timeout": timeout, "trial_timeout": trial_timeout}.items():
            if seconds is not None:
                check_number(name, seconds, POSITIVE)
    folder, seed = StudyFolder(Path(run_dir).absolute()), config.get("seed", 0)
    base = completed(config).with_settings(seed=seed, n_threads=n_threads)
    plan = Plan(
        base,
        SearchSpace.load(search_space, search, base),
        Location.of(storage, folder.path, heartbeat),
        study_name or (f"{base.env_id} {base.label}" if storage else "study"),
        n_trials,
        # Far apart, since a run's envs take the seeds that follow its own.
        trial_seeds=[seed, *(derived_seed(seed, 100 + n) for n in range(1, seeds_per_trial))],
        n_evaluations=n_evaluations,
        pruning=pruning,
        trial_timeout=trial_timeout,
        deadline=time.time() + (math.inf if timeout is None else timeout),
        command_id=secrets.token_hex(8),
        command_pid=os.getpid(),
    )
    _check_plan(plan)

    with quiet_optuna():
        with plan.location.opened() as opened:
            _Search(plan, opened, folder, n_jobs).run(progress_bar)
        # Commands that share the folder end one after another, each on the trials that there are by then.
        with lock_in(folder.path, "result"):
            with plan.location.opened() as opened, opened.turn():
                trials = plan.study_in(opened).get_trials()
            if (first := base_trial(trials)) is None:
                raise ConfigError("The time budget ended before the first trial began: raise --timeout")
            folder.write_trials(trials, base.env_id)
            folder.write_plots(trials)
            seeds = [derived_seed(seed, 1_000_000 + n) for n in range(final_seeds)]
            challengers = [trial for trial in ranked(trials) if not is_base(trial)][:n_finalists]
            finalists = retrain([first, *challengers], base, seeds, folder.finalists, n_jobs, progress_bar)
            folder.write_result(finalists)
    return TuningResult(finalists[0].config, verdict(finalists), finalists, trials)


def _check_plan(plan: Plan) -> None:
    """Find what we can of a bad config or space before anything is stored."""
    for corner in plan.space.corners():
        plan.config_for(corner)
    config = plan.config_for({})
    environments.reward_to_stop_at(config)
    building.build_callbacks(config)
    check_env(config)
    with closing(environments.build_env(config, config["n_envs"])) as env:
        building.build_model(config.with_settings(seed=None), env)
        check_can_evaluate(config, env)


class _Search:
    """The command's side of the search: it hands out work, watches the study, and clears up after its workers."""

    def __init__(self, plan: Plan, storage: Storage, folder: StudyFolder, n_jobs: int) -> None:
        self._plan, self._folder, self._n_jobs = plan, folder, n_jobs
        self._run_next_trial = local_code.portable(run_next_trial, [plan.base], plan.space.rules)
        with storage.turn():
            is_new = plan.study_name not in optuna.get_all_study_names(storage.optuna)
            folder.claim(f"{plan.location.name} {plan.study_name}", is_new)
            self._study = plan.study_in(storage)

    def run(self, progress_bar: bool) -> None:
        try:
            with tqdm(total=self._plan.n_trials, unit="trial", disable=not progress_bar) as progress:
                self._search(progress)
        except BaseException:
            self._fail_own_running_trials("its command was stopped")
            self._folder.write_trials(self._study.get_trials(), self._plan.base.env_id)
            raise

    def _search(self, progress: tqdm) -> None:
        deaths = 0
        while True:
            try:
                self._run_workers(progress)
            except TerminatedWorkerError:
                self._fail_own_running_trials("a worker process died")
                if (deaths := deaths + 1) == _MOST_WORKER_DEATHS:
                    raise
                continue
            # Trials that run elsewhere will either finish, or be found dead and need running again.
            if not self._running() or time.time() >= self._plan.deadline:
                return
            time.sleep(1)

    def _run_workers(self, progress: tqdm) -> None:
        more = True

        def calls() -> Iterator[tuple[Plan]]:
            while more:
                yield (self._plan,)

        self._show(progress)
        for ran in in_workers(self._run_next_trial, calls(), self._n_jobs, pre_dispatch="n_jobs"):
            more &= ran
            self._show(progress)

    def _running(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING])

    def _fail_own_running_trials(self, reason: str) -> None:
        for trial in self._running():
            if trial.user_attrs.get("command") == self._plan.command_id:
                fail_trial(self._study, trial.number, reason)

    def _show(self, progress: tqdm) -> None:
        done = self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
        best = "".join(f", best {trial.value:.5g} (trial {trial.number})" for trial in ranked(done)[:1])
        progress.set_postfix_str(
            f"{sum(trial.state == TrialState.PRUNED for trial in done)} pruned{best}", refresh=False
        )
        progress.update(len(done) - progress.n)
