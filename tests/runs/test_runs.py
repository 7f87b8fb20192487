"""One run: its folder, resuming it, and evaluating it."""

import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
import torch as th

from sb3_ppo_variants import ConfigError, PPOVariant, RunInterrupted, evaluate, load_agent, load_config, train
from sb3_ppo_variants.errors import CutEpisodesWarning
from sb3_ppo_variants.runs import evaluation
from sb3_ppo_variants.runs.folder import new_run_dir
from tests.helpers import ROOT, assert_identical, start_command, toy_config, wait_for, weights_of


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def as_file(config, folder):
    (folder / "conf.yml").write_text(config.to_yaml())
    return folder / "conf.yml"


def after_updates(n):
    answers = iter([False] * n + [True])
    return lambda: next(answers)


@pytest.mark.slow
def test_the_command_writes_a_run_that_its_config_repeats(cli):
    status, out, err = cli("train", "--env", "CartPole-v1", "-n", 2048, "--objective", "adaptive_kl", "-tb")
    folder = Path("runs/CartPole-v1/adaptive_kl_1")
    summary = summary_of(folder)
    assert status == 0
    assert "entry 'CartPole-v1'" in err
    assert "100%" in err
    assert f"Score: {summary['mean_reward']:.2f}" in out
    files = {"config.yml", "model.zip", "best_model.zip", "progress.csv", "episodes.csv", "summary.json", "tensorboard"}
    assert {path.name for path in folder.glob("[!.]*")} == files
    assert {"num_timesteps": 2048, "status": "finished"}.items() <= summary.items()
    assert {"seed", "versions", "wall_time"} <= summary.keys()
    assert pd.read_csv(folder / "progress.csv")["train/n_updates"].max() == 4 * 11  # the last update too

    assert cli("train", "--conf-file", folder / "config.yml")[0] == 0
    assert_identical(*(PPOVariant.load(f"runs/CartPole-v1/adaptive_kl_{n}/model") for n in (1, 2)))


def test_a_run_is_the_bare_api_whatever_it_evaluates_or_saves(tmp_path):
    bare = PPOVariant(
        "MlpPolicy", gym.make("tests.toy_envs:Toy-v0"), n_steps=64, batch_size=32, n_epochs=2, seed=0
    ).learn(640)
    assert_identical(train(toy_config(eval_freq=0)).model, bare)
    assert_identical(train(toy_config(eval_freq=64, eval_deterministic=False), tmp_path).model, bare)
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert episodes["timestep"].tolist() == list(range(5, 641, 5))
    assert episodes["reward"].tolist()[-100:] == pytest.approx([each["r"] for each in bare.ep_info_buffer], abs=5e-7)


