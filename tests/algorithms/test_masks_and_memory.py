"""The maskable, recurrent and maskable recurrent forms, against sb3-contrib and against each other."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable import evaluation as contrib_evaluation
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ppo_variants import (
    MaskablePPOVariant,
    MaskableRecurrentPPOVariant,
    MaskedEvalCallback,
    NonFiniteError,
    PPOVariant,
    RecurrentPPOVariant,
    evaluate_policy,
    load_agent,
    load_config,
)
from tests.helpers import (
    ACTION_SPACES,
    IMAGE,
    OBJECTIVES,
    VECTOR,
    Calls,
    NoiseEnv,
    assert_identical,
    assert_same_training_state,
    collect,
    noise_env,
    update,
    weights_of,
    zoo_configs,
)
from tests.memory_envs import MaskedNoiseEnv, Recall, masked_env, outcomes
from tests.model_cases import DISCRETE, FAST, FORMS, MASKED, RECURRENT_CASES, build, check_same_updates

pytestmark = pytest.mark.filterwarnings("ignore:.*(mini-batch|clipped)")


@pytest.mark.parametrize("action", DISCRETE)
def test_a_masked_update_matches_contribs(engine, action):
    kwargs = {"clip_range_vf": 0.1, "clip_range": 0.05, **FAST}
    check_same_updates(build(MaskablePPO, action, **kwargs), build(MaskablePPOVariant, action, engine=engine, **kwargs))


@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_a_recurrent_update_matches_contribs(case):
    kwargs = RECURRENT_CASES[case] | FAST
    check_same_updates(build(RecurrentPPO, **kwargs), build(RecurrentPPOVariant, **kwargs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours", "kwargs"),
    [
        *((RecurrentPPO, RecurrentPPOVariant, case) for case in RECURRENT_CASES.values()),
        *((MaskablePPO, MaskablePPOVariant, {"action": action}) for action in DISCRETE),
        (MaskablePPO, MaskablePPOVariant, RECURRENT_CASES["dict"]),
    ],
)
def test_the_torch_engine_repeats_a_whole_contrib_run(theirs, ours, kwargs):
    expected = build(theirs, **kwargs).learn(192)
    assert_same_training_state(build(ours, engine="torch", **kwargs).learn(192), expected)


@pytest.mark.slow
@pytest.mark.parametrize("value_clip", ["clamp", "max"])
@pytest.mark.parametrize("action", DISCRETE)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_masked_engines_agree(objective, action, value_clip):
    kwargs = {"objective": objective, "clip_range_vf": 0.1, "vf_clip_mode": value_clip, **FAST}
    check_same_updates(*(build(MaskablePPOVariant, action, engine=engine, **kwargs) for engine in ("torch", "fused")))


@pytest.mark.parametrize("action", DISCRETE)
def test_all_legal_masks_change_nothing(action):
    env = make_vec_env(
        lambda: ActionMasker(NoiseEnv(ACTION_SPACES[action]), lambda e: [True] * sum(outcomes(e.action_space))), 2
    )
    kwargs = {"objective": "fixed_kl", **FAST}
    masked = build(MaskableRecurrentPPOVariant, env=env, **kwargs).learn(128)
    assert_same_training_state(masked, build(RecurrentPPOVariant, action, **kwargs).learn(128))


def logits_in_order(model, buffer, env):
    """The actor's raw outputs over one env's steps, by contrib's own step-by-step code."""
    rows = slice(32 * env, 32 * (env + 1))
    features, policy = th.tensor(buffer.observations[rows]), model.policy
    if hasattr(policy, "lstm_actor"):
        state = tuple(th.tensor(x[rows][0])[:, None] for x in (buffer.hidden_states_pi, buffer.cell_states_pi))
        features, _ = policy._process_sequence(
            features, state, th.tensor(buffer.episode_starts[rows]), policy.lstm_actor
        )
    return policy.action_net(policy.mlp_extractor.forward_actor(features)).detach().double()


