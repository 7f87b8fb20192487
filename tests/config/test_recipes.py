"""Recipes and the config keys that they are made of."""

from pathlib import Path

import optuna
import pytest

from sb3_ppo_variants import ConfigError, from_recipe, load_config, load_suite, sample_hyperparameters, train
from sb3_ppo_variants.config.env_checks import completed
from sb3_ppo_variants.studies import trial_configs
from sb3_ppo_variants.studies.space import SearchSpace
from tests.helpers import LATER_OBJECTIVES, assert_identical, toy_config

pytestmark = pytest.mark.filterwarnings("ignore:.*clipped")
RECIPES = [
    "spinning_up",
    "value_clipped",
    "monte_carlo",
    "kl_penalty",
    "soft_old_policy",
    "q_assisted",
    "vanilla_pg",
    "dqn",
]
QUICK = {"n_timesteps": 256, "eval_freq": 0, "eval_episodes": 1, "final_eval_episodes": 1, "seed": 0}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_and_its_recorded_config_repeats_it(recipe, cli):
    env = "CartPole-v1" if recipe == "dqn" else "Pendulum-v1"
    short = [f"{key}:{value}" for key, value in (QUICK | ({} if recipe == "dqn" else {"n_steps": 128})).items()]
    status, _, err = cli("train", "--env", env, "--recipe", recipe, "--run-dir", "run", "--hyperparams", *short)
    assert status == 0
    assert "a recipe keeps only the environment's keys" in err
    stored = load_config(conf_file="run/config.yml")
    assert (stored.label, stored["n_envs"], stored["gamma"]) == (recipe, 1, 0.99)
    read = load_config(env, recipe=recipe, **QUICK, **({} if recipe == "dqn" else {"n_steps": 128}))
    Path("read.yml").write_text(read.to_yaml())
    assert stored == completed(read) == completed(load_config(conf_file="read.yml"))
    assert ("torch engine" in err) == (recipe == "q_assisted")


def test_one_call_gives_the_model_that_the_command_trains():
    options = QUICK | {"n_steps": 128}
    trained = train(load_config("Pendulum-v1", recipe="monte_carlo", **options)).model
    assert_identical(from_recipe("monte_carlo", "Pendulum-v1", **options).learn(256), trained)


def test_recipes_follow_the_action_space_and_keep_the_environments_keys():
    discrete, continuous = (from_recipe("monte_carlo", env) for env in ("Acrobot-v1", "Pendulum-v1"))
    assert (discrete.n_steps, discrete.n_epochs, discrete.learning_rate, discrete.fixed_std) == (2000, 4, 2e-3, None)
    assert (continuous.n_steps, continuous.n_epochs, continuous.fixed_std, continuous.use_sde) == (4000, 80, 0.5, False)
    assert type(continuous.policy).__name__ == "MlpTanhPolicy"
    assert discrete.get_vec_normalize_env() is not None
    assert tuple(discrete.policy.optimizer.defaults["betas"]) == (0.9, 0.99)
    assert load_config("Acrobot-v1", recipe="monte_carlo")["n_timesteps"] == 1_000_000
    assert load_config("CartPole-v1", recipe="spinning_up", n_envs=8)["n_steps"] == 500


def test_what_was_given_or_switched_off_survives_the_look_at_the_env():
    given = {"n_epochs": 3, "fixed_std": None, "standardize_returns": False}
    config = completed(load_config("Pendulum-v1", recipe="monte_carlo", **given))
    assert [config.get(key) for key in (*given, "n_steps")] == [3, None, None, 4000]


