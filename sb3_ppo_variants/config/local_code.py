"""Lets a config name modules in the user's own folder, and finds them again from anywhere."""

import sys
from collections.abc import Iterable, Mapping
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from sb3_ppo_variants.config.expressions import name_and_options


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
    names += _class_names(settings.get("policy_kwargs"))
    modules = {name.replace(":", ".").partition(".")[0] for name in names}

    invalidate_caches()
    nearby = dict.fromkeys(str(Path(folder).absolute()) for folder in (".", sys.path[0]))
    holding = [
        folder for folder in nearby if any(PathFinder.find_spec(module, [folder]) for module in modules if module)
    ]
    folders = list(dict.fromkeys([*(settings.get("import_paths") or ()), *holding]))
    use_paths(folders)
    return folders


def _class_names(options: Any) -> list[str]:
    if isinstance(options, dict):
        return [name for value in options.values() for name in _class_names(value)]
    return [options] if isinstance(options, str) and "." in options else []
