import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from sb3_ppo_variants import RunInterrupted, report, train
from sb3_ppo_variants.reports import statistics
from tests.helpers import toy_config

NASTY = "=1+1|<b>$\\x$</b>\n[a](b) _c_"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for env in ("Toy-v0", "OtherToy-v0"):
        for seed in range(5):
            train(toy_config(env, seed=seed, learning_rate=0.01, objective="adaptive_kl"), root / env / f"kl{seed}")
            config = toy_config(env, seed=seed, learning_rate=0, name=NASTY)
            answers = iter([False] * 5 + [(env, seed) == ("Toy-v0", 4)] * 9)
            try:
                train(config, root / env / f"still{seed}", should_stop=answers.__next__)
            except RunInterrupted:
                with (root / env / f"still{seed}" / "episodes.csv").open("a") as file:
                    file.write("32")  # a row that a kill cut short
    return root


@pytest.mark.slow
def test_scores_curves_and_the_short_run(sweep, tmp_path):
    result = report(sweep, tmp_path)
    runs, scores = (
        pd.read_csv(tmp_path / "runs.csv"),
        pd.read_csv(tmp_path / "scores.csv").set_index(["env", "setting"]),
    )
    pd.testing.assert_series_equal(
        runs.groupby(["env", "setting"])["score"].mean(), scores["mean"].sort_index(), check_names=False
    )
    assert sorted(scores["seeds"]) == [4, 5, 5, 5]
    assert ((scores["low"] < scores["mean"]) & (scores["mean"] < scores["high"])).all()
    (problem,) = result.problems
    assert "seed 4 (Toy-v0/still4): unfinished at 320 of 640 steps" in problem
    assert result.comparison.improvements["adaptive_kl", NASTY].value > 0.8

    steps, curve = result.comparison.curve("Toy-v0", NASTY, "reward")
    last = [pd.read_csv(sweep / f"Toy-v0/still{seed}/episodes.csv")["reward"][-100:].mean() for seed in range(4)]
    assert (steps[-1], curve.value[-1]) == pytest.approx((640, np.mean(last)))
    pictures = {"learning_curves", "kl", "approx_kl", "kl_coef", "final_scores", "aggregates"}
    assert {path.stem for path in tmp_path.glob("*.png")} == pictures


@pytest.mark.slow
def test_names_stay_text(sweep, tmp_path):
    html = MarkdownIt().enable("table").render(report(sweep, tmp_path).page.read_text())
    assert "<td>=1+1|&lt;b&gt;$\\x$&lt;/b&gt; [a](b) _c_</td>" in html
    assert [tag for tag in ("<b>", "<a ", "<em>") if tag in html] == []
    assert "'=1+1|<b>$\\x$</b> [a](b) _c_" in set(pd.read_csv(tmp_path / "scores.csv")["setting"])


@pytest.mark.slow
def test_diverged_runs_count(tmp_path):
    reached = train(
        toy_config(seed=0, env_wrapper={"tests.toy_envs.Altered": {"fault": "nan"}}, name="a"), tmp_path / "a"
    ).summary["mean_reward"]
    train(
        toy_config(seed=0, env_wrapper={"tests.toy_envs.Altered": {"fault": "nan", "fault_at": 2}}, name="b"),
        tmp_path / "b",
    )
    best = train(
        toy_config(seed=0, env_wrapper={"tests.toy_envs.Altered": {"pay": 100}}, name="c"), tmp_path / "c"
    ).summary
    result = report(tmp_path)
    assert [scores.tolist() for scores in result.comparison.scores.values()] == [
        [reached],
        [reached],
        [best["mean_reward"]],
    ]
    assert len(result.problems) == 2
    assert report(tmp_path, score="train").comparison.scores["Toy-v0", "c"] == [best["train_mean_reward"]]


@pytest.mark.slow
def test_only_like_runs_are_pooled(tmp_path):
    for name, settings in {"a": {}, "b": {"seed": 1}, "c": {"gamma": 0.5}, "d": {"seed": 2, "n_timesteps": 64}}.items():
        train(toy_config(**settings), tmp_path / name)
    shutil.copytree(tmp_path / "a", tmp_path / "e")
    shutil.copytree(tmp_path / "a", tmp_path / "f")
    (tmp_path / "f" / "summary.json").write_text("{")
    result = report(tmp_path)
    seeds = {setting: len(scores) for (_, setting), scores in result.comparison.scores.items()}
    assert seeds == {"clip (gamma=0.99)": 2, "clip (gamma=0.5)": 1}
    for problem, words in zip(result.problems, ["(d): short", "(e): repeated", "summary.json is damaged"], strict=True):
        assert words in problem


def test_a_folder_without_runs(cli):
    status, _, err = cli("report", "nowhere")
    assert (status, "holds no runs" in err, Path("nowhere").exists()) == (2, True, False)


def test_statistics_by_hand():
    assert statistics.interquartile_mean([np.array([0.0, 1, 2, 3]), np.array([4.0, 5, 6, 100])]).value == 3.5
    ours, theirs = [np.array([1.0, 3]), np.array([5.0, 5])], [np.array([2.0, 3]), np.array([0.0, 1, 2])]
    assert statistics.probability_of_improvement(ours, theirs).value == (1.5 / 4 + 1) / 2
    sample = np.random.default_rng(0).normal(size=200)
    assert statistics.mean(sample)[1:] == pytest.approx(
        stats.t.interval(0.95, 199, sample.mean(), stats.sem(sample)), abs=0.02
    )
    # Resampling stays within each task, so tasks that differ but do not vary leave no doubt.
    assert statistics.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