def test_the_objective_of_kl_penalty_can_be_switched():
    assert load_config("CartPole-v1", recipe="kl_penalty")["objective_kwargs"]["desired_kl"] == 0.001
    fixed = load_config("CartPole-v1", recipe="kl_penalty", objective="fixed_kl")
    assert (fixed["objective_kwargs"], fixed["n_steps"] // fixed["batch_size"]) == ({"kl_coef": 3.0}, 4)
    assert "objective_kwargs" not in load_config("CartPole-v1", recipe="kl_penalty", objective="clip").settings


def test_an_entry_can_name_a_recipe_and_change_it(tmp_path):
    (tmp_path / "c.yml").write_text("CartPole-v1: {recipe: spinning_up, target_kl: null, critic_epochs: 1e1}")
    config = load_config(conf_file=tmp_path / "c.yml")
    assert (config.get("target_kl"), config["critic_epochs"], config["batch_size"]) == (None, 10, None)


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        ("CartPole-v1", {"recipe": "q_assisted"}, "q_assisted needs continuous actions.*Discrete"),
        ("Pendulum-v1", {"recipe": "dqn"}, "dqn needs discrete actions.*Box"),
        ("CartPole-v1", {"recipe": "dqn", "objective": "clip"}, "dqn cannot combine with objective clip"),
        ("CartPole-v1", {"recipe": "spinning_up", "algo": "ppo"}, "spinning_up cannot combine with algo ppo"),
        ("Pendulum-v1", {"recipe": "monte_carlo", "algo": "ppo_variant_lstm"}, "monte_carlo.*MlpLstmPolicy"),
        ("CartPole-v1", {"recipe": "spinningup"}, "Did you mean 'spinning_up'"),
        ("CartPole-v1", {"extensions": {"gradient_noise": {"std": -1}}}, "extensions.*gradient_noise.*std must be"),
        ("CartPole-v1", {"algo": "ppo", "batch_size": None}, "batch_size has no value"),
    ],
)
def test_bad_combinations_name_both_sides(env, overrides, message):
    with pytest.raises(ConfigError, match=message):
        completed(load_config(env, **overrides))


def test_a_blank_value_does_not_pass_for_null(tmp_path):
    (tmp_path / "c.yml").write_text("CartPole-v1:\n  batch_size:\n")
    with pytest.raises(ConfigError, match="line 2: batch_size has no value"):
        load_config(conf_file=tmp_path / "c.yml")


@pytest.mark.parametrize(
    "spelling",
    ["gradient_noise", ["gradient_noise"], {"gradient_noise": None}, "dict(gradient_noise=dict(std='5e-2'))"],
)
def test_extensions_have_one_meaning_however_they_are_written(spelling):
    assert toy_config(extensions=spelling)["extensions"] == {"gradient_noise": {"std": 0.05}}


def test_a_config_can_name_an_auxiliary_loss_of_the_users():
    model = train(toy_config(extensions="tests.training.test_extensions.PredictReturns")).model
    assert model.extensions[0].optimizer.state


@pytest.mark.parametrize(
    ("objective", "expected"),
    list(
        zip(
            LATER_OBJECTIVES,
            [
                {"kl_coef"},
                {"kl_coef", "clip_range"},
                {"max_ratio", "clip_range"},
                {"clip_low", "clip_high"},
                {"epsilon"},
            ],
            strict=True,
        )
    ),
)
def test_the_tuner_knows_the_later_objectives(objective, expected):
    trial = optuna.create_study().ask()
    assert sample_hyperparameters(trial, objective=objective)["objective"] == objective
    assert {
        key.removeprefix("objective_kwargs.") for key in trial.params if key.startswith(("objective_", "clip_"))
    } == expected


def test_the_tuner_knows_the_adaptive_rate():
    base = toy_config(extensions={"kl_adaptive_lr": {"factor": 2}, "gradient_noise": {}})
    trial = optuna.create_study().ask()
    extensions = trial_configs.apply(SearchSpace.load(None, (), base).draw(trial, base), base, "")["extensions"]
    assert extensions["kl_adaptive_lr"]["desired_kl"] == trial.params["extensions.kl_adaptive_lr.desired_kl"]
    assert (extensions["kl_adaptive_lr"]["factor"], list(extensions)) == (2, list(base["extensions"]))


def test_the_shipped_suite_has_each_recipe_on_three_seeds():
    assert sorted(config.label for config in load_suite("recipes")) == sorted(RECIPES * 3)
