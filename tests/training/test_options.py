"""The critic's own rate and epochs, advantage recomputation, standardised returns and a fixed deviation."""

import copy
import math

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule

from sb3_ppo_variants import PPOVariant, RecurrentPPOVariant
from tests.by_hand import WHOLE_BATCH, assert_same_weights, clip_loss, rows_of
from tests.helpers import (
    IMAGE,
    Calls,
    OwnBuffer,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    noise_env,
    small_model,
    update,
)


def parts_of(policy):
    named = dict(policy.named_parameters())
    return [p for name, p in named.items() if "value_net" not in name], [
        p for name, p in named.items() if "value_net" in name
    ]


def test_separate_optimizers_written_out_give_the_same_update(engine):
    options = {"n_epochs": 20, "target_kl": 0.003, "critic_learning_rate": 1e-2, "critic_epochs": 12}
    model = collect(small_model(noise_env("box"), engine=engine, **WHOLE_BATCH, **options))
    policy = copy.deepcopy(model.policy)
    obs, actions, old, advantages, returns = rows_of(
        model.rollout_buffer, "observations", "actions", "log_probs", "advantages", "returns"
    )
    actor, critic = (
        th.optim.Adam(part, rate, eps=1e-5) for part, rate in zip(parts_of(policy), (3e-3, 1e-2), strict=True)
    )
    actor_steps = 0
    while actor_steps < 20:
        log_probs = policy.evaluate_actions(obs, actions)[1]
        if ((log_probs - old).exp() - 1 - (log_probs - old)).mean() > 1.5 * 0.003:
            break
        actor.zero_grad(), clip_loss(log_probs, old, advantages).backward(), actor.step()
        actor_steps += 1
    for _ in range(12):
        (
            critic.zero_grad(),
            (0.5 * (policy.predict_values(obs).flatten() - returns).square().mean()).backward(),
            critic.step(),
        )

    update(model)
    assert 0 < actor_steps < 11
    assert_same_weights(model.policy, policy)
    steps = [{float(model.policy.optimizer.state[p]["step"]) for p in part} for part in parts_of(model.policy)]
    assert steps == [{actor_steps}, {12}]
    assert model.active_engine == engine


def test_options_that_repeat_the_defaults_change_nothing(engine):
    plain = small_model(engine=engine).learn(128)
    assert_same_training_state(small_model(engine=engine, critic_learning_rate=3e-4, critic_epochs=3).learn(128), plain)


@pytest.mark.parametrize("optimizer", [th.optim.Adam, th.optim.RMSprop])
def test_an_actor_rate_of_zero_moves_only_the_critic_also_after_loading(optimizer, tmp_path):
    options = {"learning_rate": 0, "critic_learning_rate": 1e-3, "policy_kwargs": {"optimizer_class": optimizer}}
    small_model(**options).learn(64).save(tmp_path / "model")
    model = PPOVariant.load(tmp_path / "model", noise_env())
    before = copy.deepcopy(parts_of(model.policy))
    model.learn(64)
    moved = [
        [not th.equal(a, b) for a, b in zip(*pair, strict=True)]
        for pair in zip(before, parts_of(model.policy), strict=True)
    ]
    assert not any(moved[0])
    assert all(moved[1])


def test_standardised_returns_and_advantages_from_the_current_critic(engine):
    options = {"gae_lambda": 1, "standardize_returns": True, "recompute_advantage": "returns"}
    model = collect(small_model(noise_env("box"), engine=engine, **WHOLE_BATCH, **options))
    policy = copy.deepcopy(model.policy)
    obs, actions, old, returns = rows_of(model.rollout_buffer, "observations", "actions", "log_probs", "returns")
    targets = (returns - returns.mean()) / returns.std(correction=0)
    for _ in range(3):
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
        errors = targets - values.flatten()
        policy.optimizer.param_groups[0]["lr"] = 3e-3
        (
            policy.optimizer.zero_grad(),
            (clip_loss(log_probs, old, errors.detach()) + 0.5 * errors.square().mean()).backward(),
        )
        policy.optimizer.step()
    update(model)
    assert_same_weights(model.policy, policy)


