"""The two engines agree, sample from the policy, and repeat themselves."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO
from torch import distributions as td
from torch import nn

from sb3_ppo_variants import PPOVariant
from sb3_ppo_variants.engines.eager.learner import Stepper
from sb3_ppo_variants.engines.fused import learner, mlp
from sb3_ppo_variants.engines.fused.kernels import adam, passes
from tests.helpers import (
    ACTION_SPACES,
    LATER_OBJECTIVES,
    OBJECTIVES,
    TWO_THREADS,
    VECTOR,
    Calls,
    assert_identical,
    assert_same_training_state,
    collect,
    copy_rollout,
    noise_env,
    small_model,
    update,
)
from tests.model_cases import MIXED, OTHER_MODELS, SDE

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


@pytest.mark.parametrize(
    ("objective", "action"),
    [*(("reverse_kl", each) for each in ACTION_SPACES), *((each, "box") for each in LATER_OBJECTIVES[1:])],
)
def test_engines_agree_on_the_later_objectives(objective, action):
    options = {"max_ratio": 1.05} if objective == "dual_clip" else None
    check_engines_agree(lambda: noise_env(action), objective=objective, objective_kwargs=options, learning_rate=3e-3)


@pytest.mark.parametrize("case", OTHER_MODELS)
def test_engines_agree_on_other_models(case):
    kwargs = {"learning_rate": 3e-3} | OTHER_MODELS[case]
    check_engines_agree(lambda: noise_env("box", MIXED if case == "dict" else VECTOR), **kwargs)


def test_engines_agree_when_features_are_made_in_blocks(monkeypatch):
    for module in (mlp, learner):
        monkeypatch.setattr(module, "MAX_FEATURES", 100)
    check_engines_agree(lambda: noise_env("box", MIXED), policy="MultiInputPolicy", objective="fixed_kl", use_sde=True)


@pytest.mark.parametrize("n_envs", [1, 3, 130])
@pytest.mark.parametrize("case", ["sde", "sde_expln", "dict", "tanh_mean"])
def test_a_fused_rollout_holds_the_policys_own_outputs(case, n_envs):
    env = noise_env("box", MIXED if case == "dict" else VECTOR, n_envs)
    model = collect(small_model(env, engine="fused", **OTHER_MODELS[case] | {"n_steps": 4, "batch_size": 2}))
    (samples,) = model.rollout_buffer.get()
    with th.no_grad():
        values, log_probs, _ = model.policy.evaluate_actions(samples.observations, samples.actions)
    th.testing.assert_close(
        (samples.old_values, samples.old_log_prob), (values.flatten(), log_probs), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("n_envs", [1, 3])
def test_gsde_acts_as_sb3_does_from_the_same_matrices(n_envs):
    def same_matrices(callback):
        th.manual_seed(callback.n_calls)
        callback.model.policy.reset_noise(n_envs)

    callback = partial(Calls, same_matrices, on_rollout_start=same_matrices)
    ours, theirs = (
        small_model(noise_env("box", n_envs=n_envs), algorithm=algorithm, use_sde=True).learn(32 * n_envs, callback())
        for algorithm in (PPOVariant, PPO)
    )
    assert ours.active_engine == "fused"
    np.testing.assert_allclose(ours.rollout_buffer.actions, theirs.rollout_buffer.actions, atol=1e-4)


def test_gsde_noise_lasts_for_its_period_and_has_its_variance():
    env = noise_env("box", spaces.Discrete(1), n_envs=64)
    model = collect(small_model(env, engine="fused", n_steps=64, **SDE))
    periods = model.rollout_buffer.actions.reshape(16, 4, 64, 3)
    assert (periods == periods[:, :1]).all()
    with th.no_grad():
        normal = model.policy.get_distribution(th.zeros(1)).distribution
    standardised = (periods[:, 0].reshape(-1, 3) - normal.loc.numpy()) / normal.scale.numpy()
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("case", ["sde_kl", "critic", "from_gae"])
def test_a_second_thread_changes_nothing_but_the_speed(case, monkeypatch):
    step, stepping_threads = adam.step, set()
    monkeypatch.setattr(adam, "step", lambda *args: stepping_threads.add(threading.current_thread()) or step(*args))

    def run(threads):
        th.set_num_threads(threads)
        try:
            return small_model(noise_env("box"), **OTHER_MODELS[case], **TWO_THREADS, engine="fused").learn(128)
        finally:
            th.set_num_threads(1)

    alone = run(1)
    assert stepping_threads == {threading.current_thread()}
    assert_identical(run(2), alone)
    assert len(stepping_threads) > 1


def test_each_engine_does_its_own_arithmetic(engine, monkeypatch):
    """Otherwise the engines would agree trivially."""
    calls = set()

    def note(owner, name, engine_of):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.add((engine_of, name)) or function(*args))

    for owner, name in [(passes, "act"), (passes, "compute_gradients"), (adam, "step")]:
        note(owner, name, "fused")
    for owner, name in [(td.Categorical, "sample"), (th.Tensor, "backward"), (Stepper, "step")]:
        note(owner, name, "torch")
    small_model(engine=engine).learn(64)
    assert [engine_of for engine_of, _ in calls] == [engine] * 3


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
