"""A user's own env: local code, checks, metrics, baselines, fine-tuning, and the tutorial."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_ppo_variants import ConfigError, PPOVariant, evaluate, fine_tuning_config, load_config, report, train, tune
from sb3_ppo_variants.config.env_checks import completed
from sb3_ppo_variants.studies.records import ranked
from tests.helpers import IMAGE, ROOT, VECTOR, NoiseEnv, blocks, files, run_python, state_of, toy_config, weights_of


def register(name, entry_point, **kwargs):
    gym.registry.pop(name, None)
    gym.register(name, entry_point, **kwargs)
    return name


@pytest.mark.slow
def test_the_tutorial_runs_through_the_installed_command(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    for name, content in files(page).items():
        (tmp_path / name).write_text(content)
    script = "".join(blocks(page, "console"))
    # Workers and commands started elsewhere must find the env too.
    script += f"cd / && ppo-variants bench {tmp_path}/away.yml --n-jobs 2 --run-dir {tmp_path}/away"
    (tmp_path / "away.yml").write_text(
        "envs: shop:Inventory-v0\nseeds: 2\nconf_file: runs/study/best.yml\nsettings: {a: {}}"
    )
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" or value == str(ROOT)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]

    config = load_config(conf_file=tmp_path / "runs/shop/config.yml")
    assert (config["policy"], config["import_paths"]) == ("MultiInputPolicy", [str(tmp_path)])
    against_rule = result.stdout.partition("Baseline shop:top_up")[2]
    assert float(re.search(r"paired difference in reward, model less baseline: (\S+)", against_rule)[1]) < 0
    assert len(pd.read_csv(tmp_path / "runs/suite/report/scores.csv")) == 2 * 3
    assert re.search(r"Order \d+\n", result.stdout)


@pytest.mark.parametrize(
    ("space", "policy", "normalised"),
    [
        (VECTOR, "MlpPolicy", True),
        (spaces.Discrete(3), "MlpPolicy", False),
        (spaces.Dict(a=VECTOR, b=spaces.Discrete(3), c=IMAGE), "MultiInputPolicy", ["a"]),
        (spaces.Dict(b=spaces.Discrete(3)), "MultiInputPolicy", False),
    ],
)
def test_policy_and_normaliser_suit_the_space(space, policy, normalised):
    name = register("Spaces-v0", lambda: NoiseEnv(observation_space=space))
    run = train(toy_config(name, normalize=True, n_timesteps=64, n_epochs=1))
    normalizer = run.model.get_vec_normalize_env()
    assert (run.config["policy"], normalizer.norm_obs_keys or normalizer.norm_obs) == (policy, normalised)
    images = load_config(register("Images-v0", lambda: NoiseEnv(observation_space=IMAGE)))
    assert completed(images)["policy"] == "CnnPolicy"


GOOD = {"a": np.zeros(5), "b": 1}


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"a": GOOD["a"], "B": 1}, "the keys ['B', 'a'], but observation_space has the keys ['a', 'b']"),
        (GOOD | {"a": np.zeros(1)}, "under key 'a', has shape (1,)"),
        (GOOD | {"b": 0.5}, "under key 'b', has dtype float64"),
    ],
)
def test_a_trial_names_what_is_wrong_before_any_folder(observation, message, cli):
    class Wrong(NoiseEnv):
        def step(self, action):
            return observation, *super().step(action)[1:]

    name = register("Wrong-v0", lambda: Wrong(observation_space=spaces.Dict(a=VECTOR, b=spaces.Discrete(3))))
    status, _, err = cli("train", "--env", name)
    assert (status, "from step()" in err, message in err, Path("runs").exists()) == (2, True, True, False)


MEASURED = {"env_wrapper": "tests.toy_envs.Measured"}


@pytest.mark.slow
def test_metrics_reach_every_output(cli):
    summary = train(toy_config(metrics={"age": "mean", "odd_age": "sum", "final": "last"}, **MEASURED), "run").summary
    expected = {"age": 3, "odd_age": 1 + 3 + 5, "final": 50}
    assert expected.items() <= summary["metrics"].items()
    assert 0 < summary["metrics"]["is_success"] <= 1
    progress, episodes = pd.read_csv("run/progress.csv"), pd.read_csv("run/episodes.csv")
    for name, value in expected.items():
        assert {*progress[f"rollout/{name}"].dropna(), *progress[f"eval/{name}"].dropna(), *episodes[name]} == {value}
    assert "odd_age: 9" in cli("eval", "run", "--csv", "e.csv")[1]
    assert set(pd.read_csv("e.csv")["final"]) == {50}
    assert "| Toy-v0 | clip | odd\\_age | 9.000 |" in report("run").page.read_text()
    with pytest.raises(ConfigError, match="Did you mean 'odd_age'"):
        train(toy_config(metrics=["oddage"], **MEASURED))
    with pytest.warns(UserWarning, match="'uptime'.* has no value"):
        train(toy_config(metrics=["uptime"], n_timesteps=64))


@pytest.mark.slow
def test_a_minimised_metric_picks_the_model_and_drives_tuning(tmp_path):
    config = toy_config(metrics={"earned": "sum"}, best_metric="earned", minimize=True, **MEASURED)
    summary = train(config.with_settings(seed=2, learning_rate=3e-3, eval_freq=64), tmp_path / "run").summary
    scores = [score for _, score in summary["evaluations"]]
    assert summary["best"]["score"] == min(scores) < max(scores)
    assert PPOVariant.load(tmp_path / "run/best_model").num_timesteps == summary["best"]["timestep"]

    space = {"env_kwargs.pay": {"low": 2.0, "high": 100.0}}
    config = config.with_settings(n_timesteps=128, env_kwargs={"pay": 50.0})
    result = tune(config, tmp_path / "study", search_space=space, n_trials=18, n_jobs=1, final_seeds=2, n_finalists=1)
    best = ranked(result.trials)
    assert [trial.value for trial in best] == sorted(trial.value for trial in best)
    assert np.median([trial.params["env_kwargs.pay"] for trial in result.trials[11:]]) < 25
    assert result.best["env_kwargs"]["pay"] < 10
    assert "chance" not in result.verdict


def test_eval_env_kwargs(cli):
    flags = ["--env", "tests.toy_envs:Toy-v0", "-n", 64, "-params", "n_steps:64", "--run-dir", "run"]
    assert cli("train", *flags, "--eval-env-kwargs", "pay:1000")[0] == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert (
        summary["train_mean_reward"] < 10 < summary["mean_reward"] == np.mean([each.reward for each in evaluate("run")])
    )


@pytest.mark.slow
def test_baselines_play_the_same_episodes(cli):
    for seed in range(3):
        train(toy_config(seed=seed, normalize=True, frame_stack=2, learning_rate=0), f"runs/{seed}")
    model, perfect = evaluate("runs/0"), evaluate("runs/0", baseline="tests.toy_envs:copy_sign")
    for a, b in zip(model, perfect, strict=True):
        # The same noise on both sides leaves a whole number of mistakes.
        assert (a.seed, b.reward - a.reward) == (b.seed, pytest.approx(round(5 - a.reward), abs=1e-4))
    assert evaluate("runs/0", 1, seed=model[3].seed, baseline="random") == evaluate("runs/0", baseline="random")[3:4]

    assert (
        "clip less tests.toy_envs:copy_sign, paired"
        in cli("report", "runs", "--baseline", "tests.toy_envs:copy_sign")[1]
    )
    comparison = report("runs").comparison
    (difference,) = comparison.differences_from_baselines().values()
    own, rule = (comparison.means["Toy-v0", name].value for name in ("clip", "tests.toy_envs:copy_sign"))
    assert (rule, difference.value) == (pytest.approx(5, abs=0.05), pytest.approx(own - rule))
    assert cli("eval", "runs/0", "--baseline", "tests.toy_envs:nothing")[0] == 2


def test_a_random_baseline_keeps_to_legal_actions():
    config = load_config(
        "tests.memory_envs:Recall-v0", env_kwargs={"masked": True}, baseline="random", final_eval_episodes=200, seed=0
    )
    assert train(config).summary["mean_reward"] == pytest.approx(0.5, abs=0.1)


def test_fine_tuning_takes_over_the_parents_state(tmp_path):
    parent = train(toy_config(objective="adaptive_kl", normalize=True, learning_rate="lin_1e-2"), tmp_path / "parent")
    started = {}

    def on_start(config, model):
        started.update(state=state_of(model), kl_coef=model.objective.kl_coef, notes=config.notes)
        started["mean"] = model.get_vec_normalize_env().obs_rms.mean.copy()

    child = train(
        fine_tuning_config(tmp_path / "parent", seed=0, n_timesteps=128), tmp_path / "child", on_start=on_start
    )
    th.testing.assert_close(started["state"], state_of(parent.model), rtol=0, atol=0)
    np.testing.assert_array_equal(started["mean"], parent.model.get_vec_normalize_env().obs_rms.mean)
    assert started["kl_coef"] == parent.model.objective.kl_coef != 1
    assert [note.partition(":")[0] for note in started["notes"]] == [
        "Weights",
        "Normaliser",
        "Optimizer",
        "KL coefficient",
        "Steps and schedules",
    ]
    assert child.summary["evaluations"][0] == [0, pytest.approx(parent.summary["evaluations"][-1][1])]
    assert (child.summary["trained_agent"], child.summary["num_timesteps"]) == (str(tmp_path / "parent/model.zip"), 128)
    assert pd.read_csv(tmp_path / "child/progress.csv")["train/learning_rate"].max() == pytest.approx(5e-3)

    for overrides, message in [
        ({"env_id": "CartPole-v1"}, r"observation space is Box\(.*\(2,\).* but this env's is Box"),
        ({"normalize": False}, "needs one too"),
        ({"policy_kwargs": {"net_arch": [3]}}, "network is not this config's"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(fine_tuning_config(tmp_path / "parent", **overrides), tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_fine_tuning_an_sb3_zip(cli):
    theirs = PPO("MlpPolicy", "Acrobot-v1", policy_kwargs={"net_arch": [7], "activation_fn": th.nn.ELU}, device="cpu")
    theirs.save("model.zip")
    flags = [
        "-n",
        64,
        "-params",
        "n_envs:1",
        "n_steps:64",
        "learning_rate:0",
        "final_eval_episodes:1",
        "--run-dir",
        "run",
    ]
    status, _, err = cli("train", "-i", "model.zip", "--env", "Acrobot-v1", *flags)
    assert (status, "Normaliser: none" in err) == (0, True)
    assert np.array_equal(weights_of(PPOVariant.load("run/model")), weights_of(theirs))


ZOO_RUN = """
import sys
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train
common = ["zoo", "--algo", "ppo", "--env", "Pendulum-v1", "-f", "logs"]
sys.argv = [*common, "-n", "512", "--seed", "1", "--env-kwargs", "g:5.0", "-params", "n_steps:64", "normalize:True"]
sys.argv += ["frame_stack:2", "learning_rate:'lin_0.01'", "policy_kwargs:dict(activation_fn=nn.ReLU)"]
import builtins, torch; builtins.nn = torch.nn
train()
sys.argv = [*common, "--no-render", "-n", "200", "--seed", "7"]
enjoy()
"""


@pytest.mark.slow
def test_a_real_zoo_run_scores_the_same_and_is_fine_tuned(cli):
    theirs = float(re.search(r"Episode Reward: (\S+)", run_python(ZOO_RUN).stdout)[1])
    folder = Path("logs/ppo/Pendulum-v1_1")
    with (folder / "Pendulum-v1/args.yml").open("r+") as file:
        text = file.read()
        file.write("  - - extra\n    - !!python/object/apply:builtins.open [ran, w]\n")
    assert "!!python/object/apply:collections.OrderedDict" in text
    assert evaluate(folder, 1, seed=7)[0].reward == pytest.approx(theirs, abs=0.02)

    status, _, err = cli("train", "-i", folder, "--seed", 1, "--run-dir", "run")
    assert (status, "the parent's statistics" in err, Path("ran").exists()) == (0, True, False)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["evaluations"][0][0], summary["num_timesteps"]) == (0, 512)
    assert load_config(conf_file="run/config.yml")["env_kwargs"] == {"g": 5}
    assert cli("export", folder)[0] == 0
