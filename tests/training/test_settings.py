"""However a setting is changed, it reaches all that depends on it."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants import MaskablePPOVariant, PPOVariant, RecurrentPPOVariant, load_agent
from sb3_ppo_variants.training.settings import RULES
from tests.helpers import IMAGE, Calls, NoiseEnv, assert_identical, logs_of, noise_env, small_model, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:.*clipped")

# For each setting, a value that changes the run, and what else that takes.
CHANGES = {
    "learning_rate": (LinearSchedule(1e-2, 1e-3, 1), {}),
    "n_steps": (16, {}),
    "batch_size": (None, {}),
    "n_epochs": (1, {}),
    "gamma": (0.5, {}),
    "gae_lambda": (0.2, {}),
    "clip_range": (0.001, {}),
    "clip_range_vf": (0.001, {}),
    "normalize_advantage": (False, {}),
    "ent_coef": (0.1, {}),
    "vf_coef": (2, {}),
    "max_grad_norm": (None, {}),
    "sde_sample_freq": (4, {"use_sde": True}),
    "target_kl": (1e-6, {}),
    "vf_clip_mode": ("max", {"clip_range_vf": 0.001}),
    "engine": ("torch", {}),
    "critic_learning_rate": (1e-2, {}),
    "critic_epochs": (1, {}),
    "recompute_advantage": ("gae", {}),
    "standardize_returns": (True, {}),
    "fixed_std": (0.3, {}),
    "extensions": ("gradient_noise", {}),
    "objective": ("spo", {}),
}


def run(assigned=None, **given):
    model = small_model(noise_env("box"), **given)
    for name, value in (assigned or {}).items():
        setattr(model, name, value)
    return model.learn(128)


def test_each_setting_is_an_argument_and_is_tested_here():
    assert RULES.keys() - CHANGES.keys() == {"seed", "use_sde"}
    for algorithm in (PPOVariant, RecurrentPPOVariant, MaskablePPOVariant):
        missing = RULES.keys() - inspect.signature(algorithm).parameters.keys()
        assert missing == ({"use_sde", "sde_sample_freq"} if algorithm is MaskablePPOVariant else set())


@pytest.mark.parametrize("name", CHANGES)
def test_assigning_a_setting_is_the_same_as_giving_it(name):
    value, others = CHANGES[name]
    assigned = run({name: value}, **others)
    assert_identical(assigned, run(**{name: value}, **others))
    assert not np.array_equal(weights_of(assigned), weights_of(run(**others)))


def test_a_callback_assigns_the_rollouts_settings_as_it_starts(engine):
    def assign(callback):
        callback.model.gamma, callback.model.gae_lambda, callback.model.learning_rate = 0.5, 0.2, 1e-2

    given = small_model(engine=engine, gamma=0.5, gae_lambda=0.2, learning_rate=1e-2).learn(128)
    assert_identical(small_model(engine=engine).learn(128, Calls(on_rollout_start=assign)), given)


def test_sb3s_own_ways_keep_working():
    model = small_model(noise_env("box"))
    model.lr_schedule, model.rollout_buffer.gae_lambda, model.ent_coef = lambda _: 1e-2, 0.2, 0.1
    assert_identical(model.learn(128), run(learning_rate=1e-2, gae_lambda=0.2, ent_coef=0.1))
    model.learning_rate = 1e-3
    model.lr_schedule = lambda _: model.learning_rate / 2
    assert logs_of(model.learn(64))["train/learning_rate"] == 5e-4


def test_an_assigned_seed_starts_new_streams():
    reseeded = small_model(noise_env("box"))
    reseeded.set_random_seed(7)
    assert_identical(run({"seed": 7}), reseeded.learn(128))


def test_a_recurrent_model_takes_another_rollout_length():
    def build(**kwargs):
        return small_model(None, "MlpLstmPolicy", RecurrentPPOVariant, policy_kwargs={"lstm_hidden_size": 4}, **kwargs)

    model = build()
    model.n_steps = 48
    assert_identical(model.learn(96), build(n_steps=48).learn(96))


def test_a_fixed_std_can_be_freed():
    assert run({"fixed_std": None}, fixed_std=1.0).policy.log_std.abs().min() > 0


def test_an_assigned_rate_restarts_the_adaptive_one():
    adaptive = {"extensions": "kl_adaptive_lr"}
    assert_identical(run({"learning_rate": 2e-5}, **adaptive), run(learning_rate=2e-5, **adaptive))


def test_extensions_that_stay_keep_their_state():
    model = run(extensions="kl_adaptive_lr")
    rate = model.extensions[0].rate
    model.extensions = [*model.extensions, "q_assist"]
    assert model.extensions[0].rate == rate != 3e-4
    assert logs_of(model.learn(64))["train/auxiliary_loss"] > 0


def test_a_normaliser_with_the_models_discount_follows_it(tmp_path):
    following, own = (small_model(VecNormalize(noise_env(), gamma=gamma)) for gamma in (0.99, 0.8))
    for model in (following, own):
        model.gamma = 0.5
    assert (following.learn(64).env.gamma, own.learn(64).env.gamma) == (0.5, 0.8)
    following.save(tmp_path / "model")
    assert PPOVariant.load(tmp_path / "model", noise_env(), gamma=0.9).env.gamma == 0.9


def test_narrower_action_bounds_hold_in_training_and_after_it(engine, tmp_path):
    received = []
    env = gym.wrappers.TransformAction(NoiseEnv(spaces.Box(-1, 1, (1,))), lambda a: received.append(a) or a, None)
    model, observations = small_model(env, engine=engine), np.zeros((50, 5), np.float32)
    assert np.abs(model.predict(observations)[0]).max() == 1
    model.action_space = spaces.Box(-0.125, 0.125, (1,))
    model.learn(32).save(tmp_path / "model")
    for actions in (received, model.predict(observations)[0], load_agent(tmp_path / "model").predict(observations)[0]):
        assert np.abs(actions).max() == 0.125


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gamma", 2, r"gamma must be a number in \[0, 1\]"),
        ("learning_rate", "fast", "learning_rate must be"),
        ("batch_size", 1, "batch_size and n_steps"),
        ("use_sde", True, "use_sde=True needs a policy that was built with it"),
        ("fixed_std", 0.5, "fixed_std cannot combine with the action space"),
        ("critic_epochs", 2, "critic_epochs cannot combine with shared layers"),
    ],
)
def test_an_assigned_value_is_checked_before_it_is_used(name, value, message):
    model = small_model(noise_env(observation=IMAGE), "CnnPolicy", policy_kwargs={"ortho_init": False})
    with pytest.raises(ValueError, match=message):
        setattr(model, name, value) or model.learn(64)
    assert model.num_timesteps == 0
