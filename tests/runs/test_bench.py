"""Suites, in real worker processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster

from sb3_ppo_variants import bench, load_suite, train
from tests.helpers import is_alive, start_command, wait_for

SUITE = """
envs: [Toy-v0]
seeds: 2
hyperparams: {gym_packages: tests.toy_envs, n_timesteps: 640, n_steps: 64, batch_size: 32, n_epochs: 2}
settings:
  clip:
  ../KL = 1: {objective: fixed_kl, objective_kwargs: {kl_coef: 1}}
"""


def suite(text=SUITE):
    Path("suite.yml").write_text(text)
    return "suite.yml"


def summaries():
    return {path.parent: json.loads(path.read_text()) for path in Path("runs").rglob("summary.json")}


def check_equal_to_lone_runs(outcomes, configs):
    for outcome, config in zip(outcomes, configs, strict=True):
        stored = json.loads((outcome.run_dir / "summary.json").read_text())
        assert stored["evaluations"] == train(config).summary["evaluations"]


@pytest.mark.slow
def test_a_sweep_resumes_takes_more_seeds_and_refuses_a_changed_setting(cli):
    assert cli("bench", suite(), "--n-jobs", 2)[:2] == (
        0,
        "4 finished. To compare them: ppo-variants report runs/suite\n",
    )
    first = summaries()
    assert all(path.parents[1] == Path("runs/suite/Toy-v0") for path in first)
    configs = load_suite("suite.yml", seeds=3)
    check_equal_to_lone_runs(bench(configs, "runs/suite", n_jobs=1), configs)
    assert (len(summaries()), first.items() <= summaries().items()) == (6, True)

    status, _, err = cli("bench", suite(SUITE.replace("kl_coef: 1", "kl_coef: 2")), "--seeds", 4)
    assert (status, "objective_kwargs" in err, len(list(Path("runs").rglob("config.yml")))) == (2, True, 6)


@pytest.mark.slow
def test_failures_do_not_stop_the_others(cli):
    faults = "".join(f"  {fault}: {{env_kwargs: {{fault: {fault}}}}}\n" for fault in ("exit", "raise", "nan"))
    status, out, _ = cli("bench", suite(SUITE.replace("  clip:\n", faults)), "--seeds", 1, "--n-jobs", 2)
    assert (status, "2 failed, 1 diverged, 1 finished" in out) == (1, True)
    report = cli("report", "runs/suite")[1]
    # The timestep varies: a run may be resumed after its neighbour has taken the workers down.
    for words in ("worker process died", "the simulator broke", "infinite reward at timestep"):
        assert words in out
        assert words in report


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_killed_sweep_leaves_no_worker_and_resumes(number, cli):
    slow = SUITE.replace("n_epochs: 2", "n_epochs: 2, eval_freq: 0, env_kwargs: {delay: 0.001}")
    process = start_command("bench", suite(slow), "--n-jobs", 2)
    wait_for(lambda: len(list(Path("runs").rglob("model.zip"))) >= 2, process)
    workers = [child for child in psutil.Process(process.pid).children() if "LokyProcess" in " ".join(child.cmdline())]
    process.send_signal(number)
    assert process.wait() != 0
    assert len(workers) == 2
    wait_for(lambda: not any(map(is_alive, workers)))
    assert len(summaries()) < 4
    assert cli("bench", "suite.yml", "--n-jobs", 1)[1].startswith("4 finished")


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_runs(cli):
    configs = load_suite(suite())
    with LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        outcomes = bench(configs, "runs", dask_scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks >= 4
    check_equal_to_lone_runs(outcomes, configs)


def test_the_shipped_suite_and_relative_config_files(cli):
    assert len(cli("bench", "classic", "--dry-run")[1].splitlines()) == 3 * 3 * 5
    Path("folder").mkdir()
    Path("folder/conf.yml").write_text("default: {gamma: 0.5}")
    Path("folder/suite.yml").write_text(
        "envs: CartPole-v1\nseeds: [7]\nconf_file: conf.yml\nsettings: {a: {}, b: {algo: a2c}}"
    )
    assert [(config["gamma"], config["seed"]) for config in load_suite("folder/suite.yml")] == [(0.5, 7), (0.99, 7)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "Did you mean 'seeds'?"),
        ("seeds: 2", "seeds: [1, 1]", "must differ"),
        ("seeds: 2", "seeds: 1e9", "100000"),
        ("[Toy-v0]", "[]", "a list of env ids"),
        ("[Toy-v0]", "[Toy-v0, Toi-v0]", "Did you mean 'Toy-v0'?"),
        ("objective:", "objectve:", "setting '../KL = 1', key 'objectve'"),
        ("  clip:", "  clip: {seed: 1}", "under 'seeds'"),
    ],
)
def test_a_bad_suite_starts_nothing(old, new, message, cli):
    status, _, err = cli("bench", suite(SUITE.replace(old, new)))
    assert (status, message in err, Path("runs").exists()) == (2, True, False)


@pytest.mark.slow
def test_an_env_that_cannot_be_built_fails_its_own_runs_until_it_is_mended(cli):
    Path("late.py").write_text(
        "import gymnasium as gym\nfrom tests.toy_envs import Toy\n"
        "gym.register('Late-v0', lambda: open('data.txt').close() or Toy(), max_episode_steps=5)"
    )
    command = ("bench", suite(SUITE.replace("[Toy-v0]", "[Toy-v0, 'late:Late-v0']")), "--seeds", 1, "--n-jobs", 1)
    assert "2 finished, 2 failed" in cli(*command)[1]
    assert "data.txt" in cli("report", "runs")[1]
    Path("data.txt").touch()
    assert ("4 finished" in cli(*command)[1], list(Path().rglob("error.txt"))) == (True, [])


@pytest.mark.slow
def test_an_idle_worker_ends_with_its_command():
    code = "import os; from sb3_ppo_variants.runs.workers import in_workers\n"
    code += "print(*set(in_workers(os.getpid, [()] * 4, 2)), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
        workers = [psutil.Process(int(pid)) for pid in command.stdout.readline().split()]
        command.kill()
    assert workers
    wait_for(lambda: not any(map(is_alive, workers)))
