"""The two engines agree, sample from the policy, and repeat themselves."""

import random

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from torch import nn

from tests.helpers import (
    ACTION_SPACES,
    OBJECTIVES,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    noise_env,
    small_model,
    update,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(mini-batch|clipped)")
VALUE_CLIPS = {"none": {}, "clamp": {"clip_range_vf": 0.1}, "max": {"clip_range_vf": 0.1, "vf_clip_mode": "max"}}


def check_engines_agree(make_env, **kwargs):
    eager, fused = (small_model(make_env(), engine=engine, **kwargs) for engine in ("torch", "fused"))
    for _ in range(2):
        copy_rollout(collect(eager), fused)
        expected, actual = update(eager), update(fused)
        assert_same_training_state(fused, eager)
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
    return actual


@pytest.mark.parametrize("value_clip", VALUE_CLIPS)
@pytest.mark.parametrize("action", ACTION_SPACES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_engines_agree(objective, action, value_clip):
    logs = check_engines_agree(
        lambda: noise_env(action), objective=objective, learning_rate=3e-3, ent_coef=0.05, **VALUE_CLIPS[value_clip]
    )
    assert value_clip == "none" or 0.1 < logs["train/value_clip_fraction"] < 1


@pytest.mark.parametrize("seed", range(16))
def test_engines_agree_on_random_models(seed):
    draw = random.Random(seed)
    widths = {net: [draw.randint(2, 70) for _ in range(draw.randint(0, 3))] for net in ("pi", "vf")}
    observation, action, n_envs = spaces.Box(-2, 2, (draw.randint(1, 40),)), draw.choice([*ACTION_SPACES]), seed % 3 + 1
    check_engines_agree(
        lambda: noise_env(action, observation, n_envs),
        objective=draw.choice(OBJECTIVES),
        batch_size=draw.randint(5, 40),
        ent_coef=draw.random() / 10,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": widths, "activation_fn": draw.choice([nn.Tanh, nn.ELU, nn.GELU, nn.SiLU])},
        **draw.choice([*VALUE_CLIPS.values()]),
    )


@pytest.mark.parametrize("action", ACTION_SPACES)
def test_sampling_follows_the_policy(engine, action):
    model = small_model(noise_env(action, spaces.Discrete(1), n_envs=8), engine=engine, n_steps=512)
    with th.no_grad():
        model.policy.action_net.bias.normal_()
        if action == "box":
            model.policy.log_std.copy_(th.tensor([-1.0, 0.0, 0.5]))
        distribution = model.policy.get_distribution(th.zeros(1)).distribution
    samples = collect(model).rollout_buffer.actions.reshape(4096, -1).T.astype(float)

    if action == "box":
        standardised = (samples - distribution.loc.numpy().T) / distribution.scale.numpy().T
        p_values = [stats.kstest(row, "norm").pvalue for row in standardised]
    else:
        if action == "multi_binary":
            tables = [np.array([1 - p, p]) for p in distribution.probs[0].tolist()]
        else:
            parts = distribution if isinstance(distribution, list) else [distribution]
            tables = [part.probs[0].double().numpy() for part in parts]
        p_values = [
            stats.chisquare(np.bincount(row.astype(int), minlength=len(table)), 4096 * table / table.sum()).pvalue
            for row, table in zip(samples, tables, strict=True)
        ]
    assert min(p_values) > 1e-3
    # Independent across dimensions, envs (the next sample) and steps (eight samples on).
    correlations = np.corrcoef([*samples, np.roll(samples[0], 1), np.roll(samples[0], 8)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.06


@pytest.mark.parametrize("action", ["box", "discrete"])
def test_a_seed_fixes_the_run_whatever_else_the_process_does(engine, action):
    first, second, other = (
        small_model(noise_env(action), engine=engine, objective="adaptive_kl", seed=seed) for seed in (3, 3, 4)
    )
    first.learn(192)
    other.learn(192)
    for _ in range(3):
        np.random.rand(), th.rand(1)
        second.learn(64, reset_num_timesteps=False)
    assert_identical(first, second)
    assert not np.allclose(weights_of(first), weights_of(other))


def test_a_seeded_run_leaves_the_callers_random_numbers_alone(engine):
    model = small_model(engine=engine)
    draws = []
    for learns in (False, True):
        random.seed(1), np.random.seed(1), th.manual_seed(1)
        model.learn(64 * learns)
        draws.append((random.random(), np.random.rand(), th.rand(1).item()))
    assert draws[0] == draws[1]


def test_unseeded_runs_follow_the_global_generators(engine):
    def run(global_seed):
        np.random.seed(global_seed), th.manual_seed(global_seed)
        return weights_of(small_model(engine=engine, seed=None).learn(64))

    assert np.array_equal(run(0), run(0))
    assert not np.allclose(run(0), run(1))
