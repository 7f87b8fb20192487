"""A recipe's model in one call."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ppo_variants.experiments.config import building, environments
from sb3_ppo_variants.experiments.config.config_file import load_config


def from_recipe(recipe: str, env_id: str, **overrides: Any) -> BaseAlgorithm:
    """The untrained model, with its env, that ``ppo-variants train --env ENV_ID --recipe RECIPE`` would train.

    :param overrides: ``conf_file``, and config keys to change
    """
    config = load_config(env_id, recipe=recipe, **overrides)
    return building.build_model(config, environments.build_env(config, config["n_envs"]))
