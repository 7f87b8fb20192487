"""One real use of each dependency and extra. `make test-oldest` runs these with the lowest versions that we allow."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import sqlalchemy
from distributed import LocalCluster
from stable_baselines3.common.env_util import make_vec_env
from threadpoolctl import threadpool_info

from sb3_ppo_variants import PPOVariant, bench, evaluate, export, load_agent, load_config, report, train
from tests.helpers import ROOT

pytestmark = pytest.mark.slow
DATA = ROOT / "tests" / "data"
BRIEF = {"n_timesteps": 64, "n_envs": 1, "n_steps": 64, "batch_size": 32, "n_epochs": 1, "final_eval_episodes": 1}


def test_a_stored_model_opens():
    file = DATA / "model_format_1.zip"
    agent = load_agent(file)
    assert agent.predict(agent.observation_space.sample())[0] in agent.action_space
    assert PPOVariant.load(file).num_timesteps > 0


def test_a_stored_run_is_scored_exported_and_reported(tmp_path):
    folder = Path(shutil.copytree(DATA / "run_format_1", tmp_path / "run"))
    assert evaluate(folder, 1)[0].length > 0
    assert export(folder).path.stat().st_size > 0
    assert len(report(folder).comparison.runs) == 1


def test_a_study_in_a_database_with_its_plots(cli):
    flags = ["--env", "CartPole-v1", "-n", 256, "--n-trials", 4, "--n-jobs", 1, "--seed", 0]
    Path("space.yml").write_text("learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}")
    status, _, err = cli("tune", *flags, "--search-space", "space.yml", "--storage", "sqlite:///s.db", "--run-dir", "s")
    assert status == 0, err
    assert {file.name for file in Path("s").rglob("*.png")} >= {"history.png", "slices.png", "importance.png"}
    with closing(sqlite3.connect("s.db")) as database:
        assert database.execute("select count(*) from trials").fetchone() == (4,)


def test_the_postgresql_driver_loads():
    assert sqlalchemy.create_engine("postgresql+psycopg://").dialect.driver == "psycopg"


def test_a_sweep_on_a_dask_cluster(tmp_path):
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        bench([load_config("CartPole-v1", seed=0, **BRIEF)], tmp_path, dask_scheduler=cluster.scheduler_address)
    assert len(list(tmp_path.rglob("model.zip"))) == 1


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_videos_have_their_frames(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train(load_config("CartPole-v1", seed=0, **BRIEF), tmp_path / "run")
    (episode,) = evaluate(tmp_path / "run", 1, video=(video := tmp_path / f"video{suffix}"))
    assert episode.length / 2 < len(imageio.mimread(video, memtest=False)) <= episode.length  # a GIF merges equal ones


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        ("Hopper-v5", {}),
        ("PongNoFrameskip-v4", {"env_kwargs": {"max_num_frames_per_episode": 200}}),
        ("CartPole-v1", {"policy": "MlpLstmPolicy"}),
    ],
)
def test_simulators_and_sb3_contrib_train(env_id, settings, tmp_path):
    run = train(load_config(env_id, seed=0, eval_freq=0, **BRIEF, **settings), tmp_path)
    assert np.isfinite(run.summary["mean_reward"])


def test_the_fused_engine_with_tensorboard_and_the_progress_bar(tmp_path):
    model = PPOVariant(
        "MlpPolicy", make_vec_env("Pendulum-v1"), n_steps=64, engine="fused", tensorboard_log=str(tmp_path)
    )
    model.learn(128, progress_bar=True)
    assert len(list(tmp_path.rglob("events.*"))) == 1
    # The kernels' threads can be set only if their BLAS is found.
    assert any("scipy" in Path(pool["filepath"]).parent.name for pool in threadpool_info())
