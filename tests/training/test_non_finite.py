"""No NaN or infinity reaches the weights, the optimizer or the normaliser."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ppo_variants import NonFiniteError, Objective, PPOVariant, load_agent
from tests.helpers import (
    ACTION_SPACES,
    OBJECTIVES,
    VECTOR,
    Calls,
    NoiseEnv,
    collect,
    noise_env,
    small_model,
    state_of,
    weights_of,
)

# Arithmetic on the injected values, in SB3's normaliser.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:(numpy|stable_baselines3)")


class Spoiled(gym.Wrapper):
    def __init__(self, quantity, value, at_step=40, ends=False, observation_space=VECTOR):
        super().__init__(NoiseEnv(observation_space=observation_space))
        self.quantity, self.value, self.countdown, self.ends = quantity, value, at_step, ends

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.countdown -= 1
        if self.countdown:
            return observation, reward, *rest
        if self.quantity == "observation":
            (observation["b"] if isinstance(observation, dict) else observation)[2] = self.value
        return observation, self.value if self.quantity == "reward" else reward, False, self.ends, {}


def check_refusal(model, action, quantity, timestep, tmp_path):
    before = state_of(model)
    with pytest.raises(NonFiniteError, match=f"{quantity} at timestep {timestep}:") as caught:
        action()
    assert (caught.value.quantity, caught.value.timestep) == (quantity, timestep)
    model.save(tmp_path / "model")
    for kept in (model, PPOVariant.load(tmp_path / "model", device="cpu")):
        th.testing.assert_close(state_of(kept), before, rtol=0, atol=0, check_device=False)
    return str(caught.value)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("quantity", ["observation", "reward"])
def test_a_bad_step(engine, quantity, value, normalize, tmp_path):
    env = DummyVecEnv([NoiseEnv, lambda: Spoiled(quantity, value)])
    model = small_model(VecNormalize(env) if normalize else env, engine=engine).learn(64)
    observation = np.ones(5, np.float32)
    check_refusal(model, lambda: model.learn(64, reset_num_timesteps=False), quantity, 80, tmp_path)

    assert load_agent(tmp_path / "model").predict(observation)[0] in range(4)
    assert np.isfinite(weights_of(model.learn(64, reset_num_timesteps=False))).all()


def test_the_message_says_where(tmp_path):
    env = DummyVecEnv([lambda: Spoiled("observation", np.nan, 3, observation_space=spaces.Dict(a=VECTOR, b=VECTOR))])
    model = small_model(env, "MultiInputPolicy")
    assert "env 0 has nan under key 'b' at index [2]" in check_refusal(model, model.learn, "observation", 3, tmp_path)


def test_a_bad_final_observation(engine, tmp_path):
    model = small_model(DummyVecEnv([NoiseEnv, lambda: Spoiled("observation", np.nan, 3, ends=True)]), engine=engine)
    assert "env 1" in check_refusal(model, model.learn, "observation", 6, tmp_path)


def test_a_bad_first_observation(engine, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.wrappers.TransformObservation(NoiseEnv(), lambda x: x * np.nan, None)]))
    model = small_model(env, engine=engine)
    check_refusal(model, model.learn, "observation", 0, tmp_path)
    assert np.isfinite(env.obs_rms.mean).all()


def test_huge_finite_numbers_and_repaired_steps_pass(engine):
    assert small_model(Spoiled("observation", 1e30, 3), engine=engine).learn(32).num_timesteps == 32
    repair = Calls(lambda callback: np.nan_to_num(callback.locals["rewards"], copy=False))
    assert small_model(Spoiled("reward", np.nan, 3), engine=engine).learn(32, repair).num_timesteps == 32


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_overflowing_ratio(engine, objective, tmp_path):
    model = collect(small_model(engine=engine, objective=objective).learn(64))
    model.rollout_buffer.log_probs[:] = -200
    assert "ratio overflowed" in check_refusal(model, model.train, "loss", 64, tmp_path)


def test_an_overflowing_gradient_under_a_finite_loss(engine, tmp_path):
    model = collect(small_model(engine=engine, normalize_advantage=False).learn(64))
    model.rollout_buffer.advantages[:] = 1e30
    check_refusal(model, model.train, "gradient", 64, tmp_path)


def test_a_users_objective_with_a_nan_gradient(tmp_path):
    class Kinked(Objective):
        def loss(self, ratio, advantage, kl):
            return (0 * ratio).sqrt()

    model = small_model(objective=Kinked())
    check_refusal(model, model.learn, "gradient", 64, tmp_path)


@pytest.mark.parametrize("action", ACTION_SPACES)
def test_no_action_is_taken_from_a_broken_policy(engine, action):
    model = small_model(noise_env(action), engine=engine)
    model.policy.action_net.bias.data[0] = np.nan
    with pytest.raises(NonFiniteError, match="policy output at timestep 0"):
        model.learn(64)


def test_torchs_own_checks_are_back_on_afterwards():
    model = collect(small_model(engine="torch"))
    model.rollout_buffer.returns[:] = np.nan
    with pytest.raises(NonFiniteError):
        model.train()
    with pytest.raises(ValueError, match="invalid values"):
        model.predict(np.full(5, np.nan))


def test_the_error_crosses_processes():
    error = pickle.loads(pickle.dumps(NonFiniteError("loss", 5, "why")))
    assert isinstance(error, ValueError)
    assert "loss at timestep 5: why" in str(error)
