"""No command writes over a file that it did not make for that purpose, and what 0.1.0 left goes on."""

import shutil
import sqlite3
import tarfile
import tracemalloc
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from sb3_ppo_variants import PPOVariant, RunInterrupted, load_config, train
from sb3_ppo_variants.runs.csv_files import Log
from tests.helpers import ROOT, toy_config

CONFIG = "# my notes\nCartPole-v1: {n_timesteps: 128, n_steps: 64, seed: 0, eval_episodes: 1, final_eval_episodes: 1}\n"
OF_A_RUN = ["model.zip", "best_model.zip", "progress.csv", "episodes.csv", "summary.json", "error.txt", ".lock"]
OF_A_REPORT = ["report.md", "runs.csv", "scores.csv", "learning_curves.png", "approx_kl.png", "final_scores.png"]
OF_A_STUDY = ["best.yml", "trials.csv", "finalists.csv", "history.png", "study.log", "trials/trial_0.yml", "finalists"]
TUNE = "tune -conf config.yml --n-trials 2 --n-jobs 1 --final-seeds 1 --n-finalists 1"
BENCH = "bench suite.yml --n-jobs 1"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip_a_bit(path):
    path.write_bytes(path.read_bytes().replace(b"gamma", b"famma"))


def write_own(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"my own {name}")


@pytest.fixture
def command(cli):
    """In a folder with a config and a suite. It returns the exit status and the messages."""
    Path("config.yml").write_text(CONFIG)
    Path("suite.yml").write_text("envs: CartPole-v1\nseeds: 1\nconf_file: config.yml\nsettings: {a: {}}")
    return lambda line: cli(*line.split())[::2]


@pytest.mark.slow
def test_each_command_leaves_a_folder_full_of_the_users_files_unchanged(command, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert command("train -conf config.yml --run-dir run")[0] == 0
    write_own(*OF_A_RUN, *OF_A_REPORT, *OF_A_STUDY, "notes.log", "model.onnx", "best.gif", "notes.db")
    write_own("run/model.onnx", "run/report/report.md", "CartPole-v1/a/seed_0/progress.csv")
    Path("CartPole-v1/a/seed_0/config.yml").write_text(CONFIG)
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = contents()
    for line in [
        "train -conf config.yml --run-dir .",
        "train -conf config.yml --run-dir model.zip",
        "train -conf config.yml --run-dir model.zip/run",
        "train -i run --run-dir .",
        *(f"eval run --csv {name}" for name in ("episodes.csv", "run/episodes.csv", "config.yml")),
        "eval run --video best.gif",
        *(f"export run {flags}" for flags in ("", "-o model.onnx", "-o run/model.zip")),
        *(f"report run {flags}" for flags in ("", "-o .", "-o . --baseline random", "-o notes.log")),
        f"{BENCH} --run-dir .",
        *(f"{BENCH} --results {name}" for name in ("scores.csv", "run/progress.csv", "suite.yml")),
        *(f"{TUNE} --run-dir {name}" for name in (".", "run", "notes.log")),
        *(f"{TUNE} --storage {name}" for name in ("notes.log", "sqlite:///notes.db", "sqlite:///shop.db")),
    ]:
        status, message = command(line)
        assert (status, "error: " in message) == (2, True), line
        assert contents() == before, line

    # With places of their own they work there, and can be repeated.
    lines = ["train -conf config.yml", "eval run --csv a.csv --video a.gif", "export run -o a.onnx", "report run -o a"]
    for line in 2 * [*lines, f"{BENCH} --results b.csv", TUNE, "report runs --baseline random"]:
        assert command(line)[0] == 0, line
    assert before.items() <= contents().items()


@pytest.mark.parametrize("name", [*OF_A_STUDY, *OF_A_REPORT])
def test_one_such_file_is_enough_to_stop_the_command_before_any_work(name, command):
    if name in OF_A_REPORT:
        command("train -conf config.yml --run-dir run")
    write_own(name)
    before = contents()
    status, message = command("report run -o ." if name in OF_A_REPORT else f"{TUNE} --run-dir .")
    assert (status, name in message, contents()) == (2, True, before)


@pytest.mark.slow
def test_outputs_may_share_a_folder_and_are_kept_once_edited(command):
    write_own("notes.txt")
    lines = {"best.yml": f"{TUNE} --run-dir .", "report.md": "report finalists -o ."}
    for name, line in lines.items():
        assert command(line)[0] == 0
        Path(name).write_text(text := Path(name).read_text() + "# my remark\n")
        status, message = command(line)
        assert (status, "has been changed" in message, Path(name).read_text()) == (2, True, text)


@pytest.mark.slow
def test_a_folder_holds_one_study(command):
    assert command(f"{TUNE} --run-dir s")[0] == 0
    before = contents("s")
    for flags in ("--study-name second -params gamma:0.5", "--study-name second", "--storage other.log"):
        status, message = command(f"{TUNE} --run-dir s {flags}")
        assert (status, "another study" in message, contents("s")) == (2, True, before)
    Path("s/study.log").unlink()
    assert "another study" in command(f"{TUNE} --run-dir s -params gamma:0.5")[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("run/model.zip").rename("deployed.zip"), "has no model.zip"),
        (lambda: Path("run/best_model.zip").write_bytes(b""), "best_model.zip is damaged"),
        (
            lambda: flip_a_bit(Path("run/model.zip")),
            "checksum",
        ),
        (lambda: PPOVariant.load("run/model.zip").save("run/model.zip"), "saved again"),
        (lambda: Path("run/summary.json").write_text('{"format_version": 1}'), "summary.json is damaged"),
        (lambda: Path("run/episodes.csv").write_text("my,table\n1,2\n"), "no column 'timestep'"),
        (lambda: Path("run/config.yml").write_text("CartPole-v1: ["), "config.yml: line"),
    ],
)
def test_a_missing_or_damaged_file_gets_a_message_and_nothing_changes(damage, message, command):
    command("train -conf config.yml --run-dir run")
    damage()
    before = contents()
    status, printed = command("train -conf config.yml --run-dir run -n 256")
    assert (status, message in printed, contents()) == (2, True, before)