@pytest.mark.parametrize("action", DISCRETE)
@pytest.mark.parametrize("form", FORMS)
def test_the_kl_is_exact_over_the_legal_actions(form, action):
    model, old = (build(form, action, objective="fixed_kl", batch_size=32, learning_rate=3e-3) for _ in range(2))
    logged, buffer = update(collect(model))["train/kl"], model.rollout_buffer
    before, after = (th.cat([logits_in_order(each, buffer, env) for env in range(2)]) for each in (old, model))
    sizes = outcomes(model.action_space)
    if before.shape[1] < sum(sizes):  # Bernoulli logits, as two outcomes each
        before, after = (th.stack([0 * x, x], -1).flatten(1) for x in (before, after))
    legal = th.tensor(getattr(buffer, "action_masks", np.ones(before.shape))).bool()
    total = 0
    for p, q, allowed in zip(*(x.split(list(map(int, sizes)), 1) for x in (before, after, legal)), strict=True):
        for row in range(64):
            log_p, log_q = (x[row, allowed[row]].log_softmax(0) for x in (p, q))
            total += (log_p.exp() * (log_p - log_q)).sum().item()
    assert logged == pytest.approx(total / 64, rel=2e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("form", [RecurrentPPOVariant, MaskableRecurrentPPOVariant])
def test_padded_steps_affect_nothing(form, objective):
    kwargs = {"objective": objective, "clip_range_vf": 0.1, "vf_clip_mode": "max", **FAST}
    clean, spoiled = (collect(build(form, "multi_binary", **kwargs)) for _ in range(2))
    padded_steps = []

    class Spoiling(type(spoiled.rollout_buffer)):
        def _get_samples(self, *args):
            samples = super()._get_samples(*args)
            padded_steps.append(int((samples.mask == 0).sum()))
            for field in (
                samples.observations,
                samples.old_values,
                samples.old_log_prob,
                samples.advantages,
                samples.returns,
            ):
                field[samples.mask == 0] = np.nan
            return samples

    spoiled.rollout_buffer.__class__ = Spoiling
    expected, actual = update(clean), update(spoiled)
    assert sum(padded_steps) > 20
    assert_same_training_state(spoiled, clean)
    # The closing KL is over other cuts of the rollout, and so from other stored states.
    assert actual == pytest.approx(
        expected | {key: actual[key] for key in {"train/kl"} & actual.keys()}, rel=1e-4, abs=1e-6
    )


def test_a_custom_sequence_policy_gets_the_same_kl_update():
    class Same(RecurrentActorCriticPolicy):
        def evaluate_actions(self, *args):
            return super().evaluate_actions(*args)

    custom, stock = (
        build(RecurrentPPOVariant, objective="fixed_kl", policy=p, **FAST).learn(128) for p in (Same, "MlpLstmPolicy")
    )
    assert_same_training_state(custom, stock)


@pytest.mark.parametrize("form", MASKED)
def test_a_huge_illegal_logit_changes_nothing(form):
    def run(bias):
        env = make_vec_env(lambda: ActionMasker(NoiseEnv(), lambda _: [True, True, True, False]), 2)
        model = build(form, env=env, objective="adaptive_kl", **FAST)
        model.policy.action_net.bias.data[3] = bias
        assert model.learn(128).policy.action_net.bias[3] == bias
        model.policy.action_net.bias.data[3] = 0
        return model

    assert_identical(run(2.0**100), run(0.0))


@pytest.mark.slow
@pytest.mark.parametrize("action", DISCRETE)
@pytest.mark.parametrize("form", MASKED)
def test_no_illegal_action_anywhere(form, action, tmp_path):
    callback = MaskedEvalCallback(
        VecNormalize(masked_env(action)), eval_freq=20, best_model_save_path=tmp_path, deterministic=False
    )
    model = build(form, env=VecNormalize(masked_env(action)), **FAST).learn(256, callback)
    agent, env = load_agent(tmp_path / "best_model"), MaskedNoiseEnv(ACTION_SPACES[action])
    assert len(evaluate_policy(agent, masked_env(action), 6, return_episode_rewards=True)[0]) == 6
    for actor in (model, agent):
        observation, state = env.reset(seed=0)[0], None
        for _ in range(20):
            chosen, state = actor.predict(observation, state, action_masks=env.action_masks())
            observation = env.step(chosen)[0]
        with pytest.raises(ValueError, match="would take illegal actions"):
            actor.predict(observation)
    with pytest.raises(ValueError, match="MaskedEvalCallback"):
        model.learn(64, EvalCallback(VecNormalize(masked_env(action)), eval_freq=1))


def test_masked_sampling_follows_the_legal_probabilities():
    env = make_vec_env(lambda: ActionMasker(NoiseEnv(observation_space=spaces.Discrete(1)), lambda _: [0, 1, 0, 1]), 8)
    model = build(MaskablePPOVariant, env=env, engine="fused", n_steps=512)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data.copy_(th.tensor([5, 0, 5, np.log(3)]))
    shares = np.bincount(collect(model).rollout_buffer.actions.ravel(), minlength=4) / 4096
    assert (shares[0], shares[2], shares[3]) == (0, 0, pytest.approx(0.75, abs=0.025))


def test_contribs_own_evaluation_and_subprocess_envs():
    env = masked_env(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    callback = MaskableEvalCallback(masked_env(), eval_freq=20)
    assert build(MaskablePPOVariant, env=env).learn(64, callback).active_engine == "fused"
    env.close()
    assert np.isfinite(callback.last_mean_reward)
    with pytest.raises(ValueError, match="drops the state"):
        contrib_evaluation.evaluate_policy(build(MaskableRecurrentPPOVariant), masked_env())


@pytest.mark.parametrize("form", MASKED)
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 1, 0, 0], "env 0 has no legal action in action dimension 1"),
        ([1, 1], r"shape \(.*2,?\).* need \(1, 5\)"),
    ],
)
def test_bad_masks(form, mask, message):
    model = build(form, env=ActionMasker(NoiseEnv(spaces.MultiDiscrete([3, 2])), lambda _: mask))
    with pytest.raises(ValueError, match=message):
        model.learn(64)
    with pytest.raises(ValueError, match=message):
        model.predict(np.zeros(5), action_masks=mask)


