"""Auxiliary losses, noise, the averaged reference and the KL-adaptive rate."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn
from torch.distributions import kl_divergence

from sb3_ppo_variants import AuxiliaryLoss, NonFiniteError, PPOVariant, RecurrentPPOVariant, load_agent
from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.engines.eager.engine import TorchEngine
from sb3_ppo_variants.objectives.loss import Loss, Reference, Term
from sb3_ppo_variants.training.extensions.base import Extension, trainable
from sb3_ppo_variants.training.update import UpdatePlan, run_update
from tests.by_hand import WHOLE_BATCH, assert_same_weights, clip_loss, rows_of
from tests.helpers import (
    IMAGE,
    VECTOR,
    OwnBuffer,
    assert_identical,
    assert_same_training_state,
    collect,
    noise_env,
    small_model,
    update,
    weights_of,
)

ONE_STEP = WHOLE_BATCH | {"n_epochs": 1}


def gradients_of(module):
    return [parameter.grad.clone() for parameter in module.parameters()]


def test_the_q_term_has_the_stated_gradient_and_never_trains_q():
    options = {"q_assist": {"max_grad_norm": None}}
    helped, plain = (
        collect(small_model(noise_env("box"), engine="torch", **ONE_STEP, **more))
        for more in ({"extensions": options}, {})
    )
    plain.rollout_buffer = copy.deepcopy(helped.rollout_buffer)
    policy, q = copy.deepcopy(helped.policy), copy.deepcopy(helped.extensions[0].network["q"])
    obs, actions, returns = rows_of(helped.rollout_buffer, "observations", "actions", "returns")
    fit = (q(th.cat([obs, actions], 1)).flatten() - returns).square().mean()
    values = q(th.cat([obs, policy.get_distribution(obs).distribution.mean], 1))
    pull = th.autograd.grad(-0.5 * values.mean() / values.std().item(), policy.parameters(), materialize_grads=True)

    logs = update(helped)
    update(plain)
    assert max(gradient.abs().max() for gradient in pull) > 0.01
    added = [a - b for a, b in zip(gradients_of(helped.policy), gradients_of(plain.policy), strict=True)]
    th.testing.assert_close(added, list(pull), atol=1e-5, rtol=1e-3)
    th.testing.assert_close(gradients_of(helped.extensions[0].network), list(th.autograd.grad(fit, q.parameters())))
    assert logs["train/auxiliary_loss"] == pytest.approx(fit.item(), rel=1e-4)


def test_q_has_its_own_clipping_and_rate():
    options = {"q_assist": {"max_grad_norm": 1e-3, "learning_rate": 0.02}}
    model = collect(small_model(noise_env("box"), extensions=options, **ONE_STEP))
    network = model.extensions[0].network
    before = network["q"][-1].bias.item()
    update(model)
    assert nn.utils.get_total_norm(gradients_of(network)) == pytest.approx(1e-3, rel=1e-3)
    assert nn.utils.get_total_norm(gradients_of(model.policy)) > 0.1
    assert abs(network["q"][-1].bias.item() - before) == pytest.approx(0.02, rel=1e-2)  # Adam's first step is its rate


class PredictReturns(AuxiliaryLoss):
    def __init__(self, fault=None):
        self.fault = fault

    def build(self, policy):
        return nn.Linear(1, 1)

    def loss(self, batch):
        errors = (self.network(batch.values[:, None]).flatten() - batch.returns).square()
        if self.fault == "gradient":
            return errors.mean() + (0 * self.network.bias).sqrt().sum()
        return errors if self.fault == "shape" else errors.mean()


@pytest.mark.parametrize("extension", ["q_assist", PredictReturns()], ids=["built in", "own"])
def test_an_auxiliary_loss_resumes_exactly(extension, tmp_path):
    first = small_model(noise_env("box"), extensions=extension).learn(128)
    first.save(tmp_path / "model")
    resumed = PPOVariant.load(tmp_path / "model", first.env, force_reset=False).learn(128, reset_num_timesteps=False)
    unbroken = small_model(noise_env("box"), extensions=extension).learn(256)
    assert_identical(resumed, unbroken)
    th.testing.assert_close(
        resumed.extensions[0].network.state_dict(), unbroken.extensions[0].network.state_dict(), rtol=0, atol=0
    )
    assert load_agent(tmp_path / "model").predict(np.zeros(5, np.float32))[0].shape == (3,)
    assert PPOVariant.load(tmp_path / "model", extensions=None).active_engine == "fused"


def test_a_faulty_auxiliary_loss_is_named_and_changes_nothing():
    with pytest.raises(ValueError, match=r"PredictReturns.loss must return a tensor of shape \(\)"):
        small_model(extensions=PredictReturns("shape")).learn(64)
    model = small_model(extensions=PredictReturns("gradient"))
    before = weights_of(model)
    with pytest.raises(NonFiniteError, match="auxiliary network"):
        model.learn(64)
    assert np.array_equal(weights_of(model), before)
    assert model.extensions[0].network.bias.isfinite()


@pytest.mark.parametrize(
    ("observation", "kwargs"),
    [
        (spaces.Dict(a=VECTOR, b=IMAGE), {"policy": "MultiInputPolicy", "objective": "fixed_kl"}),
        (
            VECTOR,
            {"algorithm": RecurrentPPOVariant, "policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 8}},
        ),
        (VECTOR, {"use_sde": True, "policy_kwargs": {"squash_output": True}, "critic_epochs": 4}),
    ],
)
def test_q_learns_with_other_policies(observation, kwargs):
    model = small_model(noise_env("box", observation), extensions="q_assist", **kwargs)
    before = copy.deepcopy(model.extensions[0].parameters())
    assert not any(map(th.equal, before, model.learn(64).extensions[0].parameters()))


def test_gradient_noise_is_added_after_clipping(engine):
    noisy, plain = (
        collect(small_model(engine=engine, **ONE_STEP | {"max_grad_norm": 0.01}, extensions=each))
        for each in ("gradient_noise", None)
    )
    update(noisy), update(plain)
    noise = th.cat(
        [(a - b).flatten() for a, b in zip(gradients_of(noisy.policy), gradients_of(plain.policy), strict=True)]
    )
    assert noise.std() == pytest.approx(0.05, rel=0.03)
    assert abs(noise.mean()) < 0.002


def test_parameter_noise_comes_before_the_rollout_that_it_explores_with(engine):
    model = small_model(noise_env("box"), engine=engine, extensions="parameter_noise", fixed_std=1.0, **ONE_STEP)
    before = weights_of(model)
    change = weights_of(collect(model)) - before
    assert change[3:].std() == pytest.approx(0.05, rel=0.03)
    assert not change[:3].any()  # the fixed log_std
    assert update(model)["train/approx_kl"] < 1e-7


@pytest.mark.parametrize("kwargs", [{"engine": "fused"}, {"engine": "torch"}, {"rollout_buffer_class": OwnBuffer}])
def test_the_averaged_reference_written_out(kwargs):
    options = WHOLE_BATCH | {"normalize_advantage": True, "learning_rate": 1e-2, "extensions": "averaged_reference"}
    model = small_model(noise_env("box"), **options, **kwargs)
    proximal = copy.deepcopy(model.policy)
    for _ in range(2):
        update(collect(model))
        proximal.load_from_vector((proximal.parameters_to_vector() + weights_of(model)) / 2)
    policy = copy.deepcopy(collect(model).policy)
    obs, actions, behaviour, advantages, returns = rows_of(
        model.rollout_buffer, "observations", "actions", "log_probs", "advantages", "returns"
    )
    centre = proximal.evaluate_actions(obs, actions)[1].detach()
    weighted = (advantages - advantages.mean()) / advantages.std() * (centre - behaviour).exp()
    assert (centre - behaviour).abs().max() > 0.2
    for _ in range(3):
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
        policy.optimizer.zero_grad()
        (clip_loss(log_probs, centre, weighted) + 0.5 * (values.flatten() - returns).square().mean()).backward()
        policy.optimizer.step()
    update(model)
    assert_same_weights(model.policy, policy)


def test_an_average_with_tau_one_is_ordinary_ppo(engine):
    averaged = small_model(engine=engine, extensions={"averaged_reference": {"tau": 1}}).learn(192)
    assert_same_training_state(averaged, small_model(engine=engine).learn(192))


def test_the_adaptive_rate_written_out(engine):
    model = collect(
        small_model(
            noise_env("box"),
            engine=engine,
            extensions="kl_adaptive_lr",
            **WHOLE_BATCH | {"n_epochs": 10, "learning_rate": 1e-3},
        )
    )
    policy, rate, rates = copy.deepcopy(model.policy), 1e-3, []
    obs, actions, old, advantages, returns = rows_of(
        model.rollout_buffer, "observations", "actions", "log_probs", "advantages", "returns"
    )
    with th.no_grad():
        before = copy.deepcopy(policy.get_distribution(obs).distribution)
    for _ in range(10):
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
        kl = kl_divergence(before, policy.action_dist.distribution).sum(1).mean()
        rates.append(rate := rate / 1.5 if kl > 0.02 else rate * 1.5 if kl < 0.005 else rate)
        policy.optimizer.param_groups[0]["lr"] = rate
        policy.optimizer.zero_grad()
        (clip_loss(log_probs, old, advantages) + 0.5 * (values.flatten() - returns).square().mean()).backward()
        policy.optimizer.step()
    assert update(model)["train/learning_rate"] == pytest.approx(rate)
    assert rates[0] < max(rates) > rate
    assert_same_weights(model.policy, policy)


def test_reverse_kl_is_new_to_old(engine):
    model = collect(
        small_model(
            noise_env("box"),
            engine=engine,
            objective="reverse_kl",
            objective_kwargs={"kl_coef": 0.01},
            learning_rate=3e-2,
        )
    )
    (obs,) = rows_of(model.rollout_buffer, "observations")
    with th.no_grad():
        old = copy.deepcopy(model.policy.get_distribution(obs).distribution)
    logged = update(model)["train/kl"]
    with th.no_grad():
        new = model.policy.get_distribution(obs).distribution
    assert logged == pytest.approx(kl_divergence(new, old).sum(1).mean().item(), rel=1e-4)
    assert logged != pytest.approx(kl_divergence(old, new).sum(1).mean().item(), rel=1e-2)


class KLTerm(Term):
    def evaluate(self, batch, reference):
        return reference.kl, {"auxiliary_loss": reference.kl}


class StaysNear(Extension):
    def __init__(self, other):
        self.other = Reference(trainable(other))

    def terms(self):
        return [KLTerm(weight=2, reference=self.other, needs_kl=True)]


@pytest.mark.parametrize("kwargs", [{}, {"rollout_buffer_class": OwnBuffer}])
def test_terms_measure_against_different_references(kwargs):
    other = small_model(noise_env("box"), seed=1, policy_kwargs={"ortho_init": False}).policy
    model = collect(small_model(noise_env("box"), extensions=StaysNear(other), **WHOLE_BATCH, **kwargs))
    policy = copy.deepcopy(model.policy)
    obs, actions, old, advantages, returns = rows_of(
        model.rollout_buffer, "observations", "actions", "log_probs", "advantages", "returns"
    )
    with th.no_grad():
        fixed = other.get_distribution(obs).distribution
    for _ in range(3):
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
        kl = kl_divergence(fixed, policy.action_dist.distribution).sum(1).mean()
        policy.optimizer.zero_grad()
        (clip_loss(log_probs, old, advantages) + 0.5 * (values.flatten() - returns).square().mean() + 2 * kl).backward()
        policy.optimizer.step()
    assert update(model)["train/auxiliary_loss"] > 1e-3
    assert_same_weights(model.policy, policy)


def test_any_term_trains_on_a_table_without_a_rollout():
    class Likelihood(Term):
        def evaluate(self, batch, reference):
            return -batch.log_probs, {}

    model = small_model(noise_env("discrete", spaces.Discrete(4)), learning_rate=1e-2, n_epochs=10)
    observations = np.arange(64)[:, None] % 4
    table = SampleTable(observations, 3 - observations, np.zeros((4, 64), np.float32))
    plan = UpdatePlan(
        model.trainer.settings, Loss((Likelihood(),), False), 16, 1e-2, None, [], None, lambda *_: None, 0
    )
    run_update(TorchEngine(model.policy), model.policy, table, plan)
    assert model.predict(np.arange(4), deterministic=True)[0].tolist() == [3, 2, 1, 0]