def advantages_by_hand(steps, value, gamma=0.99, decay=0.95):
    advantages, following = [], 0
    for obs, reward, done, info, new_obs in reversed(steps):
        ahead = value(info["terminal_observation"]) * info["TimeLimit.truncated"] if done else value(new_obs)
        following = reward + gamma * ahead - value(obs) + gamma * decay * following * (not done)
        advantages.insert(0, following)
    return th.tensor(advantages, dtype=th.float32)


def record_steps(steps):
    def record(callback):
        seen = callback.locals
        steps.append(
            (
                seen["obs_tensor"][0].numpy(),
                float(seen["rewards"][0]),
                seen["dones"][0],
                seen["infos"][0],
                seen["new_obs"][0],
            )
        )

    return record


def test_standardised_values_are_converted_back_before_every_bootstrap(engine):
    model = small_model(noise_env(n_envs=1), engine=engine, standardize_returns=True).learn(32)
    first_returns = model.rollout_buffer.returns
    mean, std, policy, steps = first_returns.mean(), first_returns.std(), copy.deepcopy(model.policy.state_dict()), []
    model.learn(32, Calls(record_steps(steps)), reset_num_timesteps=False)
    model.policy.load_state_dict(policy)
    expected = advantages_by_hand(
        steps, lambda obs: mean + std * model.policy.predict_values(th.tensor(obs[None])).item()
    )
    assert any(info["TimeLimit.truncated"] for *_, info, _ in steps)
    np.testing.assert_allclose(model.rollout_buffer.advantages.ravel(), expected, atol=1e-4)


def test_gae_runs_again_with_the_current_critic_at_time_outs_too(engine):
    model = small_model(noise_env(n_envs=1), engine=engine, recompute_advantage="gae", **WHOLE_BATCH)
    policy, steps = copy.deepcopy(model.policy), []
    model.learn(32, Calls(record_steps(steps)))
    buffer = model.rollout_buffer
    obs, actions, old = (
        th.tensor(buffer.observations),
        th.tensor(buffer.actions).flatten(),
        th.tensor(buffer.log_probs).flatten(),
    )
    for _ in range(3):
        advantages = advantages_by_hand(steps, lambda obs: policy.predict_values(th.tensor(obs[None])).item())
        values, log_probs, _ = policy.evaluate_actions(obs, actions)
        errors = advantages + values.flatten().detach() - values.flatten()
        policy.optimizer.zero_grad(), (clip_loss(log_probs, old, advantages) + 0.5 * errors.square().mean()).backward()
        policy.optimizer.step()
    assert any(info["TimeLimit.truncated"] for *_, info, _ in steps)
    assert_same_weights(model.policy, policy)


