"""A suite file: environments x named settings x seeds."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config import spellings, values, yaml_io
from sb3_ppo_variants.config.config_file import ConfigFile
from sb3_ppo_variants.config.resolve import baseline_config
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError

MAX_RUNS = 100_000
DEFAULT_SEEDS = 5
_KEYS = ("envs", "settings", "seeds", "conf_file", "hyperparams", "baselines")


def load_suite(
    suite: str | os.PathLike[str], seeds: int | list[int] | None = None, baselines: Sequence[str] = (), **overrides: Any
) -> list[RunConfig]:
    """The config of each run, a seed at a time, so that a sweep cut short is still balanced.

    :param suite: A YAML file, or the name of a shipped suite
    :param seeds: In place of the file's: how many, counting from 0, or which
    :param baselines: Beside the file's: each ``"random"`` or ``"module:function"``
    :param overrides: Config keys to change in every run
    """
    shipped = yaml_io.SHIPPED / "suites" / f"{suite}.yml"
    path = shipped if not Path(suite).is_file() and shipped.is_file() else Path(suite)
    data, source = yaml_io.read_mapping(path), str(suite)
    for key in data:
        with blamed_on(source, key):
            check_choice("key", key, _KEYS)
    with blamed_on(source, "baselines"):
        listed = data.get("baselines") or []
        rules = [
            values.check_value("baseline", x, {})
            for x in [*(listed if isinstance(listed, list) else [listed]), *baselines]
        ]
    with blamed_on(source, "seeds"):
        seed_list = _seeds(data.get("seeds", DEFAULT_SEEDS) if seeds is None else seeds)
    with blamed_on(source, "hyperparams"):
        shared = {"n_threads": 1} | spellings.mapping("hyperparams", data.get("hyperparams") or {})
    with blamed_on(source, "settings"):
        settings = _settings(data.get("settings"))
    with blamed_on(source, "envs"):
        envs_of = {name: _envs(setting.pop("envs", data.get("envs"))) for name, setting in settings.items()}
    if sum(map(len, envs_of.values())) * len(seed_list) > MAX_RUNS:
        raise ConfigError(f"{source}: more than the limit of {MAX_RUNS:,} runs")

    files: dict[Any, ConfigFile] = {}
    configs = []
    pairs = [(place, env, name) for name, envs in envs_of.items() for place, env in enumerate(envs)]
    for _, (env_id, variant), name in sorted(pairs, key=lambda pair: pair[0]):
        setting = settings[name]
        changes: dict[str, Any] = shared | setting | overrides | {"name": name}
        if "seed" in changes:
            raise ConfigError(f"{source}, setting {name!r}, key 'seed': a suite gives its seeds under 'seeds'")
        conf_file = changes.pop("conf_file", data.get("conf_file"))
        conf_file = path.parent / str(conf_file) if conf_file else None
        if conf_file not in files:
            files[conf_file] = ConfigFile(conf_file)
        place = f"{source}, setting {name!r}"
        if variant:
            with blamed_on(place, "env_kwargs"):
                common, own, flags = (
                    spellings.mapping("env_kwargs", layer.get("env_kwargs") or {})
                    for layer in (shared, setting, overrides)
                )
            changes |= {"env_kwargs": common | own | flags} if "env_kwargs" in changes else {}
            variant = {key: (own | flags).get(key, value) for key, value in variant.items()}
        configs.append(_with_variant(files[conf_file].resolve(env_id, changes, place), variant))
    tasks = {config.task: config for config in reversed(configs)}
    configs += [baseline_config(config, rule) for config in tasks.values() for rule in dict.fromkeys(rules)]
    return [config.with_settings(seed=seed) for seed in seed_list for config in configs]


def _with_variant(config: RunConfig, variant: dict[str, Any]) -> RunConfig:
    """The variant is laid over the arguments of training's env, and over those of evaluation's."""
    keys = ["env_kwargs", *config.settings.keys() & {"eval_env_kwargs"}] if variant else []
    return config.with_settings(**{key: config.get(key, {}) | variant for key in keys})


def _distinct(items: Any, kind: Any, what: str) -> list[Any]:
    if not isinstance(items, list) or not items or not all(isinstance(item, kind) for item in items):
        raise ValueError(f"expected a list of {what}, got {items!r}")
    # Folders are named after them, and some file systems ignore case.
    if len({str(item).casefold() for item in items}) < len(items):
        raise ValueError(f"the {what} must differ, and by more than case, got {items!r}")
    return items


def _envs(envs: Any) -> list[tuple[str, dict[str, Any]]]:
    """Each is an id, or a mapping from one id to its ``env_kwargs``."""
    tasks = []
    for env in _distinct([envs] if isinstance(envs, str) else envs, str | dict, "env ids"):
        if isinstance(env, dict) and len(env) != 1:
            raise ValueError(f"write a variant as 'ID: {{argument: value}}', got {env!r}")
        ((env_id, arguments),) = (env if isinstance(env, dict) else {env: None}).items()
        tasks.append((str(env_id), spellings.mapping(env_id, arguments or {})))
    return tasks


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, list):
        return _distinct([values.check_value("seed", seed, {}) for seed in seeds], int, "seeds")
    return list(range(spellings.whole_number("seeds (a count, or a list)", seeds, 1, MAX_RUNS)))


def _settings(settings: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(settings, Mapping) or not settings:
        raise ValueError(f"expected a mapping from each setting's name to its config keys, got {settings!r}")
    names = _distinct(list(map(str, settings)), str, "names")
    return {name: spellings.mapping(name, keys or {}) for name, keys in zip(names, settings.values(), strict=True)}
