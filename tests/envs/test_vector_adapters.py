"""Gymnasium's vector envs and EnvPool as SB3's, against the real libraries."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_ppo_variants import (
    ConfigError,
    EnvPoolVecEnv,
    GymnasiumVecEnv,
    LeanVecNormalize,
    PPOVariant,
    evaluate_policy,
    load_config,
    train,
)
from tests.helpers import VECTOR, NoiseEnv, small_model
from tests.toy_envs import Measured


@pytest.mark.parametrize(
    ("cls", "mode", "space"),
    [
        *(
            (SyncVectorEnv, mode, space)
            for mode in AutoresetMode
            for space in (VECTOR, spaces.Dict(a=VECTOR, b=spaces.Discrete(3)))
        ),
        (AsyncVectorEnv, AutoresetMode.NEXT_STEP, VECTOR),
    ],
)
def test_every_autoreset_mode_gives_dummy_vec_envs_steps(cls, mode, space):
    def make():
        return Measured(NoiseEnv(observation_space=space))

    options = {"context": "fork"} if cls is AsyncVectorEnv else {"copy": False}
    ours, theirs = (
        GymnasiumVecEnv(cls([make] * 3, autoreset_mode=mode, **options)),
        DummyVecEnv([lambda: Monitor(make())] * 3),
    )
    ours.seed(5), theirs.seed(5)
    np.testing.assert_equal(ours.reset(), theirs.reset())
    actual, expected = ([env.step(np.arange(3)) for _ in range(40)] for env in (ours, theirs))
    for step in actual + expected:
        for info in step[3]:
            if record := info.get("episode"):
                info["episode"] = round(record["r"], 6), record["l"]  # as Monitor rounds it
    np.testing.assert_equal([(*step[:3], list(step[3])) for step in actual], expected)
    assert {info["TimeLimit.truncated"] for step in actual for info in step[3] if "episode" in info} == {True, False}
    assert (ours.get_attr("age"), ours.has_attr("action_masks")) == (theirs.get_attr("age"), False)
    ours.close()


class Counted(gym.Env):
    """Episodes of a set length, with tiny rewards."""

    observation_space, action_space = spaces.Box(-100, 100, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length, self.episodes = length, 0

    def reset(self, *, seed=None, options=None):
        self.age, self.episodes = 0, self.episodes + 1
        return np.float32([0, self.length]), {"number": self.episodes}

    def step(self, action):
        self.age += 1
        info = {"age": self.age, "is_success": self.age > 2}
        return np.float32([self.age, self.length]), 1e-9, self.age == self.length, False, info


def counted(**options):
    return SyncVectorEnv([lambda: Counted(3), lambda: Counted(5)], **options)


def play(env, n_steps):
    env.reset()
    return [env.step(np.zeros((env.num_envs, *env.action_space.shape), env.action_space.dtype)) for _ in range(n_steps)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, vector.DictInfoToList])
def test_infos_and_records_follow_each_episode(mode, wrap):
    env, records = GymnasiumVecEnv(wrap(counted(autoreset_mode=mode))), []
    env.on_episode = lambda index, record: records.append((index, record["l"], record["r"], record["is_success"]))
    steps = play(env, 6)
    assert env.reset_infos == [{"number": 3}, {"number": 2}]
    assert [step[3][1]["age"] for step in steps] == [1, 2, 3, 4, 5, 1]
    assert steps[4][3][1]["episode"]["r"] == pytest.approx(5e-9, abs=1e-20)
    env.reset()  # which cuts the second env's episode short, while the first one's has not begun
    assert [(index, length, round(total * 1e9), success) for index, length, total, success in records] == [
        (0, 3, 3, 1),
        (1, 5, 5, 1),
        (0, 3, 3, 1),
        (1, 1, 1, 0),
    ]


def test_an_envs_own_episode_key_is_not_taken_for_a_record():
    class Numbered(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"episode": 3}

    model = small_model(GymnasiumVecEnv(SyncVectorEnv([lambda: Numbered(Counted(5))] * 2))).learn(64)
    assert [record["l"] for record in model.ep_info_buffer] == [5] * 12


def test_gymnasiums_stateful_wrappers_keep_the_other_envs_state():
    statistics = vector.RecordEpisodeStatistics(counted())
    rewards = vector.NormalizeReward(statistics, gamma=1.0)
    observations = vector.NormalizeObservation(rewards)
    steps = play(GymnasiumVecEnv(observations), 9)
    assert list(statistics.length_queue) == [3, 5, 3, 3]
    assert rewards.accumulated_reward[1] >= 3.99e-9  # four steps, over a restart of the first env

    seen = np.array([[[0, 3], [0, 5]]] + [[[t % 3 + 1, 3], [t % 5 + 1, 5]] for t in range(9)]).reshape(-1, 2)
    last, _, _, infos = steps[-1]
    expected = (np.array([[0, 3], [4, 5], [3, 3]]) - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose([*last, infos[0]["terminal_observation"]], expected, atol=1e-3)


def test_the_native_cartpole_restarts_under_wrappers():
    def doubled():
        env = gym.make_vec("CartPole-v1", 4)
        return vector.TransformObservation(vector.RecordEpisodeStatistics(env), lambda batch: 2 * batch)

    wrapped, plain = GymnasiumVecEnv(doubled()), native_cartpole(4)
    wrapped.seed(0), plain.seed(0)
    for ours, theirs in zip(play(wrapped, 40), play(plain, 40), strict=True):
        np.testing.assert_equal((ours[0], ours[2]), (2 * theirs[0], theirs[2]))


def native_cartpole(n_envs, limit=500):
    return GymnasiumVecEnv(gym.make_vec("CartPole-v1", n_envs, max_episode_steps=limit))


def pooled_cartpole(n_envs, limit=500):
    return EnvPoolVecEnv("CartPole-v1", n_envs, max_episode_steps=limit, num_threads=2)


@pytest.mark.parametrize("make", [native_cartpole, pooled_cartpole])
def test_each_transition_is_one_of_gymnasiums_cartpole(make):
    env, single, draw = make(8, limit=15), gym.make("CartPole-v1").unwrapped, np.random.default_rng(0)
    env.seed(0)
    observations, ages, endings = env.reset(), np.zeros(8), set()
    for _ in range(60):
        actions = draw.integers(2, size=8)
        following, rewards, dones, infos = env.step(actions)
        ages += 1
        for i in range(8):
            single.state, single.steps_beyond_terminated = observations[i].astype(float), None
            expected, reward, terminated, _, _ = single.step(actions[i])
            np.testing.assert_allclose(
                infos[i]["terminal_observation"] if dones[i] else following[i], expected, atol=1e-5
            )
            assert (rewards[i], dones[i]) == (reward, terminated or ages[i] == 15)
            # EnvPool reports a fall in the very last step as a time-out.
            if not (make is pooled_cartpole and terminated and ages[i] == 15):
                assert infos[i]["TimeLimit.truncated"] == (ages[i] == 15 and not terminated)
            if dones[i]:
                assert infos[i]["episode"]["r"] == infos[i]["episode"]["l"] == ages[i]
                assert np.abs(following[i]).max() <= 0.05
                endings.add(terminated)
        observations, ages[dones] = following, 0
    assert endings == {True, False}


@pytest.mark.parametrize("make", [native_cartpole, pooled_cartpole])
def test_a_seed_fixes_the_run_under_sb3s_wrappers(make):
    def run(seed):
        model = small_model(VecFrameStack(LeanVecNormalize(make(4)), 2), seed=seed).learn(256)
        return evaluate_policy(
            model, model.env, 4, return_episode_rewards=True
        ), model.rollout_buffer.observations.tolist()

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize("kind", ["gymnasium", "envpool"])
def test_python_work_does_not_grow_with_the_envs_while_nothing_ends(kind):
    def lines_run(n_envs):
        make = native_cartpole if kind == "gymnasium" else pooled_cartpole
        model = PPOVariant("MlpPolicy", LeanVecNormalize(make(n_envs)), n_steps=4, batch_size=4, seed=0).learn(1)
        (_, callback), lines = model._setup_learn(1), []

        def trace(frame, event, _):
            lines.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            model.collect_rollouts(model.env, callback, model.rollout_buffer, 4)
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(512) < lines_run(4) + 100


def test_a_vector_env_that_cannot_reset_in_part_is_refused():
    class Own(CartPoleVectorEnv):
        pass

    with pytest.raises(ValueError, match=r"reset_mask.*SAME_STEP"):
        small_model(GymnasiumVecEnv(Own(8))).learn(1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "env"), [("subproc", "CartPole-v1"), ("gymnasium", "CartPole-v1"), ("envpool", "Pendulum-v1")]
)
def test_the_command_takes_each_kind(kind, env, cli):
    options = [
        "--hyperparams",
        "n_envs:1" if kind == "subproc" else "n_envs:2",
        "n_steps:256",
        "final_eval_episodes:1",
        "--eval-freq",
        0,
    ]
    assert cli("train", "--env", env, "--vec-env", kind, "-n", 512, "--run-dir", "run", *options)[0] == 0
    assert load_config(conf_file="run/config.yml")["vec_env"] == kind
    with open("run/episodes.csv") as file:
        assert len(file.readlines()) > 2


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (
            "CartPole-v1",
            {"vec_env": "envpool", "env_wrapper": "tests.toy_envs.Signs"},
            "envpool.*cannot combine with env_wrapper",
        ),
        (
            "Hopper-v5",
            {
                "vec_env": "envpool",
                "env_kwargs": {"exclude_current_positions_from_observation": False},
                "eval_env_kwargs": {"healthy_reward": 1},
            },
            r"shape \(12,\).*\(11,\)",
        ),
        ("Toy-v0", {"vec_env": "envpool", "gym_packages": "tests.toy_envs"}, "EnvPool has no env 'Toy-v0'"),
    ],
)
def test_what_a_batched_env_cannot_do_is_named(env, overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(load_config(env, **overrides))
