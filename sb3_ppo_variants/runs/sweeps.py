"""Trains many runs in worker processes. A run that fails, or takes its worker down, does not stop the others."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError
from tqdm import tqdm

from sb3_ppo_variants.config import local_code
from sb3_ppo_variants.config.baselines import new_rule
from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.env_checks import completed
from sb3_ppo_variants.config.environments import env_spec
from sb3_ppo_variants.config.resolve import baseline_config
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError, RunInterrupted, missing_extra
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.folder import FolderInUse, RunFolder
from sb3_ppo_variants.runs.layout import Summary
from sb3_ppo_variants.runs.results_table import ResultsTable
from sb3_ppo_variants.runs.training import train
from sb3_ppo_variants.runs.workers import in_workers, is_orphan, worker_count


@dataclass(frozen=True)
class Outcome:
    """
    :param status: The summary's, or ``"failed"`` with an ``error``
    :param note: What else is to be known of its score
    """

    run_dir: Path
    status: str
    error: str | None = None
    note: str | None = None


TrainOne = Callable[[RunConfig, Path], Outcome | None]


def run_dir_of(config: RunConfig, root: Path) -> Path:
    return root / layout.folder_name(config.task) / layout.folder_name(config.label) / f"seed_{config['seed']}"


def bench(
    configs: Sequence[RunConfig],
    run_dir: str | os.PathLike[str],
    n_jobs: int | None = None,
    *,
    dask_scheduler: str | None = None,
    progress_bar: bool = False,
    results: str | os.PathLike[str] | None = None,
    score: str = "eval",
) -> list[Outcome]:
    """Train each config in its own folder under ``run_dir``. Finished runs are kept, and unfinished ones resumed.

    :param configs: From ``load_suite``, or any that have seeds
    :param n_jobs: Worker processes; by default, one a core
    :param dask_scheduler: The address of a Dask cluster to use instead, whose workers see ``run_dir`` at the same path
    :param results: A CSV file that gets a row as each run ends. A run that has one is not trained again, and a row
        that has a run's name but another config is refused
    :param score: For those rows: ``"eval"``, ``"train"`` or a metric, as in ``report``
    """
    with blamed_on("bench"):
        n_jobs = worker_count(n_jobs)
        runs = {run_dir_of(config, Path(run_dir).absolute()): config for config in configs}
        if len(runs) < len(configs):
            raise ValueError("two configs have the same env, name and seed")
    runs, outcomes = _completed(runs), {}
    table = (
        ResultsTable(Path(results), score, [each for each in runs.values() if each.is_complete]) if results else None
    )
    ended = []
    for path, config in runs.items():
        folder = RunFolder(path)
        if config.is_complete and (summary := folder.ended_summary(config)):
            if not folder.needs_new_score(config, summary):
                outcomes[path] = _outcome(path, summary)
                ended.append((config, summary))
        elif table and (row := table.row_of(config)):
            note = _cut_note(row.cut_episodes) if row.config else "its row, from version 0.1.0, has no config to check"
            outcomes[path] = Outcome(path, row.status, note=note)
    if table:
        table.add(ended)
    pending = {path: config for path, config in runs.items() if path not in outcomes}
    with _backend(dask_scheduler):
        # With its config in place from the start, a report can name a run that never began.
        for path, config in pending.items():
            RunFolder(path).announce(config)
        train_one = local_code.portable(partial(_train_one, None if dask_scheduler else os.getpid()), pending.values())
        with tqdm(total=len(runs), initial=len(outcomes), unit="run", disable=not progress_bar) as progress:
            for outcome in _train_all(train_one, pending, -1 if dask_scheduler else n_jobs):
                outcomes[outcome.run_dir] = outcome
                if table and outcome.status != "failed" and (summary := layout.read_summary(outcome.run_dir)):
                    table.add([(runs[outcome.run_dir], summary)])
                if outcome.error and progress_bar:
                    progress.write(f"{outcome.status}: {outcome.run_dir}: {outcome.error}")
                progress.update()
    return [outcomes[path] for path in runs]


def add_baselines(directory: str | os.PathLike[str], baselines: Sequence[str]) -> list[Outcome]:
    """Score policies that do not learn on the tasks and evaluation episodes of the runs under a directory."""
    root, wanted = Path(directory), {}
    for folder in layout.run_folders_under(root):
        config = load_config(conf_file=folder / layout.CONFIG)
        for baseline in baselines if "baseline" not in config.settings else ():
            new_rule(new := baseline_config(config, baseline))  # a rule that cannot be imported leaves no folder
            wanted[run_dir_of(new, root)] = new
    return bench([config for path, config in wanted.items() if not (path / layout.SUMMARY).exists()], root, n_jobs=1)


def _completed(runs: dict[Path, RunConfig]) -> dict[Path, RunConfig]:
    """Each with what depends on its env. The seeds of a setting share one look at that."""
    by_text: dict[str, RunConfig] = {}
    complete = {}
    for path, config in runs.items():
        if (text := repr((config.env_id, config.without("seed").settings))) not in by_text:
            env_spec(config)
            by_text[text] = config
            with suppress(ConfigError):  # an env that cannot be built fails its own runs, and not the others
                by_text[text] = completed(config)
        complete[path] = by_text[text].with_settings(seed=config["seed"])
    return complete


@contextmanager
def _backend(dask_scheduler: str | None) -> Iterator[None]:
    if dask_scheduler is None:
        yield
        return
    if not find_spec("distributed"):
        raise missing_extra("dask", "A cluster", '"dask[distributed]"')
    from distributed import Client

    with blamed_on(f"The Dask scheduler at {dask_scheduler}", errors=(OSError, ValueError)):
        client = Client(dask_scheduler, timeout=10)
    with client, joblib.parallel_config(backend="dask"):
        yield


def _train_all(train_one: TrainOne, runs: dict[Path, RunConfig], n_jobs: int) -> Iterator[Outcome]:
    pending = dict(runs)
    while pending:
        try:
            for outcome in in_workers(train_one, [(config, path) for path, config in pending.items()], n_jobs):
                if outcome:
                    del pending[outcome.run_dir]
                    yield outcome
        except TerminatedWorkerError as error:
            if len(runs) == 1:
                ((path, _),) = runs.items()
                yield _failed(path, "its worker process died", str(error))
                return
            # One of the runs under way is to blame. Each gets another try, alone.
            for path in list(pending)[:n_jobs]:
                yield from _train_all(train_one, {path: pending.pop(path)}, n_jobs)
        else:
            for path in pending:  # another command is training these
                RunFolder(path).wait_until_free()


def _train_one(command_pid: int | None, config: RunConfig, path: Path) -> Outcome | None:
    """None if another process has the run."""
    try:
        return _outcome(path, train(config, path, should_stop=lambda: is_orphan(command_pid)).summary)
    except FolderInUse:
        return None
    except RunInterrupted:
        os._exit(1)  # the command was killed: the checkpoint is saved, and nobody is left to report to
    except Exception as error:
        return _failed(path, str(error) if isinstance(error, ConfigError) else repr(error), traceback.format_exc())


def _outcome(path: Path, summary: Summary) -> Outcome:
    return Outcome(path, summary["status"], summary.get("error"), _cut_note(summary.get("cut_episodes")))


def _cut_note(count: int | None) -> str | None:
    return layout.cut_remark(count) if count else None


def _failed(path: Path, message: str, details: str) -> Outcome:
    with suppress(OSError, ConfigError):  # the failure may be a full disk, and the file may be the user's
        layout.error_file(path).write(f"{message}\n\n{details}".encode())
    return Outcome(path, "failed", message)
