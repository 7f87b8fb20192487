"""Bad input is refused, by the constructor and by ``load``, with the value and the valid choices."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants import PPOVariant
from sb3_ppo_variants.objectives import Clip
from tests.helpers import VECTOR, NoiseEnv, logs_of, noise_env, small_model


def adaptive(**options):
    return {"objective": "adaptive_kl", "objective_kwargs": options}


BAD = [
    ({"objective": "adaptive-kl"}, r"'adaptive-kl'. Did you mean 'adaptive_kl'\? Valid choices: 'clip', 'fixed_kl'"),
    ({"objective": Clip}, "an instance of an Objective subclass, got <class"),
    ({"objective_kwargs": {"kl_coef": 1}}, "'clip': 'kl_coef'.* belongs to objective='fixed_kl' or 'adaptive_kl'"),
    ({"objective_kwargs": [1]}, r"must be a dict or None, got \[1\]"),
    ({"objective": Clip(), "objective_kwargs": {"kl_coef": 1}}, "cannot apply to an objective object"),
    ({"objective": "fixed_kl", "objective_kwargs": {"kl_coef": -1}}, ">= 0 or a schedule, got -1"),
    (adaptive(target_kl=0.1), "'target_kl'.*Valid choices: 'kl_coef', 'desired_kl'"),
    (adaptive(desired_kl=0), "desired_kl must be a finite number > 0, got 0"),
    (adaptive(kl_coef=0), r"in \[0.0001, 10000\], got 0"),
    (adaptive(kl_coef=lambda _: 1), "kl_coef .* got <function"),
    (adaptive(band=0.5), "band .* >= 1, got 0.5"),
    (adaptive(factor=1), "factor .* > 1, got 1"),
    (adaptive(min_kl_coef=1, max_kl_coef=0.5), "max_kl_coef .* got 0.5"),
    ({"vf_clip_mode": "min"}, "'min'.* Valid choices: 'clamp', 'max'"),
    ({"engine": "numba"}, "'numba'.* Valid choices: 'auto', 'torch', 'fused'"),
    ({"learning_rate": -0.1}, "learning_rate .* got -0.1"),
    ({"learning_rate": "3e-4"}, "learning_rate .* got '3e-4'"),
    ({"clip_range": -0.2}, "clip_range .* got -0.2"),
    ({"clip_range_vf": 0}, "clip_range_vf .* > 0 .* got 0. None is valid"),
    ({"ent_coef": float("nan")}, "ent_coef .* got nan"),
    ({"gamma": 1.5}, r"gamma must be a number in \[0, 1\], got 1.5"),
    ({"gae_lambda": -1}, "gae_lambda .* got -1"),
    ({"vf_coef": -1}, "vf_coef .* got -1"),
    ({"max_grad_norm": 0}, "max_grad_norm .* > 0, got 0"),
    ({"target_kl": -1}, "target_kl .* got -1"),
    ({"n_steps": 0}, "n_steps must be an integer >= 1, got 0"),
    ({"n_epochs": 2.5}, "n_epochs .* got 2.5"),
    ({"batch_size": 1}, "normalize_advantage=False, got batch_size=1"),
    ({"normalize_advantage": "False"}, "True or False, got 'False'"),
    ({"seed": -1}, "seed .* got -1"),
]


@pytest.fixture(scope="module")
def saved():
    file = io.BytesIO()
    small_model().save(file)
    return file


@pytest.mark.parametrize(("kwargs", "message"), BAD)
def test_bad_values(kwargs, message, saved):
    with pytest.raises(ValueError, match=message):
        small_model(**kwargs)
    with pytest.raises(ValueError, match=message):
        PPOVariant.load(saved, noise_env(), **kwargs)


def test_a_misspelt_override(saved):
    with pytest.raises(ValueError, match=r"'learning_rte'. Did you mean 'learning_rate'\?"):
        PPOVariant.load(saved, learning_rte=1e-3)
    with pytest.raises(ValueError, match=r"custom_objects: 'learning_rte'. Did you mean 'learning_rate'\?"):
        PPOVariant.load(saved, custom_objects={"learning_rte": 1e-3})


def test_keywords_that_scripts_pass_to_load(saved):
    wider = spaces.Box(-9, 9, (5,))
    keywords = {"policy": "MlpPolicy", "n_envs": 1, "observation_space": wider, "lr_schedule": lambda _: 0.125}
    model = PPOVariant.load(saved, noise_env(observation=wider, n_envs=4), **keywords).learn(128)
    assert (model.n_envs, model.policy.observation_space, logs_of(model)["train/learning_rate"]) == (4, wider, 0.125)
    with pytest.warns(UserWarning, match="reset_num_timesteps has no effect in load: pass it to learn"):
        PPOVariant.load(saved, reset_num_timesteps=False)
    with pytest.raises(ValueError, match="has the policy ActorCriticPolicy, not policy='MlpTanhPolicy'"):
        PPOVariant.load(saved, policy="MlpTanhPolicy")


def test_an_unused_value_clip_mode_is_named():
    with pytest.warns(UserWarning, match="vf_clip_mode='max' has no effect without clip_range_vf"):
        small_model(vf_clip_mode="max")


@pytest.mark.parametrize(
    ("action", "observation", "message"),
    [
        (spaces.Discrete(3, start=-1), VECTOR, "action space .* does not start at 0"),
        (spaces.MultiDiscrete([[2], [2]]), VECTOR, r"(?s)action space .* has the shape \(2, 1\)"),
        (spaces.MultiBinary([2, 2]), VECTOR, r"action space .* has the shape \(2, 2\)"),
        (spaces.Tuple([VECTOR]), VECTOR, "action space must be a Box"),
        ("box", spaces.Discrete(300, start=1), "observation space .* does not start at 0"),
        ("box", spaces.Dict(a=spaces.MultiDiscrete([2], start=[1])), "observation space .* does not start at 0"),
        ("box", spaces.MultiDiscrete([[2, 3], [3, 4]]), "(?s)observation space .* is not a vector"),
        ("box", spaces.Box(0, 1, (0,)), "observation space .* is empty"),
        ("box", spaces.Tuple([VECTOR]), "observation space .* is not a Box"),
    ],
)
def test_spaces_that_the_policy_cannot_take(action, observation, message):
    policy = "MultiInputPolicy" if isinstance(observation, spaces.Dict) else "MlpPolicy"
    with pytest.raises(ValueError, match=message):
        small_model(noise_env(action, observation), policy)


def test_spaces_that_this_policy_or_engine_cannot_take():
    for policy, observation in [("MlpTanhPolicy", spaces.Dict(a=VECTOR)), ("MultiInputPolicy", VECTOR)]:
        with pytest.raises(ValueError, match="the MultiInput policies are for Dict spaces"):
            small_model(noise_env("box", observation), policy)
    with pytest.raises(ValueError, match=r"(?s)observation space Text.* is not a Box"):
        small_model(NoiseEnv(observation_space=spaces.Text(4)))
    scalars = noise_env(observation=spaces.Box(0, 1, ()))
    assert small_model(scalars).learn(64).active_engine == "fused"
    with pytest.raises(ValueError, match="has no axis"):
        small_model(scalars, engine="torch")


def test_a_policy_with_its_own_preprocessing_takes_what_it_likes():
    class FromOne(ActorCriticPolicy):
        def extract_features(self, obs, *args):
            return super().extract_features(obs - 1, *args)

        def predict_values(self, obs):
            return super().predict_values(obs - 1)

    assert small_model(noise_env("box", spaces.Discrete(3, start=1)), FromOne).learn(64).num_timesteps == 64


@pytest.mark.parametrize(
    ("net_arch", "message"),
    [
        ({"pi": [4], "qf": [4]}, "net_arch key 'qf'.*'pi', 'vf'"),
        ([{"shared": [4]}], "net_arch key 'shared'"),
        ([8, {"pi": [4], "vf": [4]}], "net_arch must be a list of widths"),
    ],
)
def test_what_sb3_would_drop_from_net_arch(net_arch, message):
    with pytest.raises(ValueError, match=message):
        small_model(policy_kwargs={"net_arch": net_arch})


def test_numpy_scalars_are_numbers(tmp_path):
    model = small_model(learning_rate=np.float32(0.5), n_steps=np.int64(8), **adaptive(kl_coef=np.float32(2)))
    model.learn(16).save(tmp_path / "model")
    assert PPOVariant.load(tmp_path / "model").lr_schedule(1) == 0.5


def test_learning_needs_an_env_and_a_number(saved):
    with pytest.raises(ValueError, match="pass env to load"):
        PPOVariant.load(saved).learn(64)
    with pytest.raises(ValueError, match=r"total_timesteps .* got '1e5'"):
        small_model().learn("1e5")
    with pytest.raises(ValueError, match=r"total_budget .* got 0"):
        small_model().learn(64, total_budget=0)
