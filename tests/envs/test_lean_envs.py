"""The lean vector env and normaliser give SB3's very bits."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, sync_envs_normalization

from sb3_ppo_variants import LeanDummyVecEnv, LeanVecNormalize, PPOVariant, train
from sb3_ppo_variants.envs import normalizer
from tests.helpers import IMAGE, VECTOR, NoiseEnv, noise_env, toy_config

SPACES = {
    "vector": VECTOR,
    "float64": spaces.Box(-1e3, 1e3, (2, 3), np.float64),
    "one": spaces.Box(0, 1, (1,)),
    "scalar": spaces.Box(0, 1, ()),
    "image": IMAGE,
    "dict": spaces.Dict(a=VECTOR, b=spaces.Discrete(3)),
}


def check_same_steps(lean, stock, n_steps=30):
    lean.seed(0), stock.seed(0)
    np.testing.assert_equal(lean.reset(), stock.reset())
    actions = np.arange(stock.num_envs) % 4
    # Compared at the end, so that a later step would be caught changing an earlier result.
    actual, expected = ([env.step(actions) for _ in range(n_steps)] for env in (lean, stock))
    for step in actual + expected:
        for info in step[3]:
            info.get("episode", {}).pop("t", None)
    np.testing.assert_equal(actual, expected)
    assert [type(part) for part in actual[0]] == [type(part) for part in expected[0]]
    assert [getattr(part, "dtype", None) for part in actual[0]] == [
        getattr(part, "dtype", None) for part in expected[0]
    ]


@pytest.mark.parametrize("space", [*SPACES.values(), spaces.Discrete(5), spaces.Tuple([VECTOR, spaces.Discrete(2)])])
def test_the_vector_env_matches(space):
    check_same_steps(*(cls([lambda: NoiseEnv(observation_space=space)] * 3) for cls in (LeanDummyVecEnv, DummyVecEnv)))


class Reusing(gym.Wrapper):
    def __init__(self):
        super().__init__(NoiseEnv())
        self.array, self.items = np.zeros(2), []

    def step(self, action):
        self.array += 1
        self.items.append(1)
        return *self.env.step(action)[:4], {
            "array": self.array,
            "nested": {"items": self.items},
            "number": np.float64(1),
        }


def test_infos_do_not_change_when_the_env_reuses_their_parts():
    check_same_steps(LeanDummyVecEnv([Reusing]), DummyVecEnv([Reusing]))


@pytest.mark.parametrize("n_envs", [1, 2, 11])
@pytest.mark.parametrize(
    ("space", "options"),
    [
        *((name, {"norm_obs_keys": ["a"]} if name == "dict" else {}) for name in SPACES),
        ("vector", {"clip_obs": 0.5, "clip_reward": 0.3, "gamma": 0.5, "epsilon": 0.1}),
        ("vector", {"training": False}),
        ("vector", {"norm_obs": False, "norm_reward": False}),
    ],
)
def test_the_normaliser_matches(space, options, n_envs):
    lean, stock = (
        cls(DummyVecEnv([lambda: NoiseEnv(observation_space=SPACES[space])] * n_envs), **options)
        for cls in (LeanVecNormalize, VecNormalize)
    )
    check_same_steps(lean, stock)
    np.testing.assert_equal(normalizer.state_of(lean), normalizer.state_of(stock))
    np.testing.assert_equal(
        *((env.get_original_obs(), env.get_original_reward(), env.returns) for env in (lean, stock))
    )


def test_statistics_files_go_both_ways(tmp_path):
    lean = LeanVecNormalize(noise_env())
    lean.reset(), lean.step(np.zeros(2, int))
    lean.save(tmp_path / "ours.pkl")
    assert b"sb3_ppo_variants" not in (tmp_path / "ours.pkl").read_bytes()
    stock = VecNormalize.load(tmp_path / "ours.pkl", noise_env())
    stock.save(tmp_path / "theirs.pkl")
    again = LeanVecNormalize.load(tmp_path / "theirs.pkl", noise_env())
    assert (type(stock), type(again), type(lean)) == (VecNormalize, LeanVecNormalize, LeanVecNormalize)
    np.testing.assert_equal(normalizer.state_of(again), normalizer.state_of(lean))
    check_same_steps(again, stock)
    sync_envs_normalization(stock, lean)
    np.testing.assert_equal(normalizer.state_of(lean), normalizer.state_of(stock))


@pytest.mark.slow
def test_they_are_used_wherever_we_build_the_env_and_nowhere_else():
    assert type(PPOVariant("MlpPolicy", "CartPole-v1").env) is LeanDummyVecEnv
    assert type(PPOVariant("CnnPolicy", NoiseEnv(observation_space=IMAGE)).env.unwrapped) is LeanDummyVecEnv
    env = train(toy_config(normalize=True)).model.env
    assert (type(env), type(env.unwrapped)) == (LeanVecNormalize, LeanDummyVecEnv)
    own = VecNormalize(noise_env())
    assert PPOVariant("MlpPolicy", own).env is own
    assert (type(own), type(own.venv)) == (VecNormalize, DummyVecEnv)


def test_pooled_statistics_are_those_of_one_normaliser_that_saw_everything():
    batches = np.random.default_rng(0).normal([[[1e6]], [[1e6 + 3]], [[1e6 - 2]]], 2, (3, 50, 5))

    def after(*indices):
        env = VecNormalize(noise_env())
        for index in indices:
            env.obs_rms.update(batches[index]), env.ret_rms.update(batches[index, :, 0])
        return normalizer.state_of(env)

    actual, expected = normalizer.pooled(after(0), [after(0, 1), after(0, 2)]), after(0, 1, 2)
    for ours, theirs in [
        (actual["returns"], expected["returns"]),
        (actual["observations"][0], expected["observations"][0]),
    ]:
        for name in ("mean", "var", "count"):
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-9)
