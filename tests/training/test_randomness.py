"""A seed fixes a run, and the run's random numbers are nobody else's."""

import io
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import set_random_seed

from sb3_ppo_variants import PPOVariant
from tests.helpers import Calls, NoiseEnv, assert_identical, noise_env, small_model, weights_of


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


class GlobalProblems(NoiseEnv):
    """Draws each episode's problem from the global generators, as many hand-written envs do."""

    def __init__(self):
        super().__init__()
        self.problems = set()

    def reset(self, **kwargs):
        self.problems |= {random.random(), np.random.rand(), th.rand(1, dtype=th.float64).item()}
        return super().reset(**kwargs)


def loaded_with_a_seed(model):
    model.save(file := io.BytesIO())
    return PPOVariant.load(file, model.env, "cpu", seed=5)


SEEDINGS = {
    "constructor": lambda model: model,
    "set_random_seed": lambda model: model.set_random_seed(5) or model,
    "load": loaded_with_a_seed,
    "the caller uses the same seed": lambda model: set_random_seed(0) or model,
}


@pytest.mark.parametrize("seeding", SEEDINGS)
def test_evaluation_does_not_replay_trainings_problems(engine, seeding):
    def problems():
        trained_on, evaluated_on = GlobalProblems(), GlobalProblems()
        model = SEEDINGS[seeding](small_model(trained_on, engine=engine))
        for _ in range(2):
            evaluate_policy(model.learn(64, reset_num_timesteps=False), evaluated_on, 8, warn=False)
        return trained_on.problems, evaluated_on.problems

    trained_on, evaluated_on = problems()
    assert min(len(trained_on), len(evaluated_on)) > 40
    assert not trained_on & evaluated_on
    assert problems() == (trained_on, evaluated_on)


@pytest.mark.slow
@pytest.mark.parametrize(("action", "kwargs"), [("discrete", {}), ("box", {"use_sde": True, "sde_sample_freq": 4})])
def test_fused_models_that_are_built_and_trained_in_threads_repeat_their_runs(action, kwargs):
    def run(seed):
        return weights_of(small_model(noise_env(action), engine="fused", seed=seed, **kwargs).learn(640))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            together = list(threads.map(run, range(6)))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(together, [run(seed) for seed in range(6)])


@pytest.mark.parametrize("kwargs", [{}, {"use_sde": True, "sde_sample_freq": 4}])
def test_what_a_callback_draws_does_not_change_a_fused_run(kwargs):
    def draw(_):
        np.random.rand(), th.rand(1)

    plain, drawing = (
        small_model(noise_env("box"), engine="fused", **kwargs).learn(128, c) for c in (None, Calls(draw))
    )
    assert_identical(drawing, plain)