def interrupted(folder, updates=5):
    answers = iter([False] * updates + [True])
    with pytest.raises(RunInterrupted):
        train(toy_config(), folder, should_stop=answers.__next__)


def test_a_run_that_starts_again_keeps_its_logs_and_the_users_edits(tmp_path):
    interrupted(tmp_path)
    (tmp_path / "model.zip").unlink()
    (tmp_path / "config.yml").write_text("# mine\n" + (tmp_path / "config.yml").read_text())
    (tmp_path / "error.txt").write_text("mine too")
    before = {path.read_bytes() for path in tmp_path.glob("[!.]*")}
    assert train(toy_config(name="renamed"), tmp_path).summary["status"] == "finished"
    assert before <= set(contents(tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
        {"sep": "\t", "encoding": "utf-16"},
    ],
    ids=["byte-order mark", "semicolons", "tabs"],
)
def test_logs_that_a_spreadsheet_has_saved_go_on_as_before(options, cli):
    interrupted("plain")
    shutil.copytree("plain", "saved")
    for name in ("episodes", "progress"):
        pd.read_csv(f"plain/{name}.csv").to_csv(f"saved/{name}.csv", index=False, **options)
    assert "unfinished at 320 of 640" in cli("report", "saved")[1]
    for folder in ("plain", "saved"):
        train(toy_config(), folder)
    for name in ("episodes", "progress"):
        plain, saved = (pd.read_csv(f"{folder}/{name}.csv").filter(regex="^(?!time/)") for folder in ("plain", "saved"))
        pd.testing.assert_frame_equal(saved, plain)


@pytest.mark.slow
def test_continuing_a_log_takes_no_memory_for_its_rows(tmp_path):
    (tmp_path / "log.csv").write_text("timestep,reward\n" + "123456,-78.123456789\n" * 50_000)
    tracemalloc.start()
    log = Log(tmp_path / "log.csv", 40_000, ["timestep"])
    log.append({"timestep": 1, "new": 2})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    log.close()
    assert pd.read_csv(tmp_path / "log.csv").shape == (40_001, 3)
    assert peak < 500_000  # the rows take a megabyte as text, and eight as lists


@pytest.mark.slow
def test_all_that_0_1_0_left_in_a_folder_goes_on(cli):
    """The fixture was written once, by version 0.1.0, and must never be regenerated."""
    with tarfile.open(ROOT / "tests/data/folders_0_1_0.tar.xz") as archive:
        archive.extractall(filter="data")
    old_rows, old_trials = pd.read_csv("results.csv"), pd.read_csv("study/trials.csv")
    played, episodes = pd.read_csv("played.csv"), Path("unfinished/episodes.csv").read_text()
    tune = (
        "tune --conf-file conf.yml --search-space space.yml --n-jobs 1 --n-finalists 1 --final-seeds 1 --run-dir study"
    )
    assert cli(*tune.split(), "--study-name", "second")[0] == 2
    shutil.rmtree("sweep/CartPole-v1/a/seed_1")
    for line in [
        "bench suite.yml --n-jobs 1 --results results.csv --run-dir sweep --seeds 3",
        "report sweep --results results.csv",
        "eval sweep/CartPole-v1/a/seed_0 --csv played.csv",
        "train --conf-file conf.yml --run-dir unfinished",
        "train --conf-file conf.yml --run-dir sweep/CartPole-v1/a/seed_0 -n 512",
        f"{tune} --n-trials 4",
        f"{tune} --n-trials 5",
    ]:
        assert cli(*line.split())[0] == 0, line

    rows = pd.read_csv("results.csv").query("seed < 2")[old_rows.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(rows, old_rows)
    assert not Path("sweep/CartPole-v1/a/seed_1").exists()
    assert pd.read_csv("sweep/report/scores.csv")["seeds"].tolist() == [3, 3]
    pd.testing.assert_frame_equal(pd.read_csv("played.csv")[played.columns], played)
    pd.testing.assert_frame_equal(pd.read_csv("study/trials.csv")[old_trials.columns][:3], old_trials)
    assert Path("unfinished/episodes.csv").read_text().startswith(episodes)
    assert load_config(conf_file="unfinished/config.yml")["seed"] == 5


def test_extending_from_the_best_model_keeps_the_later_logs(tmp_path):
    train(toy_config(learning_rate=0), tmp_path)
    logs = (tmp_path / "episodes.csv").read_bytes()
    shutil.copy(tmp_path / "best_model.zip", tmp_path / "model.zip")
    train(toy_config(learning_rate=0, n_timesteps=704), tmp_path)
    assert (tmp_path / "finished_at_640/episodes.csv").read_bytes() == logs


@pytest.mark.slow
def test_a_folder_that_was_emptied_is_no_longer_ours(command):
    def empty():
        for path in Path("used").glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    for line in (TUNE, f"{TUNE} --study-name second", "train -conf config.yml"):
        empty()
        assert command(f"{line} --run-dir used")[0] == 0
    empty()
    Path("used/config.yml").write_text(CONFIG)
    before = contents()
    assert (command("train -conf used/config.yml --run-dir used")[0], contents()) == (2, before)
