"""The fused engine serves only what it computes exactly, and follows what users do to a model."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.nn.utils import parametrizations

from sb3_ppo_variants import PPOVariant
from tests.helpers import (
    Calls,
    NoiseEnv,
    OwnBuffer,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    noise_env,
    small_model,
    update,
    weights_of,
)


class OwnPolicy(ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"policy": OwnPolicy}, "OwnPolicy"),
        ({"rollout_buffer_class": OwnBuffer}, "OwnBuffer"),
        ({"use_sde": True, "policy_kwargs": {"squash_output": True}}, "squashes"),
        ({"policy_kwargs": {"activation_fn": nn.Softplus}}, "Softplus"),
        ({"policy_kwargs": {"activation_fn": lambda: nn.GELU("tanh")}}, "approximate"),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "SGD"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
    ],
)
def test_other_models_go_to_the_torch_engine_with_a_reason(kwargs, reason, capsys):
    assert small_model(noise_env("box"), verbose=1, **kwargs).learn(64).active_engine == "torch"
    (announcement,) = [line for line in capsys.readouterr().out.splitlines() if "engine" in line]
    assert reason in announcement
    with pytest.raises(ValueError, match=reason):
        small_model(noise_env("box"), engine="fused", **kwargs)


def new_optimizer(policy, parameters=None):
    policy.optimizer = th.optim.Adam(parameters or policy.parameters(), eps=1e-5)


def tie_layers(policy):
    policy.mlp_extractor.value_net[0] = policy.mlp_extractor.policy_net[0]
    new_optimizer(policy)


def override_method(policy):
    evaluate = policy.evaluate_actions
    policy.evaluate_actions = lambda observations, actions: evaluate(2 * observations, actions)


def remove_bias(policy):
    policy.value_net.bias = None
    new_optimizer(policy)


def widen_critic(policy):
    th.manual_seed(0)
    policy.mlp_extractor.value_net = nn.Sequential(nn.Linear(5, 80), nn.ReLU())
    policy.value_net = nn.Linear(80, 1)
    new_optimizer(policy)


def transpose_in_place(policy):
    weight = policy.mlp_extractor.policy_net[2].weight
    weight.data = weight.data.T


def swap_layers(policy):
    a, b = policy.mlp_extractor.policy_net[2].weight, policy.mlp_extractor.value_net[2].weight
    a.data, b.data = b.data, a.data


def rebind_moments(policy):
    for state in policy.optimizer.state.values():
        state["exp_avg"].data = 3 * state["exp_avg"]


EDITS = {
    "frozen": ("torch", lambda p: p.action_net.requires_grad_(False)),
    "forward hook": ("torch", lambda p: p.value_net.register_forward_hook(lambda _, __, output: 2 * output)),
    "gradient hook": ("torch", lambda p: p.value_net.weight.register_hook(lambda gradient: -gradient)),
    "step hook": ("torch", lambda p: p.optimizer.register_step_pre_hook(lambda *_: p.log_std.grad.__setitem__(0, 0))),
    "method": ("torch", override_method),
    "tied": ("torch", tie_layers),
    "no bias": ("torch", remove_bias),
    "extra layer": ("torch", lambda p: p.mlp_extractor.policy_net.append(nn.Tanh())),
    "weight norm": ("torch", lambda p: (parametrizations.weight_norm(p.value_net), new_optimizer(p))),
    "some parameters": ("torch", lambda p: new_optimizer(p, list(p.value_net.parameters()))),
    "two groups": ("torch", lambda p: new_optimizer(p, [{"params": [x]} for x in p.parameters()])),
    "uneven steps": ("torch", lambda p: p.optimizer.state.pop(p.log_std)),
    "new optimizer": ("fused", new_optimizer),
    "cleared optimizer": ("fused", lambda p: p.optimizer.state.clear()),
    "rebound moments": ("fused", rebind_moments),
    "betas": ("fused", lambda p: p.optimizer.param_groups[0].update(betas=(0.3, 0.8))),
    "vector": ("fused", lambda p: p.load_from_vector(0.9 * p.parameters_to_vector())),
    "transposed": ("fused", transpose_in_place),
    "swapped": ("fused", swap_layers),
    "activation": ("fused", lambda p: p.mlp_extractor.value_net.__setitem__(1, nn.SiLU())),
    "new layers": ("fused", widen_critic),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_updates_has_the_effect_that_it_has_in_sb3(name):
    expected_engine, edit = EDITS[name]
    theirs, ours = collect(small_model(noise_env("box"), algorithm=PPO)), small_model(noise_env("box"))
    copy_rollout(theirs, ours)
    assert ours.active_engine == "fused"
    for model in (theirs, ours):
        update(model)
        edit(model.policy)
        update(model)
    assert ours.active_engine == expected_engine
    assert_same_training_state(ours, theirs)


def test_a_patched_class_is_noticed(monkeypatch):
    model = small_model()
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sin())
    assert model.active_engine == "torch"


def test_a_global_hook_is_noticed():
    model = small_model()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert model.active_engine == "torch"
    assert model.active_engine == "fused"


def test_a_run_can_change_engine_back_and_forth():
    steady, switching = collect(small_model(engine="torch")), small_model()
    copy_rollout(steady, switching)
    for switching.engine in ("fused", "torch", "fused", "torch"):
        update(steady), update(switching)
    assert_same_training_state(switching, steady)


@pytest.mark.parametrize("how", ["in place", "vector", "state dict"])
def test_a_callbacks_edit_of_the_weights_counts_from_the_next_step(engine, how):
    model, donor = small_model(engine=engine), small_model()
    donor.policy.action_net.bias.data[3] = 50
    actions = []

    def on_step(callback):
        actions.append(callback.locals["actions"])
        if callback.n_calls == 10 and how == "in place":
            model.policy.action_net.bias.data[3] = 50
        elif callback.n_calls == 10 and how == "vector":
            model.policy.load_from_vector(weights_of(donor))
        elif callback.n_calls == 10:
            model.set_parameters(donor.get_parameters())

    model.learn(64, Calls(on_step))
    assert np.any(np.array(actions[:10]) != 3)
    assert np.all(np.array(actions[10:]) == 3)


def test_a_copied_model_trains_its_own_weights():
    original = small_model().learn(64)
    before = weights_of(original)
    twin = copy.deepcopy(original).learn(64, reset_num_timesteps=False)
    assert np.array_equal(weights_of(original), before)
    assert_identical(twin, original.learn(64, reset_num_timesteps=False))
    assert np.array_equal(pickle.loads(pickle.dumps(twin.policy)).parameters_to_vector(), weights_of(twin))


def test_indices_outside_their_space_are_refused_before_any_kernel_reads_them():
    model = collect(small_model(noise_env(observation=spaces.Discrete(3))))
    model.rollout_buffer.actions[5] = 4
    with pytest.raises(ValueError, match=r"action \[4\.\] is outside its space"):
        model.train()
    lying = gym.wrappers.TransformObservation(NoiseEnv(observation_space=spaces.Discrete(3)), lambda x: x - 1, None)
    with pytest.raises(ValueError, match=r"observation \[.*\] is outside its space"):
        small_model(lying).learn(64)


def test_the_default_call_is_fused_and_on_the_cpu():
    model = PPOVariant("MlpPolicy", "CartPole-v1")
    assert (model.active_engine, model.device.type) == ("fused", "cpu")
