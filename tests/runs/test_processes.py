"""Envs and code that must live in, or reach, other processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from sb3_ppo_variants import ConfigError, evaluate, load_config, train
from sb3_ppo_variants.runs.workers import is_orphan
from tests.helpers import ROOT, is_alive, start_command, toy_config, wait_for

pytestmark = pytest.mark.slow
SMALL = {"gym_packages": "tests.wrapped_envs", "n_timesteps": 64, "n_steps": 32, "batch_size": 32, "seed": 0}
SMALL |= {"eval_freq": 0, "eval_episodes": 1, "final_eval_episodes": 3}


def test_a_simulator_that_starts_once_a_process_is_scored_in_processes(tmp_path):
    wrappers = {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 7}}, "metrics": "poured"}
    config = load_config("Licensed-v0", vec_env="subproc", n_envs=2, env_kwargs={"once": True}, **SMALL, **wrappers)
    summary = train(config, tmp_path).summary
    usual = train(load_config("Tank-v0", n_envs=2, **SMALL, **wrappers)).summary
    for key in ("mean_reward", "train_mean_reward", "metrics"):
        assert summary[key] == pytest.approx(usual[key], rel=1e-4)
    assert len(evaluate(tmp_path, 2, baseline="tests.wrapped_envs:top_up")) == 2


def test_too_few_instances_are_found_before_any_work(tmp_path):
    with pytest.raises(ConfigError, match=r"no licence is free.*--vec-env subproc.*eval_n_envs"):
        train(load_config("Licensed-v0", env_kwargs={"most": 2}, **SMALL), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert train(load_config("Licensed-v0", env_kwargs={"most": 2}, eval_n_envs=1, **SMALL)).summary["mean_reward"] < 0


def test_processes_have_seeded_and_distinct_global_generators(tmp_path):
    config = load_config("GlobalDice-v0", vec_env="subproc", n_envs=2, learning_rate=0, **SMALL)
    summary = train(config, tmp_path).summary
    rewards = [episode.reward for episode in evaluate(tmp_path)]
    assert (len(set(rewards)), sum(rewards) / 3) == (3, pytest.approx(summary["mean_reward"]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_to_the_whole_group_leaves_a_checkpoint(number, cli):
    Path("conf.yml").write_text(toy_config(vec_env="subproc", n_envs=2, n_timesteps=10**8).to_yaml())
    process = start_command("train", "-conf", "conf.yml", "--run-dir", "run", start_new_session=True)
    log = Path("run/progress.csv")
    wait_for(lambda: log.exists() and log.read_text().count("\n") > 3, process)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, Path("run/model.zip").exists()) == (128 + number, True)
    wait_for(lambda: not any(map(is_alive, children)))


NOTEBOOK = """
import gymnasium as gym, torch
from sb3_ppo_variants import bench, load_config, train, tune
from sb3_ppo_variants.runs.layout import read_summary
from tests.toy_envs import Toy

class Act(torch.nn.Tanh): pass
class Other(torch.nn.ReLU): pass
class Halved(gym.RewardWrapper):
    def reward(self, reward): return reward / 2
def rule(observation): return int(observation[0] > 0)

for pay, entry_point in ((10, None), (1000, "__main__:Mine")):  # the cell is edited, and run again
    class Mine(Toy):
        def __init__(self, pay=pay): super().__init__(pay, noise=0)
    gym.register("Mine-v0", entry_point or Mine, max_episode_steps=5)
    small = dict(n_timesteps=64, n_steps=64, seed=0, env_wrapper=Halved, final_eval_episodes=2, eval_episodes=1)
    config = load_config("Mine-v0", policy_kwargs={"activation_fn": Act}, **small)
    outcomes = bench([config, load_config("Mine-v0", baseline="__main__:rule", **small)], f"sweep{pay}", n_jobs=2)
    scores = [read_summary(each.run_dir)["mean_reward"] for each in outcomes]
    assert scores == [train(config).summary["mean_reward"], 5 * pay], scores

space = {"policy_kwargs.activation_fn": ["__main__.Other"]}
assert len(tune(config, "study", n_trials=2, final_seeds=1, n_jobs=2, search_space=space).finalists) == 2
in_processes = [config.with_settings(vec_env="subproc", seed=seed) for seed in (0, 1)]
assert [each.error for each in bench(in_processes, "nested", n_jobs=2)] == [None, None]
"""


def test_a_notebooks_envs_and_classes_reach_the_workers(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_two_tune_commands_share_one_folder(cli):
    Path("conf.yml").write_text(toy_config(n_timesteps=128, env_kwargs={"delay": 0.002}).to_yaml())
    flags = [
        "-conf",
        "conf.yml",
        "--run-dir",
        "s",
        "--n-trials",
        4,
        "--n-jobs",
        1,
        "--final-seeds",
        2,
        "--n-finalists",
        1,
    ]
    commands = [start_command("tune", *flags) for _ in range(2)]
    first, second = (each.communicate() for each in commands)
    assert [each.returncode for each in commands] == [0, 0], (first, second)
    assert (first[0], len(pd.read_csv("s/trials.csv")), list(Path().rglob("error.txt"))) == (second[0], 4, [])


def test_a_dead_command_is_seen_without_asking_for_the_parents_id():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as command:
        assert not is_orphan(command.pid)
        command.kill()
        wait_for(lambda: is_orphan(command.pid))
