"""Studies in real worker processes: totals, kills, and PostgreSQL."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil
import pytest

from sb3_ppo_variants import tune
from tests.helpers import is_alive, start_command, toy_config, wait_for

pytestmark = pytest.mark.slow

PASSWORD = "s3cret-Pa55"


def command(n_trials, n_jobs, delay=0.0):
    config = toy_config(n_timesteps=320, eval_episodes=1, final_eval_episodes=2, env_kwargs={"delay": delay})
    callback = {"tests.toy_envs.Marks": {"path": str(Path("marks").absolute())}}
    Path("conf.yml").write_text(config.with_settings(callback=[callback]).to_yaml())
    Path("space.yml").write_text("learning_rate: {low: 1e-4, high: 1e-2, log: true}")
    flags = f"--n-trials {n_trials} --n-jobs {n_jobs} --n-finalists 1 --final-seeds 1 --pruner none --run-dir study"
    return ["tune", "--conf-file", "conf.yml", "--search-space", "space.yml", *flags.split()]


def rollouts_started():
    return len(Path("marks").read_text().split()) if Path("marks").exists() else 0


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "LokyProcess" in " ".join(child.cmdline())]


def check_finished(n_trials, folder="study"):
    table = pd.read_csv(f"{folder}/trials.csv")
    complete, failed = table[table["outcome"] == "complete"], table[table["outcome"] != "complete"]
    assert len(complete) == complete["learning_rate"].nunique(dropna=False) == n_trials
    assert set(failed["outcome"]) <= {"failed"}
    assert failed["error"].notna().all()
    assert failed["learning_rate"].dropna().isin(complete["learning_rate"]).all()  # each was run again
    return table


def test_four_workers_on_a_new_study_share_the_total(cli):
    assert cli(*command(10, 4, delay=0.003))[0] == 0
    assert len(check_finished(10)) == 10
    entries = [json.loads(line) for line in Path("study/study.log").read_text().splitlines()]
    running = Counter()
    peak = 0
    for entry in entries:
        if "state" in entry and "trial_id" in entry:
            running[entry["trial_id"]] = entry["state"] == 0
            peak = max(peak, sum(running.values()))
    assert peak >= 2


def test_a_killed_worker_is_replaced(cli):
    process = start_command(*command(6, 2, delay=0.002))
    wait_for(lambda: rollouts_started() >= 13, process)
    workers = workers_of(process)
    assert len(workers) == 2
    workers[0].kill()
    process.communicate()
    assert process.returncode == 0
    assert "a worker process died" in set(check_finished(6)["error"])


@pytest.mark.parametrize("how", ["kill all", "kill the command", "interrupt"])
def test_the_same_command_finishes_a_stopped_study(how, cli):
    process = start_command(*command(6, 2, delay=0.002), start_new_session=True)
    wait_for(lambda: rollouts_started() >= 13, process)
    workers = workers_of(process)
    if how == "kill the command":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL if how == "kill all" else signal.SIGINT)
    assert process.wait() != 0
    wait_for(lambda: not any(map(is_alive, workers)))
    before = Path("study/study.log").read_bytes()
    assert cli(*command(6, 1, delay=0.002))[0] == 0
    table = check_finished(6)
    assert 6 < len(table) <= 8
    assert Path("study/study.log").read_bytes().startswith(before)


@pytest.mark.parametrize("storage", [None, "sqlite"])
def test_open_files_and_threads_stay_level(storage, tmp_path):
    def counts_after(n_trials):
        options = {"n_jobs": 1, "final_seeds": 1, "n_finalists": 1, "storage": storage and f"sqlite:///{tmp_path}/a.db"}
        tune(
            toy_config(n_timesteps=128),
            tmp_path,
            n_trials=n_trials,
            search_space={"gamma": {"low": 0, "high": 1}},
            **options,
        )
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    (files, threads), (later_files, later_threads) = counts_after(3), counts_after(15)
    assert (later_files <= files, later_threads <= threads) == (True, True)


@pytest.fixture
def postgres():
    """A real server on loopback, with a password."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(PASSWORD)

        def run(program, *arguments):
            program = Path(initdb).resolve().with_name(program)
            subprocess.run(
                [program, "-D", "data", *arguments], cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL
            )

        run("initdb", "--username=tuner", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F", "-l", "log", "start")
        try:
            yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def test_postgresql_with_two_commands_a_kill_and_a_password(postgres, cli):
    arguments = [*command(6, 1, delay=0.004), "--storage", postgres, "--heartbeat", 1]
    killed = start_command(*arguments)
    wait_for(lambda: rollouts_started() >= 7, killed)
    killed.kill()
    printed = list(killed.communicate())

    other = start_command(*arguments, "--run-dir", "elsewhere")
    status, *output = cli(*arguments)
    printed += [*output, *other.communicate()]
    assert (status, other.returncode) == (0, 0)
    for folder in ("study", "elsewhere"):
        assert check_finished(6, folder)["error"].dropna().tolist() == ["its heartbeats stopped"]

    for url in (
        postgres.replace("tuner", "nobody"),
        postgres + PASSWORD,
        postgres.replace("@", "@x@"),
        postgres[4:],
        postgres.replace(":s3", "::s3").replace("127.0.0.1:", "127.0.0.1:x"),
    ):
        status, *output = cli(*command(6, 1), "--storage", url)
        assert status == 2
        printed += output
    stored = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(PASSWORD in text for text in printed)
    assert not any(PASSWORD.encode() in content for content in stored)
