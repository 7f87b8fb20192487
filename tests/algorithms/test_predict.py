"""``predict`` through the kernels gives what the policy itself gives, whatever is done to the policy."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ppo_variants import MaskablePPOVariant, evaluate_policy
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, NoiseEnv, noise_env, run_python, small_model
from tests.model_cases import MIXED

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
ROWS = np.random.default_rng(0).uniform(-2, 3, (300, 5)).astype(np.float32)


def lively_model(action="box", observation=VECTOR, **kwargs):
    policy = "MultiInputPolicy" if isinstance(observation, spaces.Dict) else "MlpPolicy"
    model = small_model(noise_env(action, observation), policy, **kwargs)
    model.policy.action_net.weight.data.normal_(std=0.3)
    return model


def check_same(model, observation):
    actual, expected = (each.predict(observation, deterministic=True)[0] for each in (model, model.policy))
    assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    return actual


def is_fused(model):
    return model._predictor._known[2] is not None


@pytest.mark.parametrize(
    ("action", "observation"),
    [
        *((action, VECTOR) for action in [*ACTION_SPACES, spaces.Box(-0.4, 0.4, (2, 2), np.float64)]),
        *(("box", space) for space in [spaces.Discrete(7), spaces.MultiDiscrete([2, 3]), IMAGE, MIXED]),
    ],
)
def test_one_observation_and_batches(action, observation):
    model = lively_model(action, observation)
    observation.seed(0)
    for one in [observation.sample() for _ in range(10)]:
        check_same(model, one)
    check_same(model, model.env.reset())
    assert is_fused(model)


def test_unusual_input_goes_to_the_policy():
    model = lively_model()
    for observation in (ROWS, ROWS[::2], ROWS.astype(float), ROWS[0].tolist(), np.asfortranarray(ROWS)):
        check_same(model, observation)
    for observation, message in [
        (ROWS[:, :4], "Unexpected observation shape"),
        ((ROWS[0], {}), "tuple"),
        (ROWS * np.nan, "constraint"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(observation)


def double(module, inputs, outputs):
    return 2 * outputs


EDITS = {
    "in place": lambda policy, _: policy.action_net.bias.data.add_(0.3),
    "rebound": lambda policy, _: policy.load_from_vector(policy.parameters_to_vector() / 2),
    "transposed": lambda policy, _: setattr(weight := policy.mlp_extractor.policy_net[2].weight, "data", weight.data.T),
    "new parameter": lambda policy, _: setattr(policy.action_net, "bias", nn.Parameter(th.ones(3) / 3)),
    "new layer": lambda policy, _: policy.mlp_extractor.policy_net.__setitem__(1, nn.ReLU()),
    "unknown layer": lambda policy, _: policy.mlp_extractor.policy_net.append(nn.Softplus()),
    "hook": lambda policy, _: policy.action_net.register_forward_hook(double),
    "own method": lambda policy, _: setattr(policy, "_predict", lambda obs, deterministic: obs[:, :3] / 4),
    "own mode": lambda policy, _: setattr(policy.action_dist, "mode", lambda: policy.action_dist.distribution.mean / 2),
    "patched class": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
    "patched policy": lambda _, patch: patch.setattr(
        ActorCriticPolicy, "_predict", lambda _, obs, **__: obs[:, :3] / 4
    ),
    "new bounds": lambda policy, _: setattr(policy, "action_space", spaces.Box(-0.1, 0.1, (3,))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_each_change_to_the_policy_counts_at_once(edit, monkeypatch):
    model = lively_model()
    before = check_same(model, ROWS)
    EDITS[edit](model.policy, monkeypatch)
    assert not np.allclose(check_same(model, ROWS), before, atol=1e-2)


def test_predicting_follows_training_and_leaves_the_weights_where_they_are():
    model = lively_model()
    addresses = [parameter.data_ptr() for parameter in model.policy.parameters()]
    with th.inference_mode():
        before = check_same(model, ROWS)
    assert [parameter.data_ptr() for parameter in model.policy.parameters()] == addresses
    assert not np.allclose(check_same(copy.deepcopy(model.learn(128)), ROWS), before)
    check_same(model, ROWS)


def test_sampling_follows_the_policy_and_torchs_seed():
    model = lively_model("discrete")
    probabilities = model.policy.get_distribution(th.tensor(ROWS[:1])).distribution.probs[0].detach().double().numpy()
    draws = []
    for _ in range(2):
        th.manual_seed(0)
        draws.append(model.predict(ROWS[[0] * 4000])[0])
    assert np.array_equal(*draws)
    assert stats.chisquare(np.bincount(draws[0], minlength=4), 4000 * probabilities / probabilities.sum()).pvalue > 1e-3


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_gsde_uses_the_policys_own_noise(rows):
    model = lively_model(use_sde=True, policy_kwargs={"log_std_init": -3})
    model.policy.reset_noise(2)
    np.testing.assert_allclose(model.predict(ROWS[:rows])[0], model.policy.predict(ROWS[:rows])[0], atol=1e-5)
    assert is_fused(model)


FIRST_CALLS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from sb3_ppo_variants import PPOVariant

sys.setswitchinterval(1e-6)
rows, barrier = np.random.default_rng(0).normal(size=(4, 100, 3)).astype(np.float32), threading.Barrier(4)
for engine in ("auto", "torch"):
    model = PPOVariant("MlpPolicy", "Pendulum-v1", engine=engine, seed=0, device="cpu")

    def serve(own):
        barrier.wait()
        return [model.predict(row, deterministic=True)[0] for row in own]

    assert ("numba" in sys.modules) == (engine == "torch")
    with ThreadPoolExecutor(4) as pool:
        actions = np.concatenate(list(pool.map(serve, rows)))
    np.testing.assert_allclose(actions, model.policy.predict(rows.reshape(-1, 3), deterministic=True)[0], atol=1e-6)
"""


@pytest.mark.slow
def test_threads_can_share_a_model_from_the_first_call_on():
    run_python(FIRST_CALLS)


def test_threads_evaluate_one_masked_model_each_with_its_own_envs_masks():
    barrier = threading.Barrier(2)

    class OneLegalAction(NoiseEnv):
        def action_masks(self):
            return np.arange(4) == self.legal

        def reset(self, **kwargs):
            barrier.wait(60)  # so that both evaluations are under way
            return super().reset(**kwargs)

        def step(self, action):
            return self.observation_space.sample(), float(action == self.legal), True, False, {}

    envs = [OneLegalAction(), OneLegalAction()]
    envs[0].legal, envs[1].legal = 0, 1
    model = MaskablePPOVariant("MlpPolicy", envs[0], device="cpu")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda env: evaluate_policy(model, env, 5, warn=False)[0], envs)) == [1, 1]
