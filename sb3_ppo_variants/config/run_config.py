"""A checked description of one run, and the algorithms that it can name."""

import inspect
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.expressions import to_yaml_value
from sb3_ppo_variants.errors import ConfigError, missing_extra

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


#: Keys that change a finished model's score.
SCORING_KEYS = ("final_eval_episodes", "eval_deterministic", "eval_max_steps")
#: Keys that do not change what is learnt up to any given step.
BOOKKEEPING_KEYS = (
    *("name", "task", "device", "gym_packages", "import_paths", "save_freq", "stop_reward"),
    *("eval_freq", "eval_episodes", "eval_n_envs", *SCORING_KEYS),
)


@dataclass(frozen=True)
class RunConfig:
    """Made by ``load_config``.

    :param settings: Zoo-style keys, as plain data, with the defaults filled in. Those that depend on the env's spaces,
        such as ``policy: auto``, are filled in when a run begins
    :param source: The file and entry that it came from
    :param notes: What was dropped from that entry, and why
    """

    env_id: str
    settings: dict[str, Any]
    source: str = field(default="the config", compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __getitem__(self, key: str) -> Any:
        return self.settings[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.settings.get(key, default)

    @property
    def algorithm(self) -> Algorithm:
        return ALGORITHMS[self["algo"]]

    @property
    def label(self) -> str:
        return label_of(self.settings)

    @property
    def is_complete(self) -> bool:
        """Whether nothing in it waits for a look at the env."""
        return self["policy"] != AUTO_POLICY and "recipe" not in self.settings

    @property
    def task(self) -> str:
        return task_of(self.env_id, self.settings)

    @property
    def sign(self) -> int:
        """Scores times this are better when higher."""
        return -1 if self.get("minimize") else 1

    def with_settings(self, **settings: Any) -> "RunConfig":
        """A copy with these values, which must be canonical already."""
        return replace(self, settings=self.settings | settings)

    def without(self, *keys: str) -> "RunConfig":
        return replace(self, settings={key: value for key, value in self.settings.items() if key not in keys})

    def blamed_for(self, key: str | None) -> AbstractContextManager[None]:
        """For building what a key describes: any error then names that key."""
        return blamed_on(self.source, key, errors=Exception)

    def as_entry(self) -> dict[str, Any]:
        return {key: to_yaml_value(value) for key, value in self.settings.items()}

    def comparable(self) -> dict[str, Any]:
        """What decides training, as JSON has it: there, as after a trip through YAML, a tuple is a list."""
        entry = {key: value for key, value in self.as_entry().items() if key not in BOOKKEEPING_KEYS}
        return json.loads(json.dumps({"env": self.env_id, **entry}))

    def to_yaml(self) -> str:
        """A zoo-style document with this one entry."""
        return yaml_io.to_text({self.env_id: self.as_entry()})


def default_interval(n_timesteps: int) -> int:
    """Steps between evaluations, and between checkpoints: a tenth of the budget."""
    return -(-n_timesteps // 10)


def describe_differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """A line for each key that differs."""
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return "".join(f"\n  {key}: {old.get(key, 'not set')} there, {new.get(key, 'not set')} now" for key in keys)


def task_of(env_id: str, settings: dict[str, Any]) -> str:
    """Variants of an env are separate tasks, unless the config names its task."""
    if "task" in settings:
        return settings["task"]
    variant = to_yaml_value(settings.get("env_kwargs"))
    if isinstance(variant, dict):
        variant = ", ".join(f"{key}={value}" for key, value in sorted(variant.items()))
    return f"{env_id} ({variant})" if variant else env_id


def label_of(settings: dict[str, Any]) -> str:
    """What folders and reports call a run's setting."""
    return str(settings.get("name") or settings.get("baseline") or settings.get("objective") or settings["algo"])


@contextmanager
def blamed_on(source: str, key: Any = None, errors: Any = ValueError) -> Iterator[None]:
    """Turn an error into one that names the file, the entry and the key."""
    try:
        yield
    except ConfigError:
        raise
    except errors as error:
        place = source if key is None else f"{source}, key {key!r}"
        raise ConfigError(f"{place}: {str(error) or repr(error)}") from error
