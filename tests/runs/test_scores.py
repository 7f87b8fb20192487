"""Every score is that of the bare env's episodes, whatever is wrapped around it and whichever command asks."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_ppo_variants import ConfigError, bench, evaluate, load_agent, load_config, load_suite, report, train, tune
from sb3_ppo_variants.errors import CutEpisodesWarning
from sb3_ppo_variants.runs.evaluation import final_seed
from sb3_ppo_variants.runs.layout import read_summary
from tests.wrapped_envs import Ramp, Tank, top_up

OURS, GYMNASIUM = "tests.wrapped_envs.", "gymnasium.wrappers."
SMALL = {"n_timesteps": 128, "n_steps": 64, "n_epochs": 1, "eval_episodes": 2, "final_eval_episodes": 6, "seed": 3}
ONE_TRIAL = {"n_trials": 1, "n_jobs": 1, "final_seeds": 1, "n_evaluations": 1}


def tank(env_id="Tank-v0", **overrides):
    return load_config(env_id, gym_packages="tests.wrapped_envs", **SMALL | overrides)


def time_limit(steps):
    return {GYMNASIUM + "TimeLimit": {"max_episode_steps": steps}}


def returns_by_hand(policy, config, limit=40, off_by=np.inf):
    """:param policy: Gives each episode's function from the observations so far to the bare env's action"""
    returns = []
    for seed in range(final_seed(config), final_seed(config) + config["final_eval_episodes"]):
        env, act, total = Tank(), policy(), 0
        seen = [env.reset(seed=seed)[0]]
        for _ in range(limit):
            observation, reward, terminated, _, _ = env.step(act(seen))
            seen, total = [*seen, observation], total + reward
            if terminated or abs(env.level - 500) > off_by:
                break
        returns.append(total)
    return returns


def topping_up():
    return lambda seen: top_up(seen[-1])


class RandomStack:
    """Config keys for some wrappers in some order, and the same effects worked out by hand."""

    def __init__(self, seed):
        draw = random.Random(seed)
        limit, vector_limit, off_by = draw.randint(3, 30), draw.randint(3, 30), draw.uniform(60, 200)
        offered = {
            "limit": time_limit(limit),
            "off": {OURS + "EndWhenOff": {"by": off_by}},
            "reward": OURS + "ScaleReward",
            "clip": {GYMNASIUM + "ClipReward": {"min_reward": -1}},
            "record": GYMNASIUM + "RecordEpisodeStatistics",
            "rescale": {GYMNASIUM + "RescaleAction": {"min_action": -1, "max_action": 1}},
            "halve": OURS + "HalveAction",
            "scale": OURS + "ScaleInPlace",
            "stack": {GYMNASIUM + "FrameStackObservation": {"stack_size": 2}},
        }
        self.names = draw.sample(list(offered), draw.randint(2, 7))
        self.keys = {"env_wrapper": [offered[name] for name in self.names], "n_envs": draw.choice([1, 2])}
        self.keys |= {"normalize": draw.random() < 0.5, "frame_stack": draw.choice([None, 3])}
        limits = [40, *[limit] * ("limit" in self.names)]
        if draw.random() < 0.4:
            self.keys["vec_env_wrapper"] = [{OURS + "VecTimeLimit": {"steps": vector_limit}}]
            limits.append(vector_limit)
        self.ends = {"limit": min(limits), "off_by": off_by if "off" in self.names else np.inf}

    def score_of(self, folder):
        agent = load_agent(folder)

        def act(seen):
            seen = [each / 500 if "scale" in self.names else each for each in seen]
            shown = np.stack([seen[0], *seen][-2:]) if "stack" in self.names else seen[-1]
            action = agent.predict(shown, episode_start=len(seen) == 1, deterministic=True)[0]
            for name in reversed(self.names):
                action = {"rescale": 50 * (action + 1), "halve": action / 2}.get(name, action)
            return action

        return np.mean(returns_by_hand(lambda: act, load_config(conf_file=folder / "config.yml"), **self.ends))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_commands_score_is_that_of_a_plain_loop_over_the_bare_env(seed, tmp_path):
    stack = RandomStack(seed)
    config = tank(**stack.keys)
    summary = train(config, tmp_path / "run").summary
    expected = pytest.approx(stack.score_of(tmp_path / "run"), rel=1e-4)
    assert summary["mean_reward"] == expected
    assert np.mean([each.reward for each in evaluate(tmp_path / "run")]) == expected

    (outcome,) = bench([config], tmp_path / "sweep", n_jobs=1, results=tmp_path / "results.csv")
    assert pd.read_csv(tmp_path / "results.csv")["score"].item() == pytest.approx(stack.score_of(outcome.run_dir), 1e-4)

    result = tune(config, tmp_path / "study", search_space={"gamma": [0.9]}, **ONE_TRIAL)
    (finalist,) = tmp_path.glob("study/finalists/*/*/seed_*")
    assert result.trials[0].value == expected
    assert result.finalists[0].scores == [pytest.approx(stack.score_of(finalist), rel=1e-4)]

    by_rule = [each.reward for each in evaluate(tmp_path / "run", baseline="tests.wrapped_envs:top_up")]
    assert by_rule == pytest.approx(returns_by_hand(topping_up, config, **stack.ends))

    # Training's log has every step, but for each env's last, unfinished episode.
    episodes = pd.read_csv(tmp_path / "run/episodes.csv")
    assert 0 <= 128 - episodes["length"].sum() < config["n_envs"] * stack.ends["limit"]
    assert (episodes["reward"] < 0).all()
    assert summary["train_mean_reward"] == pytest.approx(episodes["reward"][-100:].mean())


@pytest.mark.parametrize("wrapper", ["Lives", "NeverEnding", "DryRun"])
def test_only_the_bare_envs_end_ends_an_episode(wrapper):
    config = tank(env_wrapper=OURS + wrapper, baseline="tests.wrapped_envs:top_up")
    assert train(config).summary["mean_reward"] == pytest.approx(np.mean(returns_by_hand(topping_up, config)))


@pytest.mark.parametrize("wrapper", ["Lives", "NeverEnding", "DryRun"])
def test_and_so_it_is_in_trainings_logs(wrapper, tmp_path):
    run = train(tank(env_wrapper=OURS + wrapper, env_kwargs={"leak": 0}, n_timesteps=1024), tmp_path)
    assert pd.read_csv(tmp_path / "episodes.csv")["length"].tolist() == [40] * 25
    assert {record["l"] for record in run.model.ep_info_buffer} == {40}


@pytest.mark.parametrize("algo", ["ppo_variant", "ppo"])
@pytest.mark.parametrize("own", [3, {"r": 1e9, "l": 1}])
def test_an_envs_own_episode_key_is_no_record(own, algo, tmp_path):
    run = train(tank(algo=algo, env_kwargs={"info": {"episode": own}}), tmp_path)
    logged = pd.read_csv(tmp_path / "episodes.csv")["reward"].tolist()
    assert logged == pytest.approx([record["r"] for record in run.model.ep_info_buffer])
    assert run.summary["mean_reward"] == train(tank(algo=algo)).summary["mean_reward"]


def test_a_wrapper_still_finds_the_monitors_record():
    summary = train(tank(env_wrapper=OURS + "ReadsRecord", metrics=["seen"])).summary
    assert summary["metrics"]["seen"] == summary["mean_reward"]


def test_tiny_returns_keep_their_digits(cli):
    usual = train(tank(learning_rate=0)).summary
    tiny = train(tank(learning_rate=0, env_kwargs={"pay": 1e-12}), "runs/tiny").summary
    for key in ("mean_reward", "train_mean_reward"):
        assert tiny[key] == pytest.approx(1e-12 * usual[key], rel=1e-9, abs=0)
    for command in (["eval", "runs/tiny"], ["report", "runs"], ["train", "-conf", "runs/tiny/config.yml"]):
        assert f"{tiny['mean_reward']:.3g}" in cli(*command)[1]


@pytest.mark.slow
def test_an_episode_longer_than_100_000_steps_is_whole():
    config = tank("EndlessTank-v0", env_wrapper=time_limit(100_500), baseline="tests.wrapped_envs:Ramp")
    summary = train(config.with_settings(metrics={"poured": "sum"}, final_eval_episodes=1)).summary
    assert (summary["cut_episodes"], summary["metrics"]["poured"]) == (0, 450 + 100 * (100_500 - 9))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sb3_ppo_variants.errors.CutEpisodesWarning")
def test_cut_episodes_are_named_wherever_their_score_appears(cli):
    config = tank(eval_max_steps=20, baseline="tests.wrapped_envs:top_up")
    with pytest.warns(CutEpisodesWarning, match="had not ended after 20 steps"):
        summary = train(config).summary
    whole, cut = returns_by_hand(topping_up, config), returns_by_hand(topping_up, config, limit=20)
    assert 0 < summary["cut_episodes"] == np.not_equal(whole, cut).sum() < 6
    assert summary["mean_reward"] == pytest.approx(np.mean(cut))

    Path("conf.yml").write_text(tank("EndlessTank-v0", eval_max_steps=20).to_yaml())
    Path("suite.yml").write_text("envs: EndlessTank-v0\nseeds: 1\nconf_file: conf.yml\nsettings: {a: {}}")
    commands = [
        "train -conf conf.yml --run-dir run",
        "eval run --csv played.csv",
        "bench suite.yml --n-jobs 1 --results results.csv",
        "report nowhere -o out --results results.csv",
        "report run",
        "tune -conf conf.yml --run-dir study --n-trials 1 --n-jobs 1 --final-seeds 1",
    ]
    assert [each for each in commands if "6 evaluation episodes cut" not in cli(*each.split())[1]] == []
    for page in ("run/report/report.md", "study/best.yml"):
        assert "6 evaluation episodes cut" in Path(page).read_text()
    for table in ("results", "run/report/runs", "run/report/scores", "study/trials", "study/finalists"):
        assert pd.read_csv(f"{table}.csv")["cut_episodes"].tolist() == [6]
    assert pd.read_csv("played.csv")["cut"].all()
    assert set(pd.read_csv("run/progress.csv")["eval/cut_episodes"].dropna()) == {2}


def test_an_ended_run_is_scored_again_when_the_evaluation_keys_change(tmp_path):
    first = train(tank(), tmp_path / "Tank-v0/clip/seed_3").summary
    (outcome,) = bench([tank(final_eval_episodes=9)], tmp_path, n_jobs=1)
    expected = train(tank(final_eval_episodes=9)).summary["mean_reward"]
    assert read_summary(outcome.run_dir)["mean_reward"] == expected != first["mean_reward"]
    assert read_summary(outcome.run_dir / "earlier_score") == first
    assert report(tmp_path).comparison.scores["Tank-v0", "clip"].tolist() == [expected]


def test_a_baseline_is_scored_again_in_each_of_its_figures(tmp_path):
    train(tank(baseline="tests.wrapped_envs:top_up"), tmp_path)
    config = tank(baseline="tests.wrapped_envs:top_up", final_eval_episodes=9)
    summary = train(config, tmp_path).summary
    expected = pytest.approx(np.mean(returns_by_hand(topping_up, config)))
    assert (summary["mean_reward"], summary["train_mean_reward"]) == (expected, expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"env_wrapper": GYMNASIUM + "NormalizeObservation"},
        {"env_wrapper": OURS + "RunningMean"},
        {"env_wrapper": OURS + "RunningMax"},
        {"vec_env_wrapper": OURS + "VecRunningMean"},
        {"env_id": "NormalisedInside-v0"},
    ],
)
def test_statistics_that_evaluation_would_lack_are_refused_before_any_work(keys, tmp_path):
    with pytest.raises(ConfigError, match="set `normalize: true`"):
        train(tank(**keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"env_wrapper": OURS + "Noisy"},
        {"env_wrapper": {OURS + "Noisy": {"seed": 1}}},
        {"env_wrapper": OURS + "Change"},
        {"env_wrapper": GYMNASIUM + "NormalizeReward"},
        {"vec_env_wrapper": "stable_baselines3.common.vec_env.VecNormalize"},
    ],
)
def test_noise_short_memory_and_saved_statistics_are_not_refused(keys, tmp_path):
    summary = train(tank(**keys), tmp_path).summary
    assert np.mean([each.reward for each in evaluate(tmp_path)]) == pytest.approx(summary["mean_reward"], rel=0.05)


@pytest.mark.parametrize("name", ["Ramp", "ramp", "ramp_method"])
def test_each_episode_has_a_rule_of_its_own(name):
    def ramping():
        rule = Ramp()
        return lambda seen: [rule(seen[-1])]

    wrappers = [OURS + "Effort", {GYMNASIUM + "RescaleAction": {"min_action": -1, "max_action": 1}}]
    config = tank(baseline=f"tests.wrapped_envs:{name}", env_wrapper=wrappers, metrics=["effort", "poured"])
    summary = train(config).summary
    assert summary["mean_reward"] == pytest.approx(np.mean(returns_by_hand(ramping, config)))
    assert summary["metrics"]["effort"] == summary["metrics"]["poured"] > 10


def test_a_rule_that_cannot_be_copied_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="each episode needs its own"):
        train(tank(baseline="tests.wrapped_envs:locked"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_variant_is_laid_over_both_envs_arguments(cli):
    entry = {"env_kwargs": {"split": "train", "leak": 0.1}, "eval_env_kwargs": {"split": "test"}}
    Path("conf.yml").write_text(tank(**entry).to_yaml())
    Path("suite.yml").write_text(
        "envs: [{Tank-v0: {pay: 10}}]\nseeds: 1\nconf_file: conf.yml\nbaselines: random\nsettings: {a: {}}"
    )
    for config in load_suite("suite.yml"):
        assert config["env_kwargs"] == {"split": "train", "leak": 0.1, "pay": 10}
        assert config["eval_env_kwargs"] == {"split": "test", "pay": 10}
    assert load_suite("suite.yml", env_kwargs={"leak": 0.5})[0]["env_kwargs"] == {"leak": 0.5, "pay": 10}

    remarks = cli("bench", "suite.yml", "--dry-run", "-params", "env_kwargs:dict(leak=0.5)")[2]
    assert "Dropped split from env_kwargs" in remarks
    assert "Evaluation goes without leak" in remarks
    assert (
        "Dropped split from env_kwargs" in cli("train", "-conf", "conf.yml", "--env-kwargs", "leak:0", "--dry-run")[2]
    )
