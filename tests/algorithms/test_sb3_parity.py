"""Under ``clip``, we compute what Stable-Baselines3's PPO computes."""

import inspect

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_ppo_variants import PPOVariant
from tests.helpers import (
    ACTION_SPACES,
    VECTOR,
    Calls,
    assert_same_training_state,
    collect,
    copy_rollout,
    logs_of,
    noise_env,
    small_model,
    update,
    weights_of,
)
from tests.model_cases import WHOLE_RUNS

OBSERVATION_SPACES = {
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "integers": spaces.Box(-3, 3, (4,), np.int16),
    "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "discrete": spaces.Discrete(7),
    "multi_discrete": spaces.MultiDiscrete([2, 5]),
    "multi_binary": spaces.MultiBinary([2, 3]),
}


def check_updates_match(engine, action="discrete", observation=VECTOR, **kwargs):
    kwargs = {"learning_rate": 3e-3, "ent_coef": 0.02, **kwargs}
    theirs = small_model(noise_env(action, observation), algorithm=PPO, **kwargs)
    ours = small_model(noise_env(action, observation), engine=engine, **kwargs)
    for _ in range(2):  # from a fresh optimizer, then from a used one
        copy_rollout(collect(theirs), ours)
        before = weights_of(ours)
        expected, actual = update(theirs), update(ours)
        assert np.abs(weights_of(ours) - before).max() > 1e-3
        assert_same_training_state(ours, theirs)
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
    return ours, theirs


@pytest.mark.parametrize("action", [*ACTION_SPACES, spaces.Box(-1, 1, (2, 2))], ids=str)
def test_update_for_each_action_space(engine, action):
    ours, _ = check_updates_match(engine, action, clip_range=0.05)
    assert logs_of(ours)["train/clip_fraction"] > 0.1


@pytest.mark.parametrize("observation", OBSERVATION_SPACES)
def test_update_for_each_observation_space(engine, observation):
    check_updates_match(engine, observation=OBSERVATION_SPACES[observation])


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU, nn.ELU, nn.LeakyReLU, nn.GELU, nn.SiLU, lambda: nn.ELU(0.3), lambda: nn.LeakyReLU(0.2, inplace=True)],
)
def test_update_for_each_activation(engine, activation):
    check_updates_match(engine, "box", policy_kwargs={"activation_fn": activation})


@pytest.mark.filterwarnings("ignore:.*(mini-batch|clipped)")
@pytest.mark.parametrize(
    "kwargs",
    [
        {"clip_range_vf": 0.1},
        {"normalize_advantage": False, "vf_coef": 2.0},
        {"max_grad_norm": float("inf")},
        {"clip_range": float("inf")},
        {"batch_size": 21},  # the last minibatch has one sample
        {"batch_size": 1000},
        {"policy_kwargs": {"net_arch": []}},
        {"policy_kwargs": {"net_arch": {"pi": [7, 33, 1, 9], "vf": [130]}, "ortho_init": False}},
        {"policy_kwargs": {"share_features_extractor": False}},
        {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.5, 0.9), "eps": 1e-4, "weight_decay": 0.1}}},
        {"policy_kwargs": {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5, "eps": 1e-5}}},
    ],
    ids=str,
)
def test_update_with_options(engine, kwargs):
    check_updates_match(engine, "box", **kwargs)


def test_early_stopping(engine):
    ours, theirs = check_updates_match(engine, "box", target_kl=0.01, n_epochs=20)
    assert ours._n_updates == theirs._n_updates < 40


@pytest.mark.slow
def test_a_full_default_update(engine):
    theirs = collect(PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu"))
    ours = PPOVariant("MlpPolicy", "CartPole-v1", engine=engine, device="cpu")
    copy_rollout(theirs, ours)
    update(theirs), update(ours)
    assert_same_training_state(ours, theirs)


def test_gradients_are_left_on_the_parameters(engine):
    ours, theirs = check_updates_match(engine, "box")
    for actual, expected in zip(ours.policy.parameters(), theirs.policy.parameters(), strict=True):
        th.testing.assert_close(actual.grad, expected.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("case", WHOLE_RUNS)
def test_the_torch_engine_repeats_a_whole_sb3_run(case):
    make_env, kwargs = WHOLE_RUNS[case]
    theirs = small_model(make_env(), algorithm=PPO, **kwargs).learn(192)
    ours = small_model(make_env(), engine="torch", **kwargs).learn(192)
    assert_same_training_state(ours, theirs)
    assert [episode["l"] for episode in ours.ep_info_buffer] == [episode["l"] for episode in theirs.ep_info_buffer]


@pytest.mark.parametrize("action", ACTION_SPACES)
@pytest.mark.parametrize("observation", [VECTOR, spaces.Discrete(7)], ids=["vector", "discrete"])
def test_the_fused_rollout_holds_what_sb3_would_compute_for_it(action, observation):
    model = small_model(noise_env(action, observation), engine="fused", gamma=0.9, gae_lambda=0.8, learning_rate=0.01)
    model.learn(64)
    replay = RolloutBuffer(32, observation, model.action_space, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=2)
    seen = {"starts": np.ones(2), "timeouts": 0}

    @th.no_grad()
    def on_step(callback):
        step = callback.locals
        values, log_probs, _ = model.policy.evaluate_actions(step["obs_tensor"], th.tensor(step["actions"]))
        rewards = step["rewards"].copy()
        for index, info in enumerate(step["infos"]):
            if info["TimeLimit.truncated"]:
                final = model.policy.obs_to_tensor(info["terminal_observation"])[0]
                rewards[index] += 0.9 * model.policy.predict_values(final).item()
                seen["timeouts"] += 1
        replay.add(step["obs_tensor"].numpy(), step["actions"], rewards, seen["starts"], values, log_probs)
        seen["starts"] = step["dones"]

    @th.no_grad()
    def on_rollout_end(callback):
        last_values = model.policy.predict_values(obs_as_tensor(callback.locals["new_obs"], "cpu"))
        replay.compute_returns_and_advantage(last_values, seen["starts"])
        for name in "observations actions rewards episode_starts values log_probs advantages returns".split():  # noqa: SIM905
            actual, expected = getattr(model.rollout_buffer, name), getattr(replay, name)
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=name, strict=True)

    model.learn(64, Calls(on_step, on_rollout_end=on_rollout_end))
    assert replay.full
    assert seen["timeouts"]


@pytest.mark.parametrize("method", ["__init__", "learn", "load", "save", "collect_rollouts", "set_env"])
def test_sb3_arguments_keep_their_names_positions_and_defaults(method):
    def positional(cls):
        parameters = inspect.signature(getattr(cls, method)).parameters.values()
        return [(p.name, p.name == "total_timesteps" or p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(PPOVariant) == positional(PPO)
