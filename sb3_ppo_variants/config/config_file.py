"""Finds the entry of a zoo-style file that serves an env."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_ppo_variants.checks import did_you_mean
from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.errors import ConfigError


def load_config(
    env_id: str | None = None, conf_file: str | os.PathLike[str] | None = None, **overrides: Any
) -> RunConfig:
    """Resolve one entry of a config file in RL Zoo's format.

    :param env_id: The env, and the entry: its own, else ``atari`` for an Atari game, else ``default``.
        It may be left out if the file has one entry
    :param conf_file: By default, the shipped configs
    :param overrides: Keys to change. A new ``recipe``, ``objective`` or ``algo`` drops what belonged to the entry's own
    """
    return ConfigFile(conf_file).resolve(env_id, overrides, "the overrides")


class ConfigFile:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._name = "the shipped ppo.yml" if path is None else str(path)
        entries = yaml_io.read_mapping(yaml_io.SHIPPED / "ppo.yml" if path is None else Path(path))
        # The config.yml that RL Zoo saves with a run is one entry, without its env's id.
        self._entries = {"default": dict(entries)} if isinstance(entries, OrderedDict) else entries

    def resolve(self, env_id: str | None, overrides: Mapping[str, Any], overrides_source: str) -> RunConfig:
        if loose := [key for key, value in self._entries.items() if isinstance(value, str | int | float)]:
            raise ConfigError(f"{self._name}: {loose[0]!r} must be indented under an env id, or under 'default:'")
        if env_id is None:
            if len(self._entries) != 1 or {"default", "atari"} & self._entries.keys():
                raise ConfigError(f"{self._name} is not for just one env: say which with --env")
            env_id = str(*self._entries)
        name = self._entry_name(env_id, overrides)
        source = f"{self._name}, entry {name!r}"
        entry = {} if self._entries[name] is None else self._entries[name]
        if not isinstance(entry, dict):
            raise ConfigError(f"{source}: expected 'key: value' lines, got {entry!r}")
        return resolve_entry(env_id, entry, source, overrides, overrides_source)

    def _entry_name(self, env_id: str, overrides: Mapping[str, Any]) -> str:
        for name in (env_id, env_id.rpartition(":")[2]):
            if name in self._entries:
                return name
        default = self._entries.get("default")
        packages = overrides.get("gym_packages") or (isinstance(default, dict) and default.get("gym_packages"))
        # Whether the user's own modules register it shows only when they are imported, as a run begins.
        unseen = (packages or ":" in env_id) and not registry.is_atari_id(env_id)
        is_atari = not unseen and registry.is_atari(registry.find_spec(env_id.rpartition(":")[2]))
        fallback = "atari" if is_atari else "default"
        for name in (fallback, "default"):
            if name in self._entries:
                return name
        hint = did_you_mean(env_id, self._entries)
        raise ConfigError(f"{self._name} has no entry {env_id!r}, and no {fallback!r}.{hint}")
