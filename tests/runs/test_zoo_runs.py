"""RL Zoo's folders open with all their preprocessing, also those from the days of SB3 1.x and Gym."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ppo_variants import ConfigError, PPOVariant, evaluate, export, fine_tuning_config, load_agent, train
from sb3_ppo_variants.algorithms import sb3_1
from tests.helpers import IMAGE, ROOT, VECTOR, NoiseEnv, noise_env, small_model
from tests.preprocessing_cases import Doubled, episode_actions, frozen

gym.register("ZooVector-v0", lambda: NoiseEnv(spaces.Box(-1, 1, (3,)), VECTOR))
gym.register("ZooImage-v0", lambda: NoiseEnv(spaces.Box(-1, 1, (3,)), IMAGE))
STACK = "{stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 2}}"


@pytest.fixture
def old_run(tmp_path):
    """Written by SB3 1.0, Gym 0.18 and Python 3.8, with a normaliser, a frame stack, a shared layer and lambdas."""
    return Path(shutil.copytree(ROOT / "tests/data/zoo_run_sb3_1.0", tmp_path / "old"))


def first_actions(onnx_file, observations):
    session = onnxruntime.InferenceSession(onnx_file)
    blank = {x.name: np.zeros([len(observations), *x.shape[1:]], observations.dtype) for x in session.get_inputs()}
    return session.run(None, blank | {"observation": observations})[0]


def test_a_run_of_sb3_1_acts_as_it_did_then(old_run):
    observations, expected = map(np.float32, json.loads((old_run / "observations_and_actions.json").read_text()))
    agent = load_agent(old_run)
    np.testing.assert_allclose(agent.predict(observations, deterministic=True)[0], expected, atol=1e-6)
    np.testing.assert_allclose(first_actions(export(old_run).path, observations), expected, atol=1e-6)
    assert agent.action_space.sample() in spaces.Box(-1, 1, (1,))
    assert evaluate(old_run, 1)[0].length > 0

    train(fine_tuning_config(old_run, learning_rate=0, n_timesteps=64, eval_freq=0), old_run.with_name("new"))
    tuned = PPOVariant.load(old_run.with_name("new") / "model")
    th.testing.assert_close(tuned.policy.state_dict(), agent.policy.state_dict(), check_device=False)


def test_an_extractor_that_sb3_1_listed_once_is_the_actors_and_the_critics():
    weights = small_model(noise_env(observation=IMAGE), "CnnPolicy", PPO).policy.state_dict()
    old = {name: tensor for name, tensor in weights.items() if not name.startswith(("pi_", "vf_"))}
    assert len(old) < len(weights)
    th.testing.assert_close(sb3_1.upgrade_weights(old), weights)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
def test_gyms_other_spaces_become_gymnasiums(space):
    old = pickle.loads(pickle.dumps(space))
    state = vars(old)
    state["shape"], state["np_random"] = state.pop("_shape"), np.random.RandomState(0)
    state.pop("start", None)
    loaded = sb3_1.unpickle(pickle.dumps(old, 2).replace(b"cgymnasium.", b"cgym."))
    assert (type(loaded), loaded) == (type(space), space)
    assert loaded.sample() in space


def test_a_run_whose_env_is_gone_is_served_and_says_how_to_score_it(tmp_path):
    zoo_run(tmp_path, "Pendulum-v1", "normalize: true", VecNormalize)
    (tmp_path / "Pendulum-v1/args.yml").write_text("algo: ppo\nenv: Pendulum-v0\nseed: 1\n")
    assert load_agent(tmp_path).predict(np.zeros(3))[0].shape == (1,)
    assert export(tmp_path).inputs == {"observation": "float32 (batch, 3)"}
    with pytest.raises(ConfigError, match=r"Did you mean 'Pendulum-v1'.*args\.yml"):
        evaluate(tmp_path, 1)


def test_a_damaged_normaliser_is_named(old_run):
    next(old_run.rglob("vecnormalize.pkl")).write_bytes(b"")
    with pytest.raises(ConfigError, match=r"vecnormalize\.pkl is damaged"):
        evaluate(old_run, 1)


@pytest.mark.parametrize(
    ("env_id", "entry", "wrap"),
    [
        ("ZooVector-v0", "frame_stack: 3", lambda env: VecFrameStack(env, 3)),
        ("ZooImage-v0", "", lambda env: env),
        ("ZooImage-v0", "frame_stack: 4", lambda env: VecFrameStack(env, 4)),
        ("ZooVector-v0", f"vec_env_wrapper: [{STACK}]", lambda env: VecFrameStack(env, 2)),
        (
            "ZooVector-v0",
            f"vec_env_wrapper: [{STACK}]\nnormalize: true",
            lambda env: VecNormalize(VecFrameStack(env, 2)),
        ),
    ],
)
def test_agent_and_export_take_the_envs_own_observations(env_id, entry, wrap, tmp_path):
    model = zoo_run(tmp_path, env_id, entry, wrap)
    expected = episode_actions(model, frozen(model.env))
    agent, env = load_agent(tmp_path), make_vec_env(env_id, 2)
    np.testing.assert_allclose(episode_actions(agent, env), expected, atol=1e-6)
    exported = export(tmp_path)
    env.seed(5)
    np.testing.assert_allclose(first_actions(exported.path, env.reset()), expected[0], atol=1e-6)
    assert exported.left_out == []


def test_a_wrapper_that_cannot_be_rebuilt_is_evaluated_but_not_exported(tmp_path):
    entry = f"vec_env_wrapper: [{STACK}, tests.preprocessing_cases.Doubled]"
    model = zoo_run(tmp_path, "ZooVector-v0", entry, lambda env: Doubled(VecFrameStack(env, 2)))
    env = Doubled(VecFrameStack(make_vec_env("ZooVector-v0", seed=3), 2))
    observations, total, dones = env.reset(), 0, [False]
    while not dones[0]:
        observations, rewards, dones, _ = env.step(model.predict(observations, deterministic=True)[0])
        total += rewards[0]
    assert evaluate(tmp_path, 1, seed=3)[0].reward == pytest.approx(total, abs=1e-5)
    with pytest.raises(ConfigError, match="Doubled, which cannot be rebuilt"):
        export(tmp_path)


def zoo_run(folder, env_id, entry, wrap):
    """SB3's PPO, saved as the Zoo lays it out."""
    (inner := folder / env_id).mkdir()
    (inner / "args.yml").write_text(f"algo: ppo\nenv: {env_id}\nseed: 1\n")
    (inner / "config.yml").write_text(f"policy: MlpPolicy\n{entry}\n")
    model = small_model(wrap(make_vec_env(env_id, 2)), algorithm=PPO).learn(64)
    model.save(folder / f"{env_id}.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(inner / "vecnormalize.pkl")
    return model
