"""Search spaces, trials and the result, with real studies."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch as th
from optuna.trial import TrialState
from optuna_dashboard._storage_url import get_storage
from stable_baselines3.common.env_util import make_vec_env

from sb3_ppo_variants import (
    ConfigError,
    PPOVariant,
    PruningCallback,
    bench,
    load_config,
    load_suite,
    sample_hyperparameters,
    train,
    tune,
)
from sb3_ppo_variants.config.building import build_model
from sb3_ppo_variants.config.environments import build_env
from sb3_ppo_variants.studies.records import ranked
from sb3_ppo_variants.studies.space import SearchSpace
from sb3_ppo_variants.studies.trial_configs import apply
from tests.helpers import ROOT, toy_config

pytestmark = pytest.mark.filterwarnings("ignore:.*clipped")
QUICK = {"n_jobs": 1, "final_seeds": 2, "n_finalists": 2}
RATES = {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}}
PAY = {"env_kwargs.pay": {"low": 0.0, "high": 100.0}}


def base(**overrides):
    return toy_config(**{"n_timesteps": 320, "eval_episodes": 2, "final_eval_episodes": 4} | overrides)


def draws(config, n, space=None, search=()):
    space = SearchSpace.load(space, search, config)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [apply(space.draw(study.ask(), config), config, space.source) for _ in range(n)]


@pytest.mark.parametrize(("n_envs", "budget"), [(1, 100_000), (3, 5000), (7, 999), (64, 20_000)])
def test_the_default_space_draws_only_valid_configs(n_envs, budget):
    configs = draws(toy_config(n_envs=n_envs, n_timesteps=budget), 80, search=["objective", "value_clipping"])
    for config in configs:
        rollout = config["n_steps"] * n_envs
        assert rollout % config["batch_size"] == config["n_timesteps"] % rollout == 0
        assert 0.75 * budget < config["n_timesteps"] <= budget
        assert (config["clip_range"] != 0.2) == (config["objective"] == "clip")
        assert config["vf_clip_mode"] == "clamp" or config["clip_range_vf"] > 0
    combinations = {(c["objective"], c.get("clip_range_vf") and c["vf_clip_mode"]) for c in configs}
    assert len(combinations) == 9
    gradient_steps = [config["n_epochs"] / config["batch_size"] for config in configs]
    assert max(gradient_steps) < 100 * min(gradient_steps)


def test_drawn_values_reach_everything_and_the_rest_survives():
    kept = {"policy_kwargs": {"ortho_init": False}, "objective": "adaptive_kl", "objective_kwargs": {"factor": 3}}
    (config,) = draws(toy_config(normalize=True, learning_rate="lin_1", vf_coef=0.1, **kept), 1)
    model = build_model(config, build_env(config, 1, print))
    assert model.env.gamma == model.rollout_buffer.gamma == config["gamma"] != 0.99
    assert (model.policy.ortho_init, model.vf_coef, model.objective.factor) == (False, 0.1, 3)
    assert model.objective.desired_kl != 0.01
    assert 0 == model.lr_schedule(0) < model.lr_schedule(1) <= 3e-3


def test_a_space_can_extend_the_default_and_serve_baselines():
    (config,) = draws(toy_config(), 1, {"include_defaults": True, "gamma": None, "vf_coef": {"low": 1, "high": 2}})
    assert (config["gamma"], 1 < config["vf_coef"] < 2, config["learning_rate"] != 3e-4) == (0.99, True, True)
    for algo in ("ppo", "a2c", "dqn", "trpo"):
        (config,) = draws(toy_config(algo=algo), 1)
        assert build_model(config, build_env(config, 1, print)).gamma != 0.99


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("lerning_rate: [1]", "key 'lerning_rate'.* Did you mean 'learning_rate'"),
        ("gamma: {low: 0.5, hi: 0.9}", "Did you mean 'high'"),
        ("gamma: {low: 0.9, high: 0.5}", "low must be below high"),
        ("gamma: {low: 0.5, high: 1.5}", r"in \[0, 1\], got 1.5"),
        ("ent_coef: {low: 0, high: 1, log: true}", "needs low > 0"),
        ("objective: [clip, kl]", "Unknown objective 'kl'"),
        ("objective_kwargs.kl_coef: [1, 2]", "belongs to"),
        ("gamma: {choices: [0.9], when: {objectve: clip}}", "Did you mean 'objective'"),
        ("include_defaults: false", "searches nothing"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_stored(space, message, tmp_path):
    (tmp_path / "space.yml").write_text(space)
    with pytest.raises(ConfigError, match=f"space.yml.*{message}"):
        tune(base(), tmp_path / "study", search_space=tmp_path / "space.yml")
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_the_command_and_what_it_leaves(cli):
    Path("conf.yml").write_text(base(learning_rate=1e-5, normalize=True).to_yaml())
    flags = ["--n-trials", 6, "--n-jobs", 1, "--final-seeds", 3, "--search", "objective", "--run-dir", "study"]
    status, out, err = cli("tune", "--conf-file", "conf.yml", *flags)
    assert (status, "6/6" in err, "pruned, best" in err, "on 3 fresh seeds" in out) == (0, True, True, True)
    assert {path.stem for path in Path("study").glob("*.png")} == {"history", "importance", "slices"}
    table, finalists = pd.read_csv("study/trials.csv").set_index("trial"), pd.read_csv("study/finalists.csv")
    assert (len(table), table["steps"].max(), (table["seconds"] > 0).all()) == (6, 320, True)
    assert (len(finalists), finalists["base"].sum(), finalists["mean"].is_monotonic_decreasing) == (4, 1, True)
    assert (finalists["low"] < finalists["high"]).all()
    fresh = {json.loads(path.read_text())["seed"] for path in Path("study/finalists").rglob("summary.json")}
    assert (len(fresh), 0 in fresh) == (3, False)

    for file, trial in (("study/best.yml", finalists["trial"][0]), ("study/trials/trial_0.yml", 0)):
        assert train(load_config(conf_file=file)).summary["mean_reward"] == pytest.approx(table["score"][trial], 1e-12)
    assert load_config(conf_file="study/trials/trial_0.yml")["learning_rate"] == 1e-5
    Path("suite.yml").write_text("envs: Toy-v0\nseeds: [5]\nconf_file: study/best.yml\nsettings: {best: {}}")
    assert [outcome.status for outcome in bench(load_suite("suite.yml"), "sweep", 1)] == ["finished"]
    assert len(get_storage("study/study.log").get_all_trials(0)) == 6


@pytest.mark.slow
def test_a_lucky_trial_does_not_win(tmp_path):
    space = {"env_kwargs": [{"pay": 5.0}, {"pay_on_seed_0": 50.0}]}
    result = tune(base(), tmp_path, search_space=space, **QUICK)
    assert "seed_0" in ranked(result.trials)[0].params["env_kwargs"]
    assert result.best["env_kwargs"] == {"pay": 5}


@pytest.mark.slow
def test_it_says_when_nothing_beats_the_base(tmp_path):
    result = tune(base(env_kwargs={"pay": 1000.0}), tmp_path, search_space=PAY, n_trials=3, **QUICK)
    assert result.verdict.startswith("Nothing beat the base config")
    assert load_config(conf_file=tmp_path / "best.yml")["env_kwargs"] == {"pay": 1000}


@pytest.mark.slow
def test_a_tie_at_the_maximum_goes_to_the_faster_trial(tmp_path):
    config = base(
        env_kwargs={"noise": 0},
        seed=1,
        n_timesteps=6400,
        learning_rate=1e-4,
        policy_kwargs={"ortho_init": False},
        env_wrapper="tests.toy_envs.Signs",
    )
    result = tune(config, tmp_path, search_space={"learning_rate": [1e-2]}, n_evaluations=100, **QUICK)
    assert [trial.value for trial in result.trials] == [5, 5]
    assert (ranked(result.trials)[0].number, result.finalists[0].trial) == (1, 1)
    assert "gets there sooner" in result.verdict


@pytest.mark.slow
def test_pruning_is_lenient_and_at_even_shares(tmp_path):
    trials = tune(base(n_envs=8, n_steps=8, seed=1), tmp_path, search_space=PAY, n_trials=24, **QUICK).trials
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED]
    assert 0 < len(pruned) < 12
    assert all(trial.number >= 5 and 128 <= trial.user_attrs["steps"] < 320 for trial in pruned)
    assert all(list(trial.intermediate_values) == [1, 2, 3, 4, 5] for trial in ranked(trials))


@pytest.mark.slow
def test_several_seeds_a_trial(tmp_path):
    trial = tune(base(), tmp_path, search_space=RATES, n_trials=2, seeds_per_trial=3, **QUICK).trials[1]
    config = load_config(conf_file=tmp_path / "trials" / "trial_1.yml")
    scores = [train(config.with_settings(seed=seed)).summary["mean_reward"] for seed in trial.user_attrs["seeds"]]
    assert (len(set(scores)), trial.user_attrs["steps"], trial.value) == (3, 960, pytest.approx(np.mean(scores)))


@pytest.mark.slow
def test_the_sampler_learns_to_avoid_divergence(tmp_path):
    def space(trial):
        # It diverges late, after scores that would otherwise look the best.
        return {
            "env_kwargs": {"fault": "nan", "pay": 100}
            if trial.suggest_float("x", 0, 1) > 0.4
            else {"pay": 1 + trial.params["x"] / 100},
            "gamma": 1 - trial.params["x"] / 100,
        }

    trials = tune(base(), tmp_path, search_space=space, n_trials=30, pruning=False, **QUICK).trials
    diverged = [trial.user_attrs["outcome"] == "diverged" for trial in trials]
    assert all(trial.state != TrialState.FAIL for trial in trials)
    assert np.mean(diverged[11:]) < 0.35 < np.mean(diverged[1:11])


@pytest.mark.slow
def test_a_bug_stops_the_study_and_resuming_runs_that_trial_again(tmp_path):
    flag = tmp_path / "broken"
    flag.touch()
    config = base(env_kwargs={"broken_while": str(flag)})
    space = {"env_kwargs.fault": "raise", **RATES}
    with pytest.raises(RuntimeError, match="the simulator broke"):
        tune(config, tmp_path, search_space=space, n_trials=3, **QUICK)
    table = pd.read_csv(tmp_path / "trials.csv")
    assert (table["outcome"].tolist(), table["error"][1]) == (
        ["complete", "failed"],
        "RuntimeError: the simulator broke",
    )
    flag.unlink()
    trials = tune(config, tmp_path, search_space=space, n_trials=3, **QUICK).trials
    assert (len(ranked(trials)), trials[2].params) == (3, trials[1].params)


@pytest.mark.slow
def test_a_study_goes_on_from_any_line_of_its_journal(tmp_path):
    """Each line ends a state that a kill can leave, and that another worker can see meanwhile."""
    options = {"search_space": RATES, "n_trials": 2, "n_evaluations": 1, **QUICK, "final_seeds": 1}
    tune(base(), tmp_path, **options)
    journal = tmp_path / "study.log"
    lines = journal.read_text().splitlines(keepends=True)
    for kept in range(len(lines)):
        journal.write_text("".join(lines[:kept]))
        shutil.rmtree(tmp_path / "finalists")
        trials = tune(base(), tmp_path, **options).trials
        complete = [trial.params for trial in trials if trial.state == TrialState.COMPLETE]
        assert sorted(map(len, complete)) == [0, 1], kept
        assert all(trial.params in complete for trial in trials), kept


@pytest.mark.slow
def test_time_limits(tmp_path):
    slow = {"env_kwargs.delay": 0.01, **RATES}
    result = tune(base(), tmp_path / "a", search_space=slow, n_trials=2, trial_timeout=1.5, **QUICK)
    assert (result.trials[1].user_attrs["outcome"], result.trials[1].user_attrs["steps"] < 320) == ("out of time", True)
    assert 1 <= len(tune(base(), tmp_path / "b", search_space=RATES, n_trials=10**6, timeout=1, **QUICK).trials) < 10**6


@pytest.mark.slow
def test_the_default_time_limit_follows_the_base_trials_pace(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_ppo_variants.studies.trials.LEAST_SECONDS", 0.0)
    train(base())  # warm, so that the base trial's time is its own
    stalled = tune(base(), tmp_path, search_space={"env_kwargs.delay": 0.5, **RATES}, n_trials=2, **QUICK).trials[1]
    assert stalled.user_attrs["outcome"] == "out of time"


@pytest.mark.slow
def test_a_small_space_is_exhausted_without_repeats(tmp_path):
    space = {"gamma": [0.9, 0.99], "n_epochs": [1, 2]}  # one of the four is the base config
    trials = tune(base(), tmp_path, search_space=space, n_trials=10, **QUICK).trials
    assert sorted((t.user_attrs["config"]["gamma"], t.user_attrs["config"]["n_epochs"]) for t in trials) == [
        (0.9, 1),
        (0.9, 2),
        (0.99, 1),
        (0.99, 2),
    ]


@pytest.mark.slow
def test_resuming_adds_trials_and_refuses_another_search(tmp_path):
    def gammas(trial):
        return {"gamma": trial.suggest_float("gamma", 0.5, 0.9)}

    first = tune(base(), tmp_path, search_space=RATES, n_trials=2, **QUICK).trials
    with (tmp_path / "study.log").open("a") as journal:
        journal.write('{"op_code":')  # as a full disk leaves it
    more = tune(base(), tmp_path, search_space=RATES, n_trials=4, **QUICK).trials
    assert (more[:2], len({str(trial.params) for trial in more})) == (first, 4)
    for config, space, message in [
        (toy_config("OtherToy-v0", n_timesteps=320), RATES, "env: Toy-v0 there, OtherToy-v0 now"),
        (base(), PAY, "search space, env_kwargs.pay: not set there"),
        (base(), gammas, "search space, function"),
        (base(n_timesteps=640), RATES, "n_timesteps: 320 there"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tune(config, tmp_path, search_space=space, **QUICK)


@pytest.mark.parametrize("n_envs", [1, 8])
def test_the_pieces_work_in_a_users_own_study(n_envs):
    def objective(trial):
        kwargs = sample_hyperparameters(
            trial,
            n_envs=n_envs,
            n_timesteps=2560,
            search=["objective"],
            search_space={"include_defaults": True, "rollout_size": 256},
        )
        model = PPOVariant("MlpPolicy", make_vec_env("tests.toy_envs:Toy-v0", n_envs), seed=0, **kwargs)
        assert model.policy.activation_fn is getattr(th.nn, trial.params["policy_kwargs.activation_fn"][3:])
        models.append(model)
        callback = PruningCallback(trial, make_vec_env("Toy-v0"))
        model.learn(2560, callback)
        return callback.score

    models, study = [], optuna.create_study(direction="maximize", pruner=optuna.pruners.NopPruner())
    study.optimize(objective, n_trials=1)
    study.pruner = optuna.pruners.ThresholdPruner(lower=100, n_warmup_steps=2)
    study.optimize(objective, n_trials=1)
    kept, pruned = study.trials
    assert (list(kept.intermediate_values), kept.intermediate_values[5]) == ([1, 2, 3, 4, 5], kept.value)
    assert (pruned.state, models[1].num_timesteps) == (TrialState.PRUNED, 1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "steps", "result"),
    [
        ("tune_one", 4096, "tune_one/best.yml"),
        ("own_env", 2048, "own_env/best.yml"),
        ("compare_objectives", 4096, "compare/winners/report/report.md"),
    ],
)
def test_the_scripts_run(script, steps, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tuning")
    monkeypatch.setattr(sys, "argv", [script, "2", str(steps)])
    runpy.run_path(ROOT / "tuning" / f"{script}.py", run_name="__main__")
    assert (tmp_path / "runs" / result).exists()


@pytest.mark.slow
def test_study_format_1_still_opens(tmp_path):
    """The fixture was written once, by version 0.1.0, and must never be regenerated."""
    shutil.copy(ROOT / "tests" / "data" / "study_format_1.log", tmp_path / "study.log")
    trials = tune(base(), tmp_path, search_space=RATES, n_trials=3, **QUICK).trials
    assert [trial.user_attrs["command"] == trials[0].user_attrs["command"] for trial in trials] == [True, True, False]
