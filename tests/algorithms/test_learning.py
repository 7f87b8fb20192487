"""The defaults learn. benchmarks/learning.py has the longer runs, over more seeds."""

import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ppo_variants import PPOVariant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("objective", ["clip", "fixed_kl", "adaptive_kl"])
@pytest.mark.parametrize(
    ("env_id", "timesteps", "goal"), [("CartPole-v1", 100_000, 475), ("InvertedPendulum-v5", 200_000, 950)]
)
def test_defaults_solve(env_id, timesteps, goal, objective):
    model = PPOVariant("MlpPolicy", env_id, objective=objective, seed=0).learn(timesteps)
    assert evaluate_policy(model, make_vec_env(env_id, 5, seed=1000), 5)[0] >= goal
