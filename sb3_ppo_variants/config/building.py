"""Turns a config into a model and callbacks. Whatever fails here is blamed on its key."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.building import check_net_arch
from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config import environments, spellings
from sb3_ppo_variants.config.config_file import load_config
from sb3_ppo_variants.config.env_checks import completed
from sb3_ppo_variants.config.expressions import Code, called, with_code_loaded
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs.actions import require_masks, takes_masks
from sb3_ppo_variants.training.settings import RULES


def from_recipe(recipe: str, env_id: str, **overrides: Any) -> BaseAlgorithm:
    """The untrained model, with its env, that ``ppo-variants train --env ENV_ID --recipe RECIPE`` would train.

    :param overrides: ``conf_file``, and config keys to change
    """
    config = completed(load_config(env_id, recipe=recipe, **overrides))
    return build_model(config, environments.build_env(config, config["n_envs"]))


def build_model(config: RunConfig, env: VecEnv) -> BaseAlgorithm:
    config = completed(config)
    algorithm = config.algorithm
    arguments = {}
    for key in algorithm.defaults.keys() & config.settings.keys():
        with config.blamed_for(key):
            arguments[key] = model_argument(key, config[key])
    with config.blamed_for("policy"):
        policy, aliases = config["policy"], algorithm.cls.policy_aliases
        policy_class = Code(policy).load() if "." in policy else aliases[check_choice("policy", policy, aliases)]
        arguments["policy"] = policy_class if "." in policy else policy
    with config.blamed_for("policy_kwargs"):
        arguments["policy_kwargs"] = spellings.options_of(policy_class, arguments.get("policy_kwargs", {}), 3)
        if not algorithm.is_ours and issubclass(policy_class, ActorCriticPolicy):
            check_net_arch(arguments["policy_kwargs"].get("net_arch"), policy_class)
    if takes_masks(policy_class):
        with config.blamed_for("algo"):
            require_masks(env)
    with config.blamed_for(None):
        return algorithm.cls(env=env, **arguments)


def build_callbacks(config: RunConfig) -> list[BaseCallback]:
    with config.blamed_for("callback"):
        callbacks = [called(call) for call in config.get("callback", ())]
        if wrong := [callback for callback in callbacks if not isinstance(callback, BaseCallback)]:
            raise ValueError(f"expected a BaseCallback, got {wrong[0]!r}")
    return callbacks


def model_argument(key: str, value: Any) -> Any:
    """A config value as a constructor takes it."""
    if key in RULES and RULES[key].scheduled:
        return spellings.as_schedule(value)
    if key == "objective_kwargs":
        return spellings.objective_options(value)
    if key == "extensions":
        return [called({name: options}) if "." in name else {name: options} for name, options in value.items()]
    return tuple(value) if key == "train_freq" and isinstance(value, list) else with_code_loaded(value)
