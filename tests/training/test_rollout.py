"""Callbacks, time-outs, logs and awkward environments."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._pytree import tree_leaves

from sb3_ppo_variants import PPOVariant
from tests.helpers import (
    ACTION_SPACES,
    VECTOR,
    Calls,
    NoiseEnv,
    assert_identical,
    assert_same_training_state,
    collect,
    logs_of,
    noise_env,
    small_model,
)


def outline(value):
    if isinstance(value, np.ndarray | th.Tensor):
        return type(value), value.dtype, tuple(value.shape)
    return value if isinstance(value, int | str | None) else "object"


def events_of(model):
    events = []

    def record(name):
        def on_event(callback):
            seen = {key: outline(value) for key, value in callback.locals.items() if key != "__class__"}
            events.append((name, callback.num_timesteps, model.rollout_buffer.pos, model.policy.training, seen))

        return on_event

    model.learn(128, Calls(record("step"), record("start"), record("end")))
    return events


@pytest.mark.parametrize("action", [*ACTION_SPACES, spaces.Box(-1, 1, (2, 2), np.float64)], ids=str)
def test_callbacks_see_what_they_see_in_sb3(engine, action):
    actual = events_of(small_model(noise_env(action), engine=engine))
    expected = events_of(small_model(noise_env(action), algorithm=PPO))
    for ours, theirs in zip(actual, expected, strict=True):
        theirs[-1].pop("continue_training", None)
        assert ours == theirs


def test_in_place_edits_reach_the_buffer(engine):
    def on_step(callback):
        step = callback.locals
        step["rewards"][:], step["values"][:], step["log_probs"][:], step["actions"][:] = 7, 2, -1, 3
        step["new_obs"][:], step["dones"][:] = 0.5, False

    model = small_model(engine=engine)
    buffer = model.learn(64, Calls(on_step)).rollout_buffer
    assert [np.unique(x).tolist() for x in (buffer.rewards, buffer.values, buffer.log_probs, buffer.actions)] == [
        [7], [2], [-1], [3],
    ]  # fmt: skip
    assert (buffer.observations == 0.5).all(axis=1).sum() == 62
    assert buffer.episode_starts.sum() == 2


def test_what_a_callback_keeps_is_not_overwritten(engine):
    kept = []

    def on_step(callback):
        kept.extend((callback.locals[key], callback.locals[key] + 0) for key in ("actions", "values", "log_probs"))

    small_model(noise_env("box"), engine=engine).learn(128, Calls(on_step))
    assert all((shown == copied).all() for shown, copied in kept)


def test_advantages_edited_at_the_rollouts_end_are_trained_on(engine):
    model = small_model(engine=engine)
    actor = model.policy.action_net.weight.clone()
    model.learn(64, Calls(on_rollout_end=lambda _: model.rollout_buffer.advantages.fill(0)))
    assert th.equal(model.policy.action_net.weight, actor)


def test_callbacks_do_not_change_the_run(engine, tmp_path):
    stock = [sb3.CheckpointCallback(10, tmp_path), sb3.EvalCallback(noise_env("box"), eval_freq=20, verbose=0)]
    plain, *others = (
        small_model(noise_env("box"), engine=engine).learn(128, callback, progress_bar=callback is stock)
        for callback in (None, stock, Calls())
    )
    for other in others:
        assert_identical(other, plain)
    assert len(list(tmp_path.glob("*.zip"))) == 6
    assert np.isfinite(stock[1].last_mean_reward)


def test_a_callback_nested_in_stock_ones_gets_current_locals(engine):
    seen = []
    inner = Calls(lambda callback: seen.append(callback.locals["n_steps"]))
    small_model(engine=engine).learn(64, [sb3.EveryNTimesteps(20, inner)])
    small_model(engine=engine).learn(64, lambda locals_, _: seen.append(locals_["n_steps"]) or locals_["n_steps"] < 2)
    assert seen == [9, 19, 29, 0, 1, 2]


def test_stopping_on_episodes(engine):
    callback = sb3.StopTrainingOnMaxEpisodes(3)
    model = small_model(engine=engine).learn(1000, callback)
    assert callback.n_episodes >= 6
    assert model._n_updates == 0


def test_a_stopped_run_resumes_from_the_envs_current_observation(engine):
    model, stopper = small_model(engine=engine), Calls(lambda callback: callback.n_calls < 5)
    model.learn(64, stopper)
    last = stopper.locals["new_obs"].copy()
    first = []
    model.learn(64, Calls(lambda callback: first.append(callback.locals["obs_tensor"])), reset_num_timesteps=False)
    np.testing.assert_array_equal(first[0], last)


class OneStep(NoiseEnv):
    def __init__(self, terminated, truncated):
        super().__init__()
        self.ending = (terminated, truncated)

    def step(self, action):
        return self.observation_space.sample(), 1, *self.ending, {}


class IntegerRewards(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards.astype(int), dones, infos


def returns_with_constant_critic(env, engine, value):
    model = small_model(env, engine=engine, gamma=0.9)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(value)
    return collect(model).rollout_buffer.returns


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_only_time_outs_are_bootstrapped(engine, terminated, truncated, target):
    np.testing.assert_allclose(returns_with_constant_critic(OneStep(terminated, truncated), engine, 10), target, 1e-6)


def test_integer_rewards_do_not_truncate_the_bootstrap(engine):
    env = IntegerRewards(DummyVecEnv([lambda: OneStep(False, True)]))
    np.testing.assert_allclose(returns_with_constant_critic(env, engine, 0.5), 1.45, 1e-6)


def test_integer_boxes_do_not_truncate_what_is_trained_on(engine):
    integers = spaces.Box(-3, 3, (2,), np.int32)
    model = small_model(VecNormalize(noise_env(integers, integers)), engine=engine, learning_rate=0)
    model.policy.action_net.weight.data *= 100
    assert logs_of(model.learn(64))["train/approx_kl"] < 1e-6


def test_the_env_gets_clipped_actions_and_the_buffer_raw_ones(engine):
    received = []
    env = gym.wrappers.TransformAction(NoiseEnv(ACTION_SPACES["box"]), lambda a: received.append(a) or a, None)
    stored = collect(small_model(env, engine=engine)).rollout_buffer.actions[:, 0]
    assert np.abs(stored).max() > 1
    np.testing.assert_array_equal(received, stored.clip(-1, 1))


class Recycling(VecEnvWrapper):
    """Writes each step into the same arrays, insists that they come back unchanged, and scribbles on its actions."""

    def reset(self):
        self.arrays, self.given = [self.venv.reset(), np.zeros(2, np.float32), np.zeros(2, bool)], None
        return self.arrays[0]

    def step_async(self, actions):
        self.venv.step_async(actions.copy())
        actions[...] = 0

    def step_wait(self):
        if self.given:
            np.testing.assert_equal(self.arrays, self.given)
        *self.given, infos = self.venv.step_wait()
        for own, new in zip(tree_leaves(self.arrays), tree_leaves(self.given), strict=True):
            own[...] = new
        return *self.arrays, infos


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("action", [*ACTION_SPACES, "dict"])
def test_an_envs_arrays_are_its_own(engine, action, watched):
    def run(wrap):
        is_dict = action == "dict"
        env = wrap(noise_env("box", spaces.Dict(a=VECTOR, b=VECTOR)) if is_dict else noise_env(action))
        model = small_model(env, "MultiInputPolicy" if is_dict else "MlpPolicy", engine=engine)
        return model.learn(128, Calls() if watched else None)

    assert_identical(run(Recycling), run(lambda env: env))


def test_subprocess_envs_give_the_same_run():
    env = SubprocVecEnv([NoiseEnv] * 2, start_method="fork")
    try:
        # Not to the bit: here the rewards arrive as float64.
        assert_same_training_state(small_model(env).learn(64), small_model(DummyVecEnv([NoiseEnv] * 2)).learn(64))
    finally:
        env.close()


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append({key: key_excluded[key] for key in key_values})


@pytest.mark.parametrize(
    ("shared", "own", "new_keys"),
    [
        ({}, {}, set()),
        ({"clip_range_vf": 5.0}, {}, {"train/value_clip_fraction"}),
        ({}, {"objective": "fixed_kl"}, {"train/kl", "train/kl_coef"}),
        ({}, {"objective": "adaptive_kl"}, {"train/kl", "train/kl_coef"}),
    ],
)
def test_log_keys_are_sb3s_and_ours(engine, shared, own, new_keys):
    def last_row(**kwargs):
        model, writer = small_model(noise_env("box"), **shared, **kwargs), Rows()
        model.set_logger(Logger(None, [writer]))
        model.learn(128)
        return writer.rows[-1]

    ours, theirs = last_row(engine=engine, **own), last_row(algorithm=PPO)
    assert theirs.items() <= ours.items()
    assert ours.keys() - theirs.keys() == {"time/collect_seconds", "time/update_seconds", *new_keys}


def test_tensorboard(tmp_path):
    model = small_model(objective="fixed_kl", tensorboard_log=str(tmp_path)).learn(192)
    model.logger.close()
    events = EventAccumulator(str(tmp_path / "PPO_1")).Reload().Scalars("train/kl_coef")
    assert [(event.step, event.value) for event in events] == [(128, 3), (192, 3)]


def test_a_subclass_can_wrap_the_two_phases():
    class Counting(PPOVariant):
        phases = ""

        def collect_rollouts(self, *args, **kwargs):
            self.phases += "c"
            return super().collect_rollouts(*args, **kwargs)

        def train(self):
            self.phases += "t"
            super().train()

    assert small_model(algorithm=Counting).learn(128).phases == "ctct"
