"""The algorithms that a config's ``algo`` can name."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from sb3_ppo_variants.errors import missing_extra

DEFAULT_ALGO = "ppo_variant"
#: The policy that suits the env, which is known only once that is built.
AUTO_POLICY = "auto"
# A run sets these itself.
_NOT_FROM_CONFIGS = ("env", "tensorboard_log", "verbose", "_init_setup_model")


@dataclass(frozen=True)
class Algorithm:
    module: str
    class_name: str
    family: str  # hyperparameters carry over within a family

    @property
    def is_ours(self) -> bool:
        return self.module == "sb3_ppo_variants"

    @property
    def cls(self) -> Any:
        try:
            return getattr(import_module(self.module), self.class_name)
        except ModuleNotFoundError as error:
            if error.name != "sb3_contrib":
                raise
            raise missing_extra("contrib", self.class_name, "sb3-contrib") from error

    @property
    def defaults(self) -> dict[str, Any]:
        """Each argument that a config may give, with its default."""
        parameters = inspect.signature(self.cls).parameters
        defaults = {name: each.default for name, each in parameters.items() if name not in _NOT_FROM_CONFIGS}
        return defaults | {"policy": "MlpPolicy"}


ALGORITHMS = {
    "ppo_variant": Algorithm("sb3_ppo_variants", "PPOVariant", "ppo"),
    "ppo_variant_mask": Algorithm("sb3_ppo_variants", "MaskablePPOVariant", "ppo"),
    "ppo_variant_lstm": Algorithm("sb3_ppo_variants", "RecurrentPPOVariant", "ppo"),
    "ppo_variant_mask_lstm": Algorithm("sb3_ppo_variants", "MaskableRecurrentPPOVariant", "ppo"),
    "ppo": Algorithm("stable_baselines3", "PPO", "ppo"),
    "a2c": Algorithm("stable_baselines3", "A2C", "a2c"),
    "dqn": Algorithm("stable_baselines3", "DQN", "dqn"),
    "trpo": Algorithm("sb3_contrib", "TRPO", "trpo"),
}


def for_policy(algo: str, policy: Any) -> str:
    """An LSTM policy's alias selects the recurrent form by itself."""
    return f"{algo}_lstm" if str(policy).endswith("LstmPolicy") and f"{algo}_lstm" in ALGORITHMS else algo


def policy_for(algo: str, policy: str) -> str:
    """A recurrent form takes the LSTM twin of a feed-forward alias."""
    is_feed_forward_alias = "." not in policy and "Lstm" not in policy and "Tanh" not in policy
    return policy.replace("Policy", "LstmPolicy") if algo.endswith("_lstm") and is_feed_forward_alias else policy
