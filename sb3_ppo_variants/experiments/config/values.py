"""What each config key may hold, and its one canonical spelling."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants.algorithms import arguments
from sb3_ppo_variants.checks import FINITE, Range, check_choice, check_flag, check_integer, check_number
from sb3_ppo_variants.envs.metrics import REDUCTIONS
from sb3_ppo_variants.experiments.config.algorithms import ALGORITHMS
from sb3_ppo_variants.experiments.config.expressions import Code, parse
from sb3_ppo_variants.experiments.config.yaml_io import NULL_IS_A_VALUE
from sb3_ppo_variants.objectives import OBJECTIVES
from sb3_ppo_variants.training.extensions.registry import items_of, make_named

MAX_ENVS = 65_536
MAX_THREADS = 1024
_POLICIES = [f"{inputs}{memory}Policy" for memory in ("", "Lstm", "Tanh") for inputs in ("Mlp", "Cnn", "MultiInput")]
VEC_ENVS = ("dummy", "subproc", "gymnasium", "envpool")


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
    return _plain(value)


def _plain(value: Any, key: Any = "") -> Any:
    if isinstance(value, dict):
        return {name: _plain(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, type):
        return Code(f"{value.__module__}.{value.__qualname__}")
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


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} must be text, got {value!r}")
    return str(value)


def _name(key: str, value: Any) -> str:
    return _text(key, _plain(value))


def _policy(key: str, value: Any) -> str:
    name = _name(key, value)
    is_dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    return name if is_dotted else check_choice(key, name, _POLICIES)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _calls(key: str, value: Any) -> list[Any]:
    """Wrappers or callbacks: each a dotted name, or a mapping from one name to its arguments."""
    calls: list[Any] = []
    for call in _listed(value):
        if not isinstance(call, dict):
            calls.append(_name(key, call))
        elif len(call) == 1:
            ((name, options),) = call.items()
            calls.append({_text(key, name): mapping(name, options)} if options else name)
        else:
            raise ValueError(f"indent a class's arguments further than its name, got {call!r}")
    return calls


def name_and_options(call: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The two parts of one checked wrapper or callback."""
    return next(iter(call.items())) if isinstance(call, dict) else (call, {})


def _normalize(key: str, value: Any) -> bool | dict[str, Any]:
    value = parse(value) if isinstance(value, str) else value
    if isinstance(value, dict):
        return options_of(VecNormalize, mapping(key, value), 1) or True
    return check_flag(key, value)


def _device(key: str, value: Any) -> str:
    try:
        return value if value == "auto" else str(th.device(_text(key, value)))
    except RuntimeError as error:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or another torch device, got {value!r}") from error


def _stop_reward(key: str, value: Any) -> float | str:
    return value if value == "env" else check_number(f"{key} (or 'env')", as_number(value), FINITE)


def _metrics(key: str, value: Any) -> dict[str, str]:
    """Each ``info`` key with how it is reduced over an episode. A bare name takes its last value."""
    is_mapping = isinstance(value, dict) or (isinstance(value, str) and "(" in value)
    metrics = mapping(key, value) if is_mapping else {_text(key, name): "last" for name in _listed(value)}
    if taken := metrics.keys() & {"r", "l", "t", "reward", "length", "seed", "timestep", "eval", "train"}:
        raise ValueError(f"the names {sorted(taken)} are taken by the run's own records")
    return {name: check_choice("reduction", how, REDUCTIONS) for name, how in metrics.items()}


def _baseline(key: str, value: Any) -> str:
    if value != "random" and ":" not in _text(key, value):
        raise ValueError(f"a baseline is 'random' or 'module:function', got {value!r}")
    return str(value)


def _texts(key: str, value: Any) -> list[str]:
    return [_text(key, name) for name in _listed(value)]


def _extensions(key: str, value: Any) -> dict[str, dict[str, Any]]:
    """Each name with its options, which for a built-in one are filled in. A dotted name is the user's own class."""
    value = parse(value) if isinstance(value, str) and any(bracket in value for bracket in "([{") else value
    extensions: dict[str, dict[str, Any]] = {}
    for item, given in items_of(value):
        name, options = _name(key, item), mapping(str(item), {} if given is None else given)
        if name in extensions:
            raise ValueError(f"it has {name!r} twice")
        if "." not in name:
            options = make_named(name, {option: as_number(x) for option, x in options.items()}).options()
        extensions[name] = options
    return extensions


Rule = Callable[[str, Any], Any]

#: Keys that describe the task rather than the learner.
ENVIRONMENT_KEYS: dict[str, Rule] = {
    "n_timesteps": partial(whole_number, low=1),
    "policy": _policy,
    "gym_packages": _texts,
    "import_paths": _texts,
    "env_kwargs": mapping,
    "eval_env_kwargs": mapping,
    "metrics": _metrics,
    "monitor_kwargs": lambda key, value: options_of(Monitor, mapping(key, value), 2),
    "env_wrapper": _calls,
    "vec_env_wrapper": _calls,
    "normalize": _normalize,
    "vec_env": partial(check_choice, choices=VEC_ENVS),
    "frame_stack": partial(whole_number, low=1, high=1024),
}
#: Keys that say how a run is carried out and judged.
RUN_KEYS: dict[str, Rule] = {
    "algo": partial(check_choice, choices=ALGORITHMS),
    "name": _text,
    "seed": partial(whole_number, low=0, high=2**32 - 1),
    "n_threads": partial(whole_number, low=1, high=MAX_THREADS),
    "device": _device,
    "eval_freq": lambda key, value: max(0, whole_number(key, value, -1)),
    "eval_episodes": partial(whole_number, low=1),
    "final_eval_episodes": partial(whole_number, low=1),
    "eval_deterministic": check_flag,
    "save_freq": partial(whole_number, low=1),
    "stop_reward": _stop_reward,
    "best_metric": _text,
    "minimize": check_flag,
    "baseline": _baseline,
    "trained_agent": _text,
}
_RULES: dict[str, Rule] = {
    **ENVIRONMENT_KEYS,
    **RUN_KEYS,
    "n_envs": partial(whole_number, low=1, high=MAX_ENVS),
    "callback": _calls,
    "objective": partial(check_choice, choices=OBJECTIVES),
    "extensions": _extensions,
}


def check_value(key: Any, value: Any, defaults: dict[str, Any]) -> Any:
    """The canonical form of one key's value. ``defaults`` are the algorithm's own arguments."""
    check_choice(
        "key", key, [*dict.fromkeys([*defaults, *_RULES])] if key not in ("objective", "extensions") else [*defaults]
    )
    if value is None:
        if key in NULL_IS_A_VALUE and "objective" in defaults:
            return None
        if defaults.get(key) is not None or key in ("n_timesteps", "n_envs"):
            raise ValueError(f"{key} has no value: give one, or leave the key out for its default")
        return None
    if key in _RULES:
        return _RULES[key](key, value)
    if key.endswith("_kwargs"):
        return mapping(key, value)
    if key.endswith("_class"):
        return Code(_name(key, value))
    if key in arguments.SCHEDULED:
        return _plain(schedule_text(arguments.check_argument(key, as_schedule(value))))
    if key in arguments.CHECKED:
        return arguments.check_argument(key, as_integer(value) if key in arguments.INTEGERS else as_number(value))
    return (
        _plain(value)
        if key == "train_freq" and isinstance(value, list | tuple)
        else like_default(key, value, defaults[key])
    )