@pytest.mark.parametrize("form", MASKED)
def test_envs_without_masks(form):
    model = build(form, env=noise_env())
    with pytest.raises(ValueError, match=r"no action_masks\(\) method"):
        model.learn(64)
    assert model.learn(64, use_masking=False).predict(np.zeros(5))[0] in range(4)
    with pytest.raises(ValueError, match="Masks need Discrete"):
        build(form, env=noise_env("box"))


@pytest.mark.parametrize("form", FORMS)
def test_contribs_bugs_are_not_inherited(form):
    model = build(form, "multi_binary", batch_size=21, objective="adaptive_kl").learn(128)  # a last minibatch of one
    assert np.isfinite(weights_of(model)).all()
    model.policy.action_net.bias.data[:] = np.nan
    with pytest.raises(NonFiniteError, match="policy output"):
        model.learn(64)


def test_squashed_actions_are_unscaled_in_training_as_in_predict():
    seen = []
    model = build(RecurrentPPOVariant, spaces.Box(10, 20, (1,)), use_sde=True, policy_kwargs={"squash_output": True})
    model.learn(64, Calls(lambda callback: seen.append(callback.locals["clipped_actions"])))
    assert 12 < np.mean(seen) < 18


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("inputs", "observation"), [("Cnn", IMAGE), ("MultiInput", spaces.Dict(a=VECTOR, b=IMAGE))])
def test_images_and_dicts(form, inputs, observation):
    model = build(form, observation=observation, inputs=inputs, objective="fixed_kl", n_epochs=1).learn(64)
    assert 0 < model.logger.name_to_value["train/kl"] < 1


@pytest.mark.parametrize(("theirs", "ours"), [(MaskablePPO, MaskablePPOVariant), (RecurrentPPO, RecurrentPPOVariant)])
def test_drop_in_signatures_locals_and_files(theirs, ours, tmp_path):
    for method in ("__init__", "learn", "predict", "collect_rollouts"):
        mine, original = (
            [p for p in inspect.signature(getattr(cls, method)).parameters.values() if p.kind != p.KEYWORD_ONLY]
            for cls in (ours, theirs)
        )
        assert [p.name for p in mine] == [p.name for p in original]
        assert all(a.default == b.default or a.name == "total_timesteps" for a, b in zip(mine, original, strict=True))
    keys = []
    for saver, loader in ((theirs, ours), (ours, theirs)):
        model = build(saver).learn(
            64, Calls(lambda callback: callback.n_calls > 1 or keys.append(set(callback.locals)))
        )
        model.save(tmp_path / "model")
        loaded = loader.load(tmp_path / "model", model.env, "cpu")
        assert_identical(loaded, model)
        assert loaded.learn(64, reset_num_timesteps=False).num_timesteps == 128
    assert keys[0] <= keys[1]
    with pytest.raises(ValueError, match=f"use {ours.__name__} with it"):
        PPOVariant.load(tmp_path / "model")


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_run_is_the_unbroken_one(form, tmp_path):
    first = build(form, objective="adaptive_kl").learn(128)
    first.save(tmp_path / "model")
    resumed = form.load(tmp_path / "model", first.env, "cpu", force_reset=False).learn(128, reset_num_timesteps=False)
    assert_identical(resumed, build(form, objective="adaptive_kl").learn(256))


