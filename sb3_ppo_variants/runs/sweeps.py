"""Trains many runs in worker processes. A run that fails, or takes its worker down, does not stop the others."""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import joblib
from joblib.externals.loky.process_executor import TerminatedWorkerError
from tqdm import tqdm

from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.resolve import baseline_config
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on, task_of
from sb3_ppo_variants.errors import ConfigError, RunInterrupted, missing_extra
from sb3_ppo_variants.files import write_atomically
from sb3_ppo_variants.runs import layout
from sb3_ppo_variants.runs.baselines import Baseline
from sb3_ppo_variants.runs.folder import RunFolder
from sb3_ppo_variants.runs.score_table import ScoreTable
from sb3_ppo_variants.runs.training import train
from sb3_ppo_variants.runs.workers import in_workers, is_orphan, worker_count


@dataclass(frozen=True)
class Outcome:
    """``status`` is the summary's, or ``"failed"`` with an ``error``."""

    run_dir: Path
    status: str
    error: str | None = None


def run_dir_of(config: RunConfig, root: Path) -> Path:
    return (
        root
        / layout.folder_name(task_of(config.env_id, config.settings))
        / layout.folder_name(config.label)
        / f"seed_{config['seed']}"
    )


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
    :param results: A CSV file that gets a row as each run ends. A run that has one is not trained again
    :param score: For those rows: ``"eval"``, ``"train"`` or a metric, as in ``report``
    """
    with blamed_on("bench"):
        n_jobs = worker_count(n_jobs)
        runs = {run_dir_of(config, Path(run_dir).absolute()): config for config in configs}
        if len(runs) < len(configs):
            raise ValueError("two configs have the same env, name and seed")
    table = ScoreTable(Path(results), score, list(configs)) if results else None
    outcomes = {}
    for path, config in runs.items():
        if summary := RunFolder(path).finished_summary(config):
            outcomes[path] = Outcome(path, summary["status"], summary.get("error"))
            if table:
                table.add(config, summary)
        elif table and (status := table.status_of(config)):
            outcomes[path] = Outcome(path, status)
    if table:
        table.save()
    pending = {path: config for path, config in runs.items() if path not in outcomes}
    with _backend(dask_scheduler):
        # With its config in place from the start, a report can name a run that never began.
        for path, config in pending.items():
            if not (path / layout.CONFIG).exists():
                RunFolder(path).write_config(config)
        with tqdm(total=len(runs), initial=len(outcomes), unit="run", disable=not progress_bar) as progress:
            for outcome in _train_all(pending, -1 if dask_scheduler else n_jobs, local=not dask_scheduler):
                outcomes[outcome.run_dir] = outcome
                if table and outcome.status != "failed" and (summary := layout.read_summary(outcome.run_dir)):
                    table.add(runs[outcome.run_dir], summary)
                    table.save()
                if outcome.error and progress_bar:
                    progress.write(f"{outcome.status}: {outcome.run_dir}: {outcome.error}")
                progress.update()
    return [outcomes[path] for path in runs]


def add_baselines(directory: str | os.PathLike[str], baselines: Sequence[str]) -> list[Outcome]:
    """Score policies that do not learn on the tasks and evaluation episodes of the runs under a directory."""
    root, wanted = Path(directory), {}
    for file in sorted(root.rglob(layout.CONFIG)):
        config = load_config(conf_file=file)
        for baseline in baselines if "baseline" not in config.settings and "seed" in config.settings else ():
            Baseline(new := baseline_config(config, baseline))  # a rule that cannot be imported leaves no folder
            wanted[run_dir_of(new, root)] = new
    return bench([config for path, config in wanted.items() if not (path / layout.SUMMARY).exists()], root, n_jobs=1)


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


def _train_all(runs: dict[Path, RunConfig], n_jobs: int, local: bool) -> Iterator[Outcome]:
    parent = os.getpid() if local else None
    pending = dict(runs)
    while pending:
        calls = [(config, path, parent) for path, config in pending.items()]
        try:
            for outcome in in_workers(_train_one, calls, n_jobs):
                del pending[outcome.run_dir]
                yield outcome
        except TerminatedWorkerError as error:
            if len(runs) == 1:
                ((path, _),) = runs.items()
                yield _failed(path, "its worker process died", str(error))
                return
            # One of the runs under way is to blame. Each gets another try, alone.
            for path in list(pending)[:n_jobs]:
                yield from _train_all({path: pending.pop(path)}, n_jobs, local)


def _train_one(config: RunConfig, path: Path, parent: int | None) -> Outcome:
    try:
        summary = train(config, path, should_stop=lambda: is_orphan(parent)).summary
    except RunInterrupted:
        os._exit(1)  # the command was killed: the checkpoint is saved, and nobody is left to report to
    except Exception as error:
        return _failed(path, str(error) if isinstance(error, ConfigError) else repr(error), traceback.format_exc())
    return Outcome(path, summary["status"], summary.get("error"))


def _failed(path: Path, message: str, details: str) -> Outcome:
    with suppress(OSError):  # the failure may be a full disk
        write_atomically(path / layout.ERROR, f"{message}\n\n{details}".encode())
    return Outcome(path, "failed", message)
