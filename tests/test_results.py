"""The recorded scores are those of the configs that ship, and the manual quotes them."""

import math

import pandas as pd
import pytest

from sb3_ppo_variants import load_config, load_suite
from tests.helpers import ROOT, zoo_configs

LINES = (ROOT / "docs/results.md").read_text("utf-8").splitlines()


def recorded(suite):
    return pd.read_csv(ROOT / f"benchmarks/results/{suite}.csv")


def steps_taken(config):
    rollout = config["n_steps"] * config["n_envs"]
    return math.ceil(config["n_timesteps"] / rollout) * rollout


@pytest.mark.parametrize("suite", ["configs", "configs_zoo"])
def test_each_run_of_the_suite_has_its_row(suite):
    expected = [(each.env_id, each["objective"], each["seed"], steps_taken(each)) for each in load_suite(suite)]
    assert sorted(recorded(suite).drop(columns="score").itertuples(index=False, name=None)) == sorted(expected)


@pytest.mark.parametrize("suite", ["configs", "configs_zoo"])
def test_the_manual_quotes_the_recorded_scores(suite):
    for (env, _), scores in recorded(suite).groupby(["env", "objective"])["score"]:
        cell = "{:,.{digits}f} ({:,.{digits}f})".format(scores.mean(), scores.min(), digits=int(scores.mean() < 1000))
        assert any(line.startswith(f"| {env} ") and cell in line for line in LINES), (env, cell)


@pytest.mark.slow
def test_without_our_values_an_entry_is_the_zoos():
    for ours in load_suite("configs_zoo", seeds=1):
        theirs = load_config(ours.env_id, zoo_configs() / "ppo.yml", objective=ours["objective"], seed=0)
        assert ours.comparable() == theirs.comparable()
