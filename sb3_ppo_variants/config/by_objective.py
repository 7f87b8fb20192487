"""An entry's ``by_objective`` key: for each objective, the values that take the place of the entry's own."""

from collections.abc import Mapping
from typing import Any

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.config import spellings, values
from sb3_ppo_variants.config.expressions import parse
from sb3_ppo_variants.config.run_config import blamed_on
from sb3_ppo_variants.objectives import OBJECTIVES, make_objective

KEY = "by_objective"
# These decide which values apply, or how the others are read.
_ONLY_FOR_THE_ENTRY = ("objective", "algo", "policy", "recipe", KEY)

Sections = dict[str, dict[str, Any]]


def checked_sections(given: Any, defaults: dict[str, Any], source: str) -> Sections:
    """All are checked, so that a mistake does not wait for the day that its objective is chosen.

    :param defaults: The arguments of the entry's algorithm
    """
    with blamed_on(source, KEY):
        given = parse(given) if isinstance(given, str) else {} if given is None else given
        if not isinstance(given, dict):
            raise ValueError(f"expected each objective's name, with its keys indented under it, got {given!r}")
        if given and "objective" not in defaults:
            raise ValueError("this entry's algo has no choice of objectives")
        names = [check_choice("objective", name, OBJECTIVES) for name in given]
    return {name: _checked_section(name, given[name], defaults, source) for name in names}


def _checked_section(objective: str, section: Any, defaults: dict[str, Any], source: str) -> dict[str, Any]:
    checked = {}
    with blamed_on(source, f"{KEY}.{objective}"):
        section = spellings.mapping(objective, {} if section is None else section)
    for key, value in section.items():
        with blamed_on(source, f"{KEY}.{objective}.{key}"):
            if key in _ONLY_FOR_THE_ENTRY:
                raise ValueError(f"{key} belongs to the entry itself")
            checked[key] = values.check_value(key, value, defaults)
            if key == "objective_kwargs":
                make_objective(objective, spellings.objective_options(checked[key] or {}))
    return checked


def with_section(entry: Mapping[str, Any], sections: Sections, objective: str) -> dict[str, Any]:
    """The entry as it stands for an objective that has a section."""
    if objective == (entry.get("objective") or "clip"):
        return {**entry, **sections[objective]}
    others = {key: value for key, value in entry.items() if key != "objective_kwargs"}
    return {**others, "objective": objective, **sections[objective]}
