"""What each config key may hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ppo_variants.checks import FINITE, check_choice, check_flag, check_number
from sb3_ppo_variants.config.expressions import Code, parse
from sb3_ppo_variants.config.run_config import ALGORITHMS, AUTO_POLICY
from sb3_ppo_variants.config.spellings import (
    as_integer,
    as_number,
    as_schedule,
    like_default,
    mapping,
    options_of,
    plain,
    schedule_text,
    whole_number,
)
from sb3_ppo_variants.config.yaml_io import NULL_IS_A_VALUE
from sb3_ppo_variants.envs.episodes import REDUCTIONS
from sb3_ppo_variants.objectives import OBJECTIVES
from sb3_ppo_variants.training import settings
from sb3_ppo_variants.training.extensions.builtin import items_of, make_named

MAX_ENVS = 65_536
MAX_THREADS = 1024
_POLICIES = [f"{inputs}{memory}Policy" for memory in ("", "Lstm", "Tanh") for inputs in ("Mlp", "Cnn", "MultiInput")]
VEC_ENVS = ("dummy", "subproc", "gymnasium", "envpool")


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} must be text, got {value!r}")
    return str(value)


def _name(key: str, value: Any) -> str:
    return _text(key, plain(value))


def _policy(key: str, value: Any) -> str:
    name = _name(key, value)
    is_dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    return name if is_dotted else check_choice(key, name, [AUTO_POLICY, *_POLICIES])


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
            calls.append({_name(key, name): mapping(_name(key, name), options)} if options else _name(key, name))
        else:
            raise ValueError(f"indent a class's arguments further than its name, got {call!r}")
    return calls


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
        raise ValueError(f"a baseline is 'random', 'module:function' or 'module:Class', got {value!r}")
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
    "task": _text,
    "seed": partial(whole_number, low=0, high=2**32 - 1),
    "n_threads": partial(whole_number, low=1, high=MAX_THREADS),
    "device": _device,
    "eval_freq": lambda key, value: max(0, whole_number(key, value, -1)),
    "eval_episodes": partial(whole_number, low=1),
    "final_eval_episodes": partial(whole_number, low=1),
    "eval_deterministic": check_flag,
    "eval_max_steps": partial(whole_number, low=1),
    "eval_n_envs": partial(whole_number, low=1, high=MAX_ENVS),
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
# These are replaced by what they stand for before any value is checked. They are listed for the sake of misspellings.
_WRITTEN_OUT = ("recipe", "by_objective")


def check_value(key: Any, value: Any, defaults: dict[str, Any]) -> Any:
    """The canonical form of one key's value. ``defaults`` are the algorithm's own arguments."""
    known = defaults if key in ("objective", "extensions") else dict.fromkeys([*defaults, *_RULES, *_WRITTEN_OUT])
    check_choice("key", key, known)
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
    if rule := settings.RULES.get(key):
        spelt_out = (as_schedule if rule.scheduled else as_integer if rule.integer else as_number)(value)
        return plain(schedule_text(rule.check(key, spelt_out)))
    return (
        plain(value)
        if key == "train_freq" and isinstance(value, list | tuple)
        else like_default(key, value, defaults[key])
    )
