"""A fast drop-in for Stable-Baselines3's PPO, with KL objectives and value clipping."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_ppo_variants.algorithms.agent import Agent as Agent
    from sb3_ppo_variants.algorithms.agent import load_agent as load_agent
    from sb3_ppo_variants.algorithms.ppo_variant import PPOVariant as PPOVariant
    from sb3_ppo_variants.errors import NonFiniteError as NonFiniteError
    from sb3_ppo_variants.objectives.base import Objective as Objective

__version__ = "0.1.0"

# Imported on first use, since SB3 and torch take over a second.
_HOMES = {
    "Agent": "algorithms.agent",
    "NonFiniteError": "errors",
    "Objective": "objectives.base",
    "PPOVariant": "algorithms.ppo_variant",
    "load_agent": "algorithms.agent",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
