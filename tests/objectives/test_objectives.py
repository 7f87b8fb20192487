"""The objectives as a model uses them."""

import copy
import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import distributions as td
from torch import nn

from sb3_ppo_variants import Objective, PPOVariant
from sb3_ppo_variants.objectives import AdaptiveKL, Clip, FixedKL
from tests.helpers import (
    ACTION_SPACES,
    IMAGE,
    OBJECTIVES,
    VECTOR,
    OwnBuffer,
    assert_same_training_state,
    collect,
    logs_of,
    noise_env,
    small_model,
    update,
    weights_of,
)


@pytest.mark.parametrize(
    ("options", "reading", "expected"),
    [({}, 0.016, 2), ({}, 0.006, 0.5), ({}, 0.01, 1), ({"band": 2}, 0.016, 1), ({"factor": 1.5}, 0.016, 1.5)],
)
def test_adaptation_follows_the_paper(options, reading, expected):
    objective = AdaptiveKL(**options)
    objective.after_update(reading)
    assert objective.kl_coef == expected


def test_beta_stops_at_its_ceiling_with_one_warning():
    objective = AdaptiveKL()
    with pytest.warns(UserWarning, match="Lower learning_rate, or raise desired_kl") as caught:
        [objective.after_update(5.0) for _ in range(2000)]
    assert len(caught) == 1
    assert objective.kl_coef == 1e4
    assert objective.loss(th.ones(1), th.ones(1), th.tensor([5.0])).isfinite()


def test_beta_rests_on_its_floor_and_is_above_one_after_fourteen_high_readings():
    objective = AdaptiveKL()
    for _ in range(2000):
        objective.after_update(0.0)
    assert objective.kl_coef == 1e-4
    for _ in range(14):
        objective.after_update(1.0)
    assert objective.kl_coef > 1


def test_beta_zero_leaves_an_infinite_kl_out():
    assert FixedKL(0).loss(th.ones(1), th.ones(1), th.tensor([math.inf])).item() == -1


@pytest.mark.parametrize("batch_size", [64, 2])
def test_beta_changes_once_an_update(engine, batch_size):
    options = {"desired_kl": 1e-9}
    model = small_model(engine=engine, objective="adaptive_kl", objective_kwargs=options, batch_size=batch_size)
    assert (logs_of(model.learn(64))["train/kl_coef"], model.objective.kl_coef) == (1, 2)


@pytest.mark.parametrize("action", ACTION_SPACES)
def test_the_penalty_holds_the_policy_back(engine, action):
    def kl_after(kl_coef, learning_rate):
        kwargs = {"objective_kwargs": {"kl_coef": kl_coef}, "learning_rate": learning_rate, "n_epochs": 10}
        return logs_of(small_model(noise_env(action), engine=engine, objective="fixed_kl", **kwargs).learn(64))[
            "train/kl"
        ]

    assert kl_after(100, learning_rate=0) == 0
    assert 0 < kl_after(100, 1e-3) < kl_after(0, 1e-3) / 5


class BetaDistribution(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = td.Beta(1 + mean_actions.exp(), 1 + log_std.exp())
        return self


class BetaPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule):
        self.action_dist = BetaDistribution(2)
        super()._build(lr_schedule)


class FreshDistributionPolicy(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return DiagGaussianDistribution(3).proba_distribution(self.action_net(latent_pi).tanh(), self.log_std)


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))

    def forward(self, observations):
        return self.layers(observations)


