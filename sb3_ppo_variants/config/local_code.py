"""Lets a config name the user's own code, in their folder or their notebook, and finds it again in any process."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import gymnasium as gym

from sb3_ppo_variants.config.expressions import NAMED_OBJECTS, Code, name_and_options
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs import registry

Result = TypeVar("Result")


def use_paths(folders: Iterable[str]) -> None:
    """They go last, so that they shadow nothing that is installed."""
    sys.path.extend(folder for folder in folders if folder not in sys.path)


def find_paths(env_id: str, settings: Mapping[str, Any]) -> list[str]:
    """The recorded folders, and the current one or the script's if it holds a module that the config names."""
    calls = [call for key in ("env_wrapper", "vec_env_wrapper", "callback") for call in settings.get(key) or ()]
    names = [*(settings.get("gym_packages") or ()), *(name_and_options(call)[0] for call in calls)]
    names += [name for name in (env_id, settings.get("baseline", "")) if ":" in name]
    names += [name for name in (settings.get("policy", ""),) if "." in name]
    names += [name for name in settings.get("extensions") or () if "." in name]
    names += [name for name in _texts_in(settings.get("policy_kwargs")) if "." in name]
    names += [name for name in _texts_in(settings) if isinstance(name, Code)]
    modules = {name.replace(":", ".").partition(".")[0] for name in names}

    invalidate_caches()
    nearby = dict.fromkeys(str(Path(folder).absolute()) for folder in (".", sys.path[0]))
    holding = [
        folder for folder in nearby if any(PathFinder.find_spec(module, [folder]) for module in modules if module)
    ]
    folders = list(dict.fromkeys([*(settings.get("import_paths") or ()), *holding]))
    use_paths(folders)
    return folders


def portable(function: Callable[..., Result], configs: Iterable[RunConfig], *more: object) -> Callable[..., Result]:
    """The function, for another process. It brings the envs and classes that only this one may know.

    :param more: Other data, such as a search space, that may name classes
    """
    specs, objects, configs = {}, {}, list(configs)
    for config in {config.env_id: config for config in configs}.values():
        name = config.env_id.rpartition(":")[2]
        if spec := registry.SPECS_FROM_COMMAND.get(name, gym.registry.get(name)):
            if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
                spec = replace(spec, entry_point=Code(spec.entry_point).load())
            # An env that cannot be pickled may still be registered there by the modules that the config names.
            importable = "gym_packages" in config.settings or ":" in config.env_id
            with suppress(Exception) if importable else _sending(name):
                specs[name] = cloudpickle.dumps(spec)
    for name in set(_texts_in([[config.settings for config in configs], more])):
        if name.startswith(("__main__.", "__main__:")) or (name in NAMED_OBJECTS and "<locals>" in name):
            with _sending(name):
                objects[name] = cloudpickle.dumps(Code(name).load())
    folders = [os.path.abspath(folder) for folder in sys.path]
    return partial(_call_with_code, function, os.getpid(), folders, specs, objects)


def _sending(name: str) -> AbstractContextManager[None]:
    return blamed_on(f"{name} cannot be sent to another process, so define it in a module", errors=Exception)


def _call_with_code(
    function: Callable[..., Result],
    origin: int,
    folders: list[str],
    specs: dict[str, bytes],
    objects: dict[str, bytes],
    *arguments: object,
) -> Result:
    if os.getpid() != origin:
        use_paths(folders)
        registry.SPECS_FROM_COMMAND.update({name: cloudpickle.loads(spec) for name, spec in specs.items()})
        NAMED_OBJECTS.update({name: cloudpickle.loads(each) for name, each in objects.items()})
    return function(*arguments)


def _texts_in(data: object) -> Iterator[str]:
    """With the names of classes, which a search space may hold as they are."""
    if isinstance(data, str | type):
        yield Code.of(data) if isinstance(data, type) else data
    elif isinstance(data, dict | list | tuple):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _texts_in(item)
