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


def recipe_keys(name: str, action_space: spaces.Space, n_envs: int, policy: str) -> dict[str, Any]:
    recipe, kind = _recipes()[name], _KINDS[isinstance(action_space, spaces.Box)]
    if (kinds := [each for each in _KINDS if each in recipe]) and kind not in kinds:
        raise ValueError(f"the recipe {name} needs {kinds[0]} actions, so it cannot combine with {action_space}")
    keys = {key: value for key, value in recipe.items() if key not in _KINDS} | recipe.get(kind, {}) | {"name": name}
    if size := keys.pop("rollout_size", None):
        keys["n_steps"] = -(-size // (n_envs * place_in_job()[1]))
    if keys.pop("tanh_mean", False) and "." not in policy and "Tanh" not in policy:
        if "Lstm" in policy:
            raise ValueError(f"the recipe {name} needs a tanh-bounded mean, so it cannot combine with {policy}")
        keys["policy"] = policy.replace("Policy", "TanhPolicy")
    return keys