NOISY = {"policy_kwargs": {"features_extractor_class": NoisyExtractor}}
MODELS = {
    **{action: (action, VECTOR, {}) for action in ACTION_SPACES},
    "gsde": ("box", VECTOR, {"use_sde": True}),
    "squashed": ("box", VECTOR, {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
    "cnn": ("discrete", IMAGE, {"policy": "CnnPolicy"}),
    "dict": ("box", spaces.Dict(a=VECTOR, b=IMAGE), {"policy": "MultiInputPolicy"}),
    "beta": (spaces.Box(0, 1, (2,)), VECTOR, {"policy": BetaPolicy}),
    "fresh distribution": ("box", VECTOR, {"policy": FreshDistributionPolicy}),
    "batch norm": ("discrete", VECTOR, NOISY),
    "own buffer": ("discrete", VECTOR, {"rollout_buffer_class": OwnBuffer, **NOISY}),
}


@pytest.mark.parametrize("case", MODELS)
def test_the_logged_kl_is_the_rollouts_mean_under_the_final_weights(case):
    action, observation, kwargs = MODELS[case]
    model, old = (small_model(noise_env(action, observation), objective="adaptive_kl", **kwargs) for _ in range(2))
    old.policy.load_state_dict(model.policy.state_dict())
    logged = update(collect(model))["train/kl"]

    observations = next(model.rollout_buffer.get()).observations
    with th.no_grad():
        p, q = (m.policy.eval().get_distribution(observations).distribution for m in (old, model))
        pairs = zip(p, q, strict=True) if isinstance(p, list) else [(p, q)]
        expected = sum(td.kl_divergence(*pair).sum().item() for pair in pairs) / 64
    assert expected > 1e-6
    assert logged == pytest.approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("action", ["box", "multi_discrete"])
def test_the_kl_update_matches_one_written_with_torch_distributions(engine, action):
    kwargs = {"objective": "fixed_kl", "batch_size": 64, "n_epochs": 5, "learning_rate": 3e-3}
    model = collect(small_model(noise_env(action), engine=engine, **kwargs))
    plain = small_model(noise_env(action), **kwargs)
    data = next(copy.deepcopy(model.rollout_buffer).get())
    advantages = (data.advantages - data.advantages.mean()) / (data.advantages.std() + 1e-8)
    with th.no_grad():
        old = plain.policy.get_distribution(data.observations).distribution
    for _ in range(5):
        values, log_prob, _ = plain.policy.evaluate_actions(data.observations, data.actions)
        new = plain.policy.action_dist.distribution
        kl = td.kl_divergence(old, new).sum(1) if action == "box" else sum(map(td.kl_divergence, old, new))
        gain = (log_prob - data.old_log_prob).exp() * advantages - 3 * kl
        plain.policy.optimizer.zero_grad()
        (0.5 * (values.flatten() - data.returns).square().mean() - gain.mean()).backward()
        nn.utils.clip_grad_norm_(plain.policy.parameters(), 0.5)
        plain.policy.optimizer.step()
    update(model)
    assert_same_training_state(model, plain)


def test_a_custom_buffer_gets_the_same_kl_update():
    stock, custom = (
        small_model(objective="fixed_kl", engine="torch", rollout_buffer_class=cls, learning_rate=3e-3).learn(64)
        for cls in (RolloutBuffer, OwnBuffer)
    )
    assert_same_training_state(custom, stock)


def test_a_policy_that_hides_its_distribution_is_refused_under_kl():
    class Hidden(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            latent_pi, latent_vf = self.mlp_extractor(obs)
            distribution = td.Categorical(logits=self.action_net(latent_pi) / 2)
            return self.value_net(latent_vf), distribution.log_prob(actions), distribution.entropy()

    assert small_model(policy=Hidden).learn(64).num_timesteps == 64
    with pytest.raises(ValueError, match="Override get_distribution"):
        small_model(policy=Hidden, objective="fixed_kl").learn(64)


class OwnPenalty(Objective):
    needs_kl = True

    def loss(self, ratio, advantage, kl):
        return 3 * kl - ratio * advantage


class OwnClip(Clip):
    def loss(self, ratio, advantage, kl):
        return -th.min(ratio * advantage, ratio.clamp(1 - self.clip_range, 1 + self.clip_range) * advantage)


@pytest.mark.parametrize(("objective", "name"), [(OwnPenalty(), "fixed_kl"), (OwnClip(), "clip")])
def test_a_users_objective_runs_on_the_torch_engine(objective, name):
    kwargs = {"learning_rate": 3e-3, "clip_range": 0.05}
    own = small_model(objective=objective, **kwargs).learn(128)
    assert own.active_engine == "torch"
    assert_same_training_state(own, small_model(objective=name, engine="torch", **kwargs).learn(128))


def test_a_loss_of_the_wrong_shape_is_refused():
    class Averaged(Objective):
        def loss(self, ratio, advantage, kl):
            return -(ratio * advantage).mean()

    with pytest.raises(ValueError, match="one value a sample"):
        small_model(objective=Averaged()).learn(64)


def test_models_built_from_one_objective_do_not_share_beta():
    objective = AdaptiveKL()
    first, second = (PPOVariant("MlpPolicy", noise_env(), n_steps=32, objective=objective) for _ in range(2))
    assert first.learn(64).objective.kl_coef != 1
    assert second.objective.kl_coef == 1


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_last_minibatch_of_one(engine, objective):
    with pytest.warns(UserWarning, match="truncated mini-batch of size 1"):
        model = small_model(noise_env(n_envs=1), engine=engine, objective=objective, n_steps=65, batch_size=64)
    before = weights_of(model)
    assert 0 < np.abs(weights_of(model.learn(65)) - before).max() < 1


@pytest.mark.slow
def test_heavy_value_clipping_is_logged_and_warned_of_once(engine):
    kwargs = {"n_steps": 1024, "batch_size": 64, "n_epochs": 10, "engine": engine, "clip_range_vf": 0.2}
    model = small_model(make_vec_env("Pendulum-v1"), **kwargs)
    with pytest.warns(UserWarning, match="normalise rewards with VecNormalize") as caught:
        model.learn(2048)
    assert len(caught) == 1
    assert logs_of(model)["train/value_clip_fraction"] > 0.5
    small_model(VecNormalize(make_vec_env("Pendulum-v1")), **kwargs).learn(1024)  # a warning would be an error here
