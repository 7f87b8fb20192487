"""A run that diverged, or that has no score, never wins."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_ppo_variants import report, train, tune
from sb3_ppo_variants.runs.evaluation import final_seed
from tests.helpers import toy_config
from tests.toy_envs import Toy

pytestmark = pytest.mark.filterwarnings("ignore:.*(no value|no score)")
QUICK = {"n_jobs": 1, "final_seeds": 3, "n_finalists": 2}


class Stiff(Toy):
    """It pays well at first. In the runs that ``blows`` names, the simulator then blows up."""

    def __init__(self, pay=1.0, blows="never"):
        super().__init__(pay, fault_at=200)
        self.blows = blows

    def reset(self, *, seed=None, options=None):
        if seed is not None and seed != 0 and {"never": False, "fresh": True, "odd": seed % 2}[self.blows]:
            self.fault = "nan"
        return super().reset(seed=seed)


class Costly(gym.Wrapper):
    """Reports a cost in the episodes whose seeds are in ``range(first, first + 100)``, and ``otherwise`` in others."""

    def __init__(self, env, otherwise, first=None):
        super().__init__(env)
        self.otherwise, self.first = otherwise, first

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.cost = 5.0 if self.first and 0 <= seed - self.first < 100 else self.otherwise
        return self.env.reset(seed=seed)

    def step(self, action):
        return *self.env.step(action)[:4], {} if self.cost == "missing" else {"cost": float(self.cost)}


gym.register("Stiff-v0", Stiff, max_episode_steps=5)


def costly(otherwise, first=None, **overrides):
    wrapper = {Costly: {"otherwise": otherwise, "first": first}}
    keys = {"metrics": ["cost"], "best_metric": "cost", "minimize": True, "n_timesteps": 128}
    return toy_config(env_wrapper=wrapper, **keys | overrides)


@pytest.mark.slow
@pytest.mark.parametrize(("blows", "failures"), [("fresh", {3}), ("odd", {1, 2})])
def test_a_finalist_that_diverges_loses_and_is_named(blows, failures, tmp_path):
    space = {"env_kwargs": [{"pay": 100.0, "blows": blows}]}
    result = tune(toy_config("Stiff-v0", n_timesteps=256), tmp_path, search_space=space, **QUICK)
    winner, loser = result.finalists
    assert (winner.is_base, winner.failures, loser.failures in failures, loser.search_score > 100) == (
        True,
        0,
        True,
        True,
    )
    assert f"Trial 1: {loser.failures} of 3 runs diverged" in (tmp_path / "best.yml").read_text()
    assert pd.read_csv(tmp_path / "finalists.csv")["failures"].tolist() == [0, loser.failures]

    # They are one task, whatever their env_kwargs, and there too a diverged run is the worst.
    comparison = report(tmp_path / "finalists").comparison
    assert (comparison.envs, comparison.settings) == (["Stiff-v0"], ["trial_0", "trial_1"])
    assert sorted(comparison.scores["Stiff-v0", "trial_1"])[: loser.failures] == [min(winner.scores)] * loser.failures


@pytest.mark.slow
def test_there_is_no_winner_when_all_fail(tmp_path):
    config = toy_config("Stiff-v0", n_timesteps=256, env_kwargs={"blows": "fresh"})
    result = tune(config, tmp_path, search_space={"env_kwargs.pay": [100.0]}, **QUICK)
    assert (result.verdict.startswith("There is no winner"), result.best["env_kwargs"]) == (True, {"blows": "fresh"})


@pytest.mark.slow
def test_a_trial_without_a_finite_score_is_no_finalist(tmp_path):
    choices = [[{f"{__name__}.Costly": {"otherwise": each}}] for each in ("nan", "-inf", "missing", 3)]
    result = tune(costly(7), tmp_path, search_space={"env_wrapper": choices}, **QUICK | {"final_seeds": 1})
    assert sorted(pd.read_csv(tmp_path / "trials.csv")["outcome"]) == ["complete"] * 2 + ["no score"] * 3
    assert [each.scores for each in result.finalists] == [[3], [7]]


@pytest.mark.parametrize("otherwise", ["nan", "-inf", "missing"])
def test_an_evaluation_without_a_finite_score_is_not_the_best(otherwise, tmp_path):
    summary = train(costly(otherwise, first=final_seed({"seed": 0})), tmp_path).summary
    assert (summary["best"], summary["evaluations"], summary["score"]) == (None, [], 5)
    json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_a_report_counts_a_missing_score_as_the_worst_and_says_so(tmp_path):
    for name, cost in {"a": 2, "b": 9, "c": "nan"}.items():
        train(costly(cost, name=name), tmp_path / name)
    result = report(tmp_path, score="cost")
    assert [scores.item() for scores in result.comparison.scores.values()] == [2, 9, 9]
    assert ["counted as the task's worst" in line for line in result.problems] == [True]


@pytest.mark.slow
def test_a_minimised_reward_counts_in_reports_and_in_stopping(tmp_path):
    for name, pay in {"cheap": 1, "dear": 100}.items():
        wrapper = {"tests.toy_envs.Altered": {"pay": pay}}
        config = toy_config(name=name, env_wrapper=wrapper, minimize=True, stop_reward=20, learning_rate=0)
        assert train(config, tmp_path / name).summary["status"] == ("stopped" if pay == 1 else "finished")
    means = report(tmp_path).comparison.normalised_means
    assert np.array([means["cheap"].value, means["dear"].value]).tolist() == [1, 0]