def recall_score(form, objective):
    env = make_vec_env(lambda: Recall(masked="Maskable" in form.__name__), 16, seed=0)
    # Gentle, since nothing else keeps the unclipped objective from settling on one answer at once.
    gentle = {"learning_rate": 2e-3, "ent_coef": 0.02}
    model = build(form, env=env, objective=objective, n_steps=16, batch_size=256, n_epochs=4, **gentle)
    return evaluate_policy(model.learn(15_000), env, 320)[0]


@pytest.mark.slow
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("form", [RecurrentPPOVariant, MaskableRecurrentPPOVariant])
def test_a_memory_task_is_solved(form, objective):
    assert recall_score(form, objective) == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", [PPOVariant, MaskablePPOVariant])
def test_a_feed_forward_policy_cannot_solve_it(form):
    assert recall_score(form, "clip") < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo_variant_mask", "ppo_variant_lstm", "ppo_variant_mask_lstm"])
def test_every_command(algo, cli):
    keys = f"algo: {algo}, n_envs: 16, n_steps: 16, batch_size: 256, n_epochs: 4, learning_rate: 5e-3, normalize: true"
    keys += f", env_kwargs: {{masked: {'mask' in algo}}}, gym_packages: tests.memory_envs"
    keys += ", policy_kwargs: {lstm_hidden_size: 12}" * ("lstm" in algo)
    Path("conf.yml").write_text(f"Recall-v0: {{{keys}}}")
    Path("suite.yml").write_text("envs: Recall-v0\nseeds: 1\nconf_file: conf.yml\nsettings: {a: {objective: fixed_kl}}")
    for steps in (5000, 10_000):  # the second resumes
        assert cli("train", "--conf-file", "conf.yml", "-n", steps, "--seed", 0, "--run-dir", "run")[0] == 0
    assert ("Score: 1.00" in cli("eval", "run")[1]) == ("lstm" in algo)
    assert cli("bench", "suite.yml", "-n", 512, "--n-jobs", 1)[0] == 0
    flags = ["-n", 512, "--n-trials", 2, "--n-jobs", 1, "--final-seeds", 1]
    assert cli("tune", "--conf-file", "conf.yml", *flags)[0] == 0


@pytest.mark.slow
def test_choosing_the_form_in_configs(cli):
    for overrides, expected in [
        ({"policy": "MlpLstmPolicy"}, ("ppo_variant_lstm", "MlpLstmPolicy")),
        ({"algo": "ppo_variant_lstm"}, ("ppo_variant_lstm", "MlpLstmPolicy")),
        ({"algo": "ppo_variant_mask", "policy": "CnnLstmPolicy"}, ("ppo_variant_mask_lstm", "CnnLstmPolicy")),
    ]:
        config = load_config("CartPole-v1", **overrides)
        assert (config["algo"], config["policy"], config["gamma"]) == (*expected, 0.98)
    status, _, err = cli("train", "--env", "CartPole-v1", "--algo", "ppo_variant_mask")
    assert (status, "no action_masks() method" in err, Path("runs").exists()) == (2, True, False)
    assert (
        cli(
            "train",
            "--env",
            "Acrobot-v1",
            "--conf-file",
            zoo_configs() / "ppo_lstm.yml",
            "-n",
            64,
            "-params",
            "n_envs:2",
            "n_steps:64",
            "final_eval_episodes:1",
            "eval_episodes:1",
        )[0]
        == 0
    )
    assert load_config(conf_file="runs/Acrobot-v1/clip_1/config.yml")["algo"] == "ppo_variant_lstm"
