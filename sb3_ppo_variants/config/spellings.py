"""The ways in which people write a number, a schedule or a mapping, and the one way in which we keep each."""

import inspect
from contextlib import suppress
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_ppo_variants.checks import Range, check_choice, check_flag, check_integer, check_number
from sb3_ppo_variants.config.expressions import Code, parse


def as_number(value: Any) -> Any:
    """YAML 1.1 tools write ``3e-4`` as text, and people quote numbers."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def as_integer(value: Any) -> Any:
    """The Zoo writes whole numbers as floats, such as ``1e6``."""
    number = as_number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def as_schedule(value: Any) -> Any:
    """``lin_0.1`` falls from 0.1 to 0 over the run."""
    value = as_number(value)
    if not isinstance(value, str):
        return value
    start = as_number(value.removeprefix("lin_"))
    if isinstance(start, str):
        raise ValueError(f"expected a number, or 'lin_' and a number for a linear decay to 0, got {value!r}")
    return LinearSchedule(start, 0.0, 1.0)


def schedule_text(value: Any) -> Any:
    """The reverse of ``as_schedule``."""
    return f"lin_{value.start!r}" if isinstance(value, LinearSchedule) else value


def objective_options(options: dict[str, Any]) -> dict[str, Any]:
    """``objective_kwargs`` as the constructor takes them."""
    return {key: as_schedule(value) if key == "kl_coef" else as_number(value) for key, value in options.items()}


def mapping(key: str, value: Any) -> dict[str, Any]:
    value = parse(value) if isinstance(value, str) else value
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise ValueError(f'{key} must be a mapping or a "dict(...)" string, got {value!r}')
    return plain(value)


def plain(value: Any, key: Any = "") -> Any:
    if isinstance(value, dict):
        return {name: plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, type):
        return Code.of(value)
    if isinstance(value, str) and (key == "activation_fn" or str(key).endswith("_class")):
        return Code(value)
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError(f"a config holds only numbers, text, lists, mappings and classes, got {value!r}")
    return float(value) if isinstance(value, float) else value


def like_default(key: str, value: Any, default: Any) -> Any:
    """Check a value that we have no rule for against the type of its default."""
    if isinstance(default, bool):
        return check_flag(key, value)
    if isinstance(default, int):
        return check_integer(key, as_integer(value), -1)
    return check_number(key, as_number(value), Range(infinite=True)) if isinstance(default, float) else value


def options_of(cls: type, options: dict[str, Any], n_positional: int) -> dict[str, Any]:
    """Check keyword arguments against a constructor, less its first arguments, which a run supplies."""
    parameters = dict(list(inspect.signature(cls).parameters.items())[n_positional:])
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    checked = {}
    for name, value in options.items():
        default = parameters[check_choice(f"{cls.__name__} option", name, parameters)].default
        checked[name] = value if type(default) is int else like_default(name, value, default)
    return checked


def whole_number(key: str, value: Any, low: int, high: float = float("inf")) -> int:
    return check_integer(key, as_integer(value), low, high)