@pytest.mark.parametrize(
    "form",
    [{}, {"algorithm": RecurrentPPOVariant, "policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 8}}],
)
def test_gae_run_again_under_an_unchanged_critic_gives_the_rollouts_own(form):
    options = {"critic_learning_rate": 0, "learning_rate": 3e-3, **form}
    again, once = small_model(recompute_advantage="gae", **options).learn(128), small_model(**options).learn(128)
    assert_same_training_state(again, once)


def test_a_fixed_std_stays_and_can_be_changed_or_freed_at_load(engine, tmp_path):
    model = small_model(noise_env("box"), engine=engine, fixed_std=0.5, ent_coef=0.1, n_steps=256).learn(1024)
    assert model.policy.log_std.tolist() == pytest.approx([math.log(0.5)] * 3)
    assert model.rollout_buffer.actions.std() == pytest.approx(0.5, abs=0.05)
    model.save(tmp_path / "model")
    assert PPOVariant.load(tmp_path / "model", fixed_std=0.25).policy.log_std.exp().tolist() == pytest.approx(
        [0.25] * 3
    )
    freed = PPOVariant.load(tmp_path / "model", noise_env("box"), fixed_std=None, engine="auto").learn(512)
    assert freed.policy.log_std.min() > math.log(0.5)


def test_no_clipping_and_a_whole_batch_match_sb3s_spelling_of_them():
    theirs = collect(small_model(algorithm=PPO, max_grad_norm=1e9, batch_size=64))
    ours = small_model(max_grad_norm=None, batch_size=None)
    copy_rollout(theirs, ours)
    update(theirs), update(ours)
    assert_same_training_state(ours, theirs)


def test_everything_together_resumes_exactly_and_opens_in_sb3(engine, tmp_path):
    def start():
        return small_model(
            noise_env("box"),
            engine=engine,
            objective="clip_kl",
            batch_size=None,
            max_grad_norm=None,
            fixed_std=0.7,
            critic_learning_rate=LinearSchedule(1e-3, 0, 1),
            critic_epochs=5,
            recompute_advantage="gae",
            standardize_returns=True,
            extensions=["averaged_reference", "kl_adaptive_lr", "gradient_noise", {"parameter_noise": {"std": 0.01}}],
        )

    first = start().learn(128, total_budget=256)
    first.save(tmp_path / "model")
    resumed = PPOVariant.load(tmp_path / "model", first.env, force_reset=False).learn(128, reset_num_timesteps=False)
    assert_identical(resumed, start().learn(256))
    assert (resumed.max_grad_norm, resumed.batch_size) == (None, None)
    assert PPO.load(tmp_path / "model", noise_env("box")).learn(64).num_timesteps == 64


@pytest.mark.parametrize(
    ("action", "kwargs", "names"),
    [
        ("box", {"fixed_std": 0.5, "use_sde": True}, "fixed_std.*use_sde"),
        ("box", {"fixed_std": 0.5, "policy_kwargs": {"log_std_init": -1}}, "fixed_std.*log_std_init"),
        ("discrete", {"fixed_std": 0.5}, "fixed_std.*Discrete"),
        ("discrete", {"policy": "MlpTanhPolicy"}, "MlpTanhPolicy.*Discrete"),
        ("discrete", {"extensions": "q_assist"}, "q_assist.*Discrete"),
        ("box", {"extensions": "q_assist", "engine": "fused"}, "fused.*auxiliary loss"),
        (
            "box",
            {"extensions": "kl_adaptive_lr", "learning_rate": LinearSchedule(1e-3, 0, 1)},
            "kl_adaptive_lr.*learning_rate",
        ),
        ("box", {"recompute_advantage": "gae", "rollout_buffer_class": OwnBuffer}, "recompute_advantage.*OwnBuffer"),
        ("box", {"recompute_advantage": True}, "recompute_advantage.*'returns', 'gae'"),
        ("box", {"critic_epochs": 0}, "critic_epochs must be an integer"),
        ("box", {"extensions": "gradient_nose"}, "Did you mean 'gradient_noise'"),
        ("box", {"extensions": {"gradient_noise": {"sd": 1}}}, "gradient_noise.*Did you mean 'std'"),
        ("box", {"extensions": ["gradient_noise"] * 2}, "twice"),
    ],
)
def test_what_cannot_combine_is_refused_at_construction(action, kwargs, names):
    with pytest.raises(ValueError, match=names):
        small_model(noise_env(action), **kwargs)


@pytest.mark.parametrize("option", [{"critic_learning_rate": 1e-3}, {"critic_epochs": 2}])
def test_the_critic_options_refuse_shared_trainable_layers(option):
    env = noise_env(observation=IMAGE)
    with pytest.raises(
        ValueError, match=f"{next(iter(option))}.*features_extractor.cnn.0.weight.*share_features_extractor"
    ):
        small_model(env, "CnnPolicy", **option)
    model = small_model(env, "CnnPolicy", policy_kwargs={"share_features_extractor": False}, learning_rate=0, **option)
    before = model.policy.vf_features_extractor.cnn[0].weight.clone()
    assert th.equal(model.learn(64).policy.vf_features_extractor.cnn[0].weight, before) == ("critic_epochs" in option)
