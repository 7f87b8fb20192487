"""A model cannot be parted from its normaliser."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants import PPOVariant, load_agent
from tests.helpers import NoiseEnv, small_model
from tests.preprocessing_cases import OFF_CENTRE, RAW, act, raw_env


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.fixture
def trained(path):
    model = small_model(VecNormalize(raw_env(), clip_obs=1.0, gamma=0.9)).learn(128)
    model.save(path)
    return model


def test_each_checkpoint_has_its_own_statistics(trained, path):
    at_save_time = act(trained)
    trained.learn(128).save(path.with_name("later"))
    agent = load_agent(path)
    for _ in range(2):  # acting leaves the statistics frozen
        np.testing.assert_array_equal(agent.predict(RAW, deterministic=True)[0], at_save_time)
    np.testing.assert_allclose(
        agent.predict(RAW[0].tolist(), deterministic=True)[0], at_save_time[0], 1e-4, strict=True
    )
    assert not np.allclose(load_agent(path.with_name("later")).predict(RAW, deterministic=True)[0], at_save_time)


def test_predict_keeps_sb3s_meaning(trained, path):
    models = PPOVariant.load(path, device="cpu", engine="torch"), PPO.load(path, device="cpu")
    ours, theirs = (model.predict(RAW, deterministic=True)[0] for model in models)
    np.testing.assert_array_equal(ours, theirs)


def reset_once(env):
    env.reset()
    return env


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: raw_env(n_envs=3),
        lambda: NoiseEnv(spaces.Box(-1, 1, (3,)), OFF_CENTRE),
        lambda: VecNormalize(raw_env(), gamma=0.9),
        lambda: reset_once(VecNormalize(raw_env(), gamma=0.9)),
    ],
    ids=["vector", "plain", "new normaliser", "reset normaliser"],
)
def test_load_restores_the_statistics(trained, path, make_env):
    loaded = PPOVariant.load(path, make_env())
    np.testing.assert_array_equal(act(loaded), act(trained))
    normalizer = loaded.get_vec_normalize_env()
    assert (normalizer.ret_rms.var, normalizer.gamma) == (trained.env.ret_rms.var, 0.9)
    assert not isinstance(normalizer.venv, VecNormalize)
    loaded.learn(32)
    assert normalizer.obs_rms.count > trained.env.obs_rms.count


def test_an_evaluation_normaliser_stays_frozen(trained, path):
    env = VecNormalize(raw_env(), training=False, norm_reward=False)
    np.testing.assert_array_equal(act(PPOVariant.load(path, env)), act(trained))
    assert not env.training
    assert not env.norm_reward


def test_a_normaliser_with_its_own_statistics_is_kept(trained, path):
    assert PPOVariant.load(path, trained.env).env is trained.env
    mean = trained.learn(64).env.obs_rms.mean.copy()
    with pytest.warns(UserWarning, match="differ from the model's"):
        PPOVariant.load(path, trained.env)
    np.testing.assert_array_equal(trained.env.obs_rms.mean, mean)


def test_statistics_survive_without_an_env(trained, path):
    PPOVariant.load(path).save(path)
    loaded = PPOVariant.load(path)
    loaded.set_env(raw_env())
    np.testing.assert_array_equal(act(loaded), act(trained))


def test_envs_that_do_not_fit(trained, path):
    with pytest.raises(ValueError, match="does not normalise the same observations"):
        PPOVariant.load(path, VecNormalize(raw_env(), norm_obs=False))
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        PPOVariant.load(path, raw_env(spaces.Box(0, 1, (2,))))


def test_missing_statistics_are_reported_and_can_be_joined(path):
    theirs = small_model(VecNormalize(raw_env()), algorithm=PPO).learn(64)
    theirs.save(path)
    theirs.env.save(path.with_suffix(".pkl"))
    with pytest.raises(ValueError, match="lacks the statistics"):
        load_agent(path)
    with pytest.warns(UserWarning, match="lacks the statistics"):
        PPOVariant.load(path, raw_env())
    PPOVariant.load(path, VecNormalize.load(path.with_suffix(".pkl"), raw_env())).save(path)
    agent = load_agent(path)
    agent.engine = "torch"  # SB3's own arithmetic, and so its very bits
    np.testing.assert_array_equal(agent.predict(RAW, deterministic=True)[0], act(theirs))


def test_the_best_model_of_an_eval_callback_has_its_statistics(tmp_path):
    callback = EvalCallback(VecNormalize(raw_env(), training=False), eval_freq=20, best_model_save_path=tmp_path)
    small_model(VecNormalize(raw_env())).learn(64, callback)
    restored = PPOVariant.load(tmp_path / "best_model", raw_env()).env
    np.testing.assert_array_equal(restored.obs_rms.mean, callback.eval_env.obs_rms.mean)
