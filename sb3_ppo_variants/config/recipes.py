"""Named versions of PPO, each as the config keys that make it."""

from functools import cache
from typing import Any

from gymnasium import spaces

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.training.ranks import place_in_job

_KINDS = ("discrete", "continuous")


@cache
def _recipes() -> dict[str, dict[str, Any]]:
    return yaml_io.read_mapping(yaml_io.SHIPPED / "recipes.yml")


def recipe_algo(name: Any) -> str | None:
    """None for those that any of our forms can run."""
    return _recipes()[check_choice("recipe", name, _recipes())].get("algo")


def keys_by_actions(name: str) -> set[str]:
    """The keys whose values depend on the kind of actions."""
    return {key for kind in _KINDS for key in _recipes()[name].get(kind, ())}


def recipe_keys(name: str, action_space: spaces.Space | None, n_envs: int) -> dict[str, Any]:
    """:param action_space: Without it, the keys that depend on it are left out"""
    recipe = _recipes()[name]
    keys: dict[str, Any] = {key: value for key, value in recipe.items() if key not in _KINDS} | {"name": name}
    if action_space is not None and (kinds := [each for each in _KINDS if each in recipe]):
        if (kind := _KINDS[isinstance(action_space, spaces.Box)]) not in kinds:
            raise ValueError(f"the recipe {name} needs {kinds[0]} actions, so it cannot combine with {action_space}")
        keys |= recipe[kind]
    if size := keys.pop("rollout_size", None):
        keys["n_steps"] = -(-size // (n_envs * place_in_job()[1]))
    return keys


def tanh_twin(name: str, policy: str) -> str:
    """For a recipe with ``tanh_mean``. A class of the user's own is left as it is."""
    if "Lstm" in policy and "." not in policy:
        raise ValueError(f"the recipe {name} needs a tanh-bounded mean, so it cannot combine with {policy}")
    return policy if "." in policy or "Tanh" in policy else policy.replace("Policy", "TanhPolicy")
