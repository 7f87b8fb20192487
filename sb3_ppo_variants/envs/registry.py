"""Finds an environment by its id, and says what to install if it cannot be made."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec as find_module

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_ppo_variants.checks import did_you_mean
from sb3_ppo_variants.errors import ConfigError, missing_extra

# By a word of the env's entry point: our extra, and what it installs.
_EXTRAS = {
    "classic_control": ("classic", '"gymnasium[classic-control]"'),
    "box2d": ("box2d", '"gymnasium[box2d]"'),
    "mujoco": ("mujoco", '"gymnasium[mujoco]"'),
    "AtariEnv": ("atari", "ale-py opencv-python-headless"),
}
_ATARI_ID = re.compile(r"ALE/.*|.*NoFrameskip-v\d+")
#: What a worker's command has registered, perhaps in a notebook cell that the worker cannot import.
SPECS_FROM_COMMAND: dict[str, EnvSpec] = {}


def find_spec(env_id: str, packages: Iterable[str] = ()) -> EnvSpec:
    """:param packages: Modules that register envs when imported. The id may name one too, as ``module:Env-v0``"""
    module, _, name = env_id.rpartition(":")
    for package in filter(None, [*packages, module]):
        try:
            import_module(package)
        except (ImportError, TypeError) as error:
            raise ConfigError(f"Cannot import {package!r}, which should register {name!r}: {error}") from error
    if name in SPECS_FROM_COMMAND:
        return SPECS_FROM_COMMAND[name]
    if name not in gym.registry and find_module("ale_py"):
        import_module("ale_py")
    if name in gym.registry:
        return gym.registry[name]
    if is_atari_id(name) and not find_module("ale_py"):
        raise missing_extra("atari", name, _EXTRAS["AtariEnv"][1])
    if _versions_of(name):
        raise _other_versions(name)
    hint = did_you_mean(name, gym.registry)
    raise ConfigError(f"Unknown env {name!r}.{hint} If a package registers it, name that with --gym-packages.")


def _versions_of(name: str) -> list[str]:
    task = re.sub(r"-v\d+$", "", name)
    return [each for each in gym.registry if each.startswith(f"{task}-v")]


def _other_versions(name: str) -> ConfigError:
    return ConfigError(
        f"Gymnasium cannot make {name!r}. Did you mean {_versions_of(name)[-1]!r}? Scores differ between versions. For "
        "a stored run, change the id in its config.yml, or in an RL Zoo folder's args.yml"
    )


def is_atari_id(env_id: str) -> bool:
    module, _, name = env_id.rpartition(":")
    return module == "ale_py" or bool(_ATARI_ID.fullmatch(name))


def is_atari(spec: EnvSpec) -> bool:
    return "AtariEnv" in str(spec.entry_point)


@contextmanager
def extras_named(spec: EnvSpec) -> Iterator[None]:
    """Turn the lack of a simulator or renderer into an error with the install command."""
    try:
        yield
    except ImportError as error:
        if "gymnasium-robotics" not in str(error):
            raise
        raise _other_versions(spec.id) from error  # MuJoCo's early versions are registered only to say that they moved
    except (gym.error.DependencyNotInstalled, AssertionError) as error:
        # SB3's Atari wrappers assert that OpenCV is there.
        if isinstance(error, AssertionError) and "OpenCV" not in str(error):
            raise
        for word, (extra, requirements) in _EXTRAS.items():
            if word in str(spec.entry_point):
                raise missing_extra(extra, spec.id, requirements) from error
        raise ConfigError(f"{spec.id}: {error}") from error
