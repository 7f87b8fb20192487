"""The file of ``bench --results``."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from sb3_ppo_variants import ConfigError, bench, report
from sb3_ppo_variants.runs.results_table import read_rows
from tests.helpers import ROOT, start_command, toy_config

TABLE = """env,setting,seed,timesteps,status,score
A,x,0,100,finished,30
A,x,1,40,diverged,0
A,y,0,100,finished,50
A,y,1,100,finished,50
A,random,0,0,finished,10
B,x,0,100,finished,-10
B,y,0,100,finished,-20
B,random,0,0,finished,-30
"""
SUITE = """
envs: [Toy-v0]
seeds: 2
hyperparams: {gym_packages: tests.toy_envs, n_timesteps: 128, n_steps: 64, env_kwargs: {delay: 0.002}}
settings: {NAME: {}}
"""


def short(**overrides):
    return toy_config(**{"n_timesteps": 128} | overrides)


def sweep(config, folder, **options):
    return bench([config], folder, n_jobs=1, results="results.csv", **options)[0]


@pytest.mark.slow
def test_a_sweep_goes_on_from_its_table_of_results_alone(cli):
    Path("suite.yml").write_text(SUITE.replace("NAME", "clip").replace(", env_kwargs: {delay: 0.002}", ""))
    command = ("bench", "suite.yml", "--n-jobs", 1, "--results", "s.csv", "--score", "train", "--baseline", "random")
    assert cli(*command, "--seeds", 1)[0] == 0
    first = read_rows(Path("s.csv"), "train")
    expected = pd.read_csv("runs/suite/Toy-v0/clip/seed_0/episodes.csv")["reward"].mean()
    assert first[0][:6] == ("Toy-v0", "clip", 0, 128, "finished", pytest.approx(expected))

    shutil.rmtree("runs")
    assert "4 finished" in cli(*command)[1]
    rows = read_rows(Path("s.csv"), "train")
    assert (len(rows), rows[::2], {path.name for path in Path("runs").rglob("seed_*")}) == (4, first, {"seed_1"})
    mixed = report("runs", score="train", results=["s.csv"]).comparison
    alone = report("nowhere", "out", score="train", results=["s.csv"]).comparison
    assert {key: len(scores) for key, scores in mixed.scores.items()} == dict.fromkeys(alone.scores, 2)
    assert [mixed.means[key].value for key in alone.means] == pytest.approx([x.value for x in alone.means.values()])
    with pytest.raises(ConfigError, match="that of --score train, not of --score eval"):
        report("runs", results=["s.csv"])

    # A larger budget is not what the rows hold.
    cli(*command, "--seeds", 1, "-n", 256)
    assert read_rows(Path("s.csv"), "train")[0].timesteps == 256


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"learning_rate": 1e-9}, {}, "learning_rate: 0.0003 there, 1e-09 now"),
        ({"learning_rate": 1e-9, "seed": 1}, {}, "learning_rate"),
        ({"n_timesteps": 64}, {}, "n_timesteps: 128 there, 64 now"),
        ({"final_eval_episodes": 3}, {}, "final_eval_episodes"),
        ({"eval_env_kwargs": {"pay": 2}}, {}, "eval_env_kwargs"),
        ({}, {"score": "train"}, "that of --score eval"),
    ],
)
def test_a_row_is_not_taken_for_the_score_of_something_else(changes, options, message, cli):
    sweep(short(), "first")
    before = Path("results.csv").read_bytes()
    with pytest.raises(ConfigError, match=message):
        sweep(short(**changes), "second", **options)
    assert (Path("results.csv").read_bytes(), Path("second").exists()) == (before, False)
    assert not sweep(short(eval_freq=7, device="cpu"), "third").run_dir.exists()


@pytest.mark.slow
def test_a_report_keeps_a_row_apart_from_a_folder_with_another_config(cli):
    sweep(short(), "gone")
    bench([short(gamma=0.5)], "here", n_jobs=1)
    assert sorted(report("here", results=["results.csv"]).comparison.settings) == [
        "clip (gamma=0.5)",
        "clip (gamma=0.99)",
    ]


def test_a_row_of_format_1_counts_at_its_own_budget_and_says_so(cli):
    Path("results.csv").write_text("env,setting,seed,timesteps,status,score\nToy-v0,clip,0,128,finished,4\n")
    assert "no config to check" in sweep(short(n_timesteps=100), "runs").note
    with pytest.raises(ConfigError, match="n_timesteps: 128 there, 64 now"):
        sweep(short(n_timesteps=64), "runs")
    assert not Path("runs").exists()


@pytest.mark.slow
def test_sweeps_that_share_a_table_or_their_runs_lose_nothing(cli):
    for name in "ab":
        Path(f"{name}.yml").write_text(SUITE.replace("NAME", name))
    commands = [start_command("bench", f"{name}.yml", "--results", "s.csv", "--n-jobs", 1) for name in "aab"]
    assert [each.communicate()[0].partition(".")[0] for each in commands] == ["2 finished"] * 3
    assert [row[1:3] for row in read_rows(Path("s.csv"), "eval")] == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    assert list(Path().rglob("error.txt")) == []


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
        {"sep": ";"},
        {"sep": "\t", "encoding": "utf-16"},
    ],
)
def test_both_formats_open_as_a_spreadsheet_saves_them(options, cli):
    sweep(short(), "runs")
    for path, kind in ((ROOT / "benchmarks/results/table1.csv", "train"), (Path("results.csv"), "eval")):
        rows = read_rows(path, kind)
        pd.read_csv(path).to_csv("saved.csv", index=False, **options)
        assert read_rows(Path("saved.csv"), kind) == rows
    shutil.copy("saved.csv", "results.csv")
    sweep(short(seed=1), "runs")
    assert read_rows(Path("results.csv"), "eval")[:-1] == rows


@pytest.mark.parametrize("text", [TABLE, "\ufeff" + TABLE.replace(",", ", ").replace("\n", "\r\n") + ",,,,,\r\n"])
def test_scores_are_normalised_from_the_random_policy_to_the_best_run(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    comparison = report(tmp_path, results=[tmp_path / "t.csv"]).comparison
    assert comparison.differences_between_two()["A", "x", "y"] == (-35, -50, -20)
    means = comparison.normalised_means
    assert {name: mean.value for name, mean in means.items()} == pytest.approx(
        {"x": (0.125 + 1) / 2, "y": (1 + 0.5) / 2}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace(",", "|"), "expected the columns"),
        (TABLE.replace("\n", ",note\n"), "would be lost"),
        (TABLE.replace("finished,30", "finished,3,5"), "line 2: it has 7 values"),
        (TABLE.replace(",", "\t").replace("30", "1,250"), "decimals or thousands"),
        (TABLE.replace(",", ";").replace("100", "100.000"), "whole number"),
        (TABLE + "Total,,1,1,,5\n", "line 10: a run needs"),
        (TABLE.replace("finished,30", "finished,n/a"), "line 2: score must be"),
        (TABLE.replace("A,x,1", "A,x,0"), "two rows"),
        (TABLE.replace("\n", ",3\n").replace("score,3", "score,format_version"), "has format 3"),
    ],
)
def test_a_table_that_cannot_be_kept_whole_is_refused_and_left_alone(text, message, cli):
    Path("results.csv").write_text(text)
    with pytest.raises(ConfigError, match=message):
        sweep(short(), "runs")
    assert (Path("results.csv").read_text(), Path("runs").exists()) == (text, False)