@pytest.mark.parametrize("n_envs", [1, 8])
def test_evaluations_fall_after_updates_and_the_last_after_the_last(n_envs):
    summary = train(toy_config(n_envs=n_envs, n_steps=64 // n_envs, eval_freq=128)).summary
    assert [timestep for timestep, _ in summary["evaluations"]] == [128, 256, 384, 512, 640]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo_variant", "ppo", "a2c", "dqn", "trpo"])
def test_every_algo_resumes_and_scores_on_raw_observations_and_rewards(algo, tmp_path):
    extra = {"trpo": {"n_steps": 64, "batch_size": 32}, "dqn": {"buffer_size": 1000}}.get(algo, {})
    config = toy_config(
        algo=algo, normalize=True, frame_stack=2, env_kwargs={"pay": 50}, learning_rate="lin_0.01", **extra
    )
    with pytest.raises(RunInterrupted):
        train(config, tmp_path, should_stop=after_updates(4))
    run = train(config, tmp_path)
    assert run.summary["num_timesteps"] == 640
    assert run.model.get_vec_normalize_env().ret_rms.count == pytest.approx(640, abs=0.01)
    assert algo != "dqn" or run.model.replay_buffer.size() == 640
    progress = pd.read_csv(tmp_path / "progress.csv").dropna(subset="train/learning_rate")
    assert progress["train/learning_rate"].is_monotonic_decreasing
    assert progress["time/total_timesteps"].is_monotonic_increasing

    episodes, agent, env = evaluate(tmp_path), load_agent(tmp_path), gym.make("Toy-v0", pay=50)
    assert np.mean([episode.reward for episode in episodes]) == run.summary["mean_reward"] > 100
    for episode in episodes:
        observation, total = env.reset(seed=episode.seed)[0], 0
        for step in range(5):
            observation, reward, *_ = env.step(agent.predict(observation, None, step == 0, deterministic=True)[0])
            total += reward
        assert total == pytest.approx(episode.reward, abs=1e-4)


def test_the_best_model_is_picked_on_other_episodes_than_the_final_score(tmp_path):
    run = train(toy_config(learning_rate=0.3), tmp_path)
    timestep, reward = max(run.summary["evaluations"], key=lambda evaluation: evaluation[1])
    assert PPOVariant.load(tmp_path / "best_model").num_timesteps == timestep < 640
    selection = evaluate(tmp_path, 5, seed=evaluation.selection_seed(run.config), best=True)
    assert evaluation.mean_reward(selection) == reward
    assert not {episode.seed for episode in selection} & {episode.seed for episode in evaluate(tmp_path)}
    assert not np.array_equal(weights_of(load_agent(tmp_path, best=True)), weights_of(load_agent(tmp_path)))


@pytest.mark.parametrize("threshold", ["env", 4.5])
def test_stopping_at_a_reward(threshold):
    summary = train(toy_config(stop_reward=threshold, n_timesteps=50_000, eval_freq=64, learning_rate=0.01)).summary
    rewards = [reward for _, reward in summary["evaluations"]]
    assert (summary["status"], summary["num_timesteps"]) == ("stopped", summary["evaluations"][-1][0])
    assert max([0, *rewards[:-1]]) < (4.0 if threshold == "env" else threshold) <= rewards[-1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("algo", ["ppo_variant", "ppo"])
def test_a_diverged_run_keeps_the_score_that_it_had_reached(algo, cli, tmp_path):
    file = as_file(toy_config(algo=algo, env_kwargs={"fault": "nan"}), tmp_path)
    status, out, _ = cli("train", "--conf-file", file, "--run-dir", "run")
    summary = summary_of("run")
    assert (status, summary["status"], summary["evaluations"][-1]) == (1, "diverged", [256, summary["mean_reward"]])
    assert "Diverged" in out
    assert np.isfinite(weights_of(load_agent("run"))).all()


def check_continuous(folder, updates):
    progress = pd.read_csv(folder / "progress.csv")
    rollouts = progress.dropna(subset="time/iterations")
    assert rollouts["time/iterations"].tolist() == list(range(1, updates + 1))
    assert rollouts["time/total_timesteps"].tolist() == list(range(64, 64 * updates + 1, 64))
    expected_rates = [1e-3 * (1 - n / updates) for n in range(1, updates + 1)]
    assert progress["train/learning_rate"].dropna().tolist() == pytest.approx(expected_rates)
    assert pd.read_csv(folder / "episodes.csv")["timestep"].diff().dropna().between(5, 9).all()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_same_command_finishes_an_interrupted_run(number, cli, tmp_path):
    marks = tmp_path / "marks.txt"
    settings = {"env_kwargs": {"delay": 0.001}, "callback": {"tests.toy_envs.Marks": {"path": str(marks)}}}
    config = toy_config(n_timesteps=1280, learning_rate="lin_1e-3", eval_freq=500, seed=None, **settings)
    command = ["train", "--conf-file", as_file(config, tmp_path), "--run-dir", tmp_path / "run"]
    process = start_command(*command)
    wait_for(lambda: marks.exists() and "704" in marks.read_text(), process)
    process.send_signal(signal.SIGSTOP)
    status, _, err = cli(*command)
    assert (status, "in use by another process" in err) == (2, True)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)

    reached = int(marks.read_text().split()[-1])
    marks.unlink()
    assert cli(*command)[0] == 0
    assert reached - (128 if number == signal.SIGKILL else 0) <= int(marks.read_text().split()[0]) <= reached
    check_continuous(tmp_path / "run", 20)


@pytest.mark.slow
def test_the_same_command_finishes_after_a_full_disk(cli, tmp_path):
    config = toy_config(
        n_timesteps=6400, learning_rate="lin_1e-3", policy_kwargs={"net_arch": []}, save_freq=64, eval_freq=0
    )
    command = ["train", "--conf-file", as_file(config, tmp_path), "--run-dir", "run", "--no-progress"]
    with pytest.raises(RunInterrupted):
        train(config, "run", should_stop=after_updates(90))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # The log outgrows this in the middle of a row.
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/progress.csv").stat().st_size + 100, limits[1]))
    try:
        status, _, err = cli(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (status, "too large" in err) == (1, True)
    assert cli(*command)[0] == 0
    check_continuous(tmp_path / "run", 100)


@pytest.mark.slow
def test_a_finished_run_is_left_alone_or_extended(tmp_path):
    first = train(toy_config(learning_rate="lin_1e-3", objective="adaptive_kl"), tmp_path)
    before = contents(tmp_path)
    again = train(first.config, tmp_path)
    assert (again.summary, again.model, contents(tmp_path)) == (first.summary, None, before)

    assert train(first.config.with_settings(n_timesteps=1280), tmp_path).summary["num_timesteps"] == 1280
    for name in ("model.zip", "best_model.zip", "summary.json", "config.yml"):
        assert (tmp_path / "finished_at_640" / name).read_bytes() == before[tmp_path / name]
    updates = pd.read_csv(tmp_path / "progress.csv").dropna(subset="train/learning_rate").reset_index()
    assert updates["train/learning_rate"][10] == pytest.approx(1e-3 * (1 - 704 / 1280))
    assert updates["train/kl_coef"][10] == first.model.objective.kl_coef != 1


def test_a_config_that_would_train_differently_is_refused(tmp_path):
    train(toy_config(), tmp_path / "run")
    before = contents(tmp_path)
    with pytest.raises(ConfigError) as caught:
        train(toy_config(gamma=0.5, seed=1, n_timesteps=64, eval_episodes=2, frame_stack=2), tmp_path / "run")
    assert sorted(str(caught.value).splitlines()[1:]) == [
        "  frame_stack: not set there, 2 now",
        "  gamma: 0.99 there, 0.5 now",
        "  n_timesteps: 640 there, 64 now",
        "  seed: 0 there, 1 now",
    ]
    with pytest.raises(ConfigError, match="is not a run folder"):
        train(toy_config(), tmp_path)
    assert contents(tmp_path) == before
    assert train(toy_config(gamma=0.99), tmp_path / "run").model is None  # the default, spelt out


def test_commands_started_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with new_run_dir(toy_config()) as first, new_run_dir(toy_config()) as second:
        assert (first.name, second.name) == ("clip_1", "clip_2")
    assert list(tmp_path.iterdir()) == []


def test_a_table_can_go_to_a_pipe(cli):
    train(toy_config(), "run")
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE, text=True) as reader:
        assert cli("eval", "run", "--csv", "pipe")[0] == 0
        assert reader.stdout.read().startswith("policy,seed,reward,length")
    assert Path("pipe").is_fifo()


def test_the_thread_count_holds_for_the_run_only():
    seen = []
    train(toy_config(n_threads=2, n_timesteps=64), on_evaluation=lambda *_: seen.append(th.get_num_threads()))
    assert (seen, th.get_num_threads()) == ([2], 1)


def test_an_episode_without_a_time_limit_ends(monkeypatch):
    monkeypatch.setattr(evaluation, "DEFAULT_MAX_STEPS", 50)
    with pytest.warns(CutEpisodesWarning, match="after 50 steps"):
        assert 10 < train(toy_config("Endless-v0", n_timesteps=64)).summary["mean_reward"] < 51
    assert train(toy_config(n_timesteps=64, env_kwargs={"max_episode_steps": 60})).summary["cut_episodes"] == 0


def test_eval_options(cli):
    train(toy_config(), "run")

    def table(*flags):
        status, out, _ = cli("eval", "run", "--csv", "episodes.csv", *flags)
        rows = pd.read_csv("episodes.csv")
        assert (status, f"{rows['reward'].mean():.2f} +/- {rows['reward'].std(ddof=0):.2f}" in out) == (0, True)
        return rows

    twelve = table("--episodes", 12, "--seed", 7)
    assert twelve["seed"].tolist() == list(range(7, 19))
    assert table("--episodes", 1, "--seed", 18)["reward"][0] == twelve["reward"][11]
    assert table("--stochastic").equals(table("--stochastic"))
    assert not table("--stochastic").equals(table())
    assert table("--env-kwargs", "pay:1000")["reward"].mean() > 1000
    for flags, message in [
        (["nowhere"], "not a run folder"),
        (["run/model.zip", "--load-best"], "give its run folder"),
        (["run", "--episodes", 0], "episodes must be"),
        (["run", "--video", "x.avi"], "'.gif', '.mp4'"),
    ]:
        status, _, err = cli("eval", *flags)
        assert (status, message in err) == (2, True)


@pytest.mark.slow
def test_rendering_and_videos(cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    train(load_config("CartPole-v1", n_timesteps=256, seed=0, learning_rate=0), "run")
    length = evaluate("run", 1, deterministic=False)[0].length
    for name in ("a.gif", "a.mp4"):
        assert cli("eval", "run", "--episodes", 2, "--stochastic", "--video", name)[0] == 0
        frames = imageio.mimread(name, memtest=False)
        assert length / 2 < len(frames) <= length  # a GIF merges equal frames
        assert frames[0].shape[:2] == (400, 600)
    assert f"mean length {length}.0" in cli("eval", "run", "--episodes", 1, "--stochastic", "--render")[1]


@pytest.mark.slow
def test_an_atari_run(tmp_path):
    config = load_config(
        "ALE/Breakout-v5",
        n_timesteps=16,
        n_envs=1,
        n_steps=16,
        batch_size=16,
        n_epochs=1,
        seed=0,
        n_threads=1,
        eval_episodes=1,
        final_eval_episodes=1,
    )
    run = train(config, tmp_path)
    assert run.model.observation_space.shape == (4, 84, 84)
    assert pd.read_csv(tmp_path / "progress.csv")["eval/mean_ep_length"].max() > 400  # all five lives, in frames


def test_run_format_1_still_opens(tmp_path):
    """The fixture was written once, by version 0.1.0, and must never be regenerated."""
    folder = Path(shutil.copytree(ROOT / "tests" / "data" / "run_format_1", tmp_path / "run"))
    assert evaluation.mean_reward(evaluate(folder)) == pytest.approx(summary_of(folder)["mean_reward"], rel=1e-3)
    rows = (folder / "episodes.csv").read_text()
    assert (
        train(load_config(conf_file=folder / "config.yml", n_timesteps=1024), folder).summary["num_timesteps"] == 1024
    )
    assert (folder / "episodes.csv").read_text().startswith(rows)
