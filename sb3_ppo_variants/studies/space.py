"""Search spaces: declared in YAML, or written as a function of an Optuna trial."""

import ast
import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna

from sb3_ppo_variants.checks import FINITE, check_choice, check_flag, check_number
from sb3_ppo_variants.config import spellings, values, yaml_io
from sb3_ppo_variants.config.expressions import unparse
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.training.extensions.builtin import EXTENSIONS

SpaceFunction = Callable[[optuna.Trial], Mapping[str, Any]]
SpaceArgument = str | os.PathLike[str] | Mapping[str, Any] | SpaceFunction | None

#: Searched only on request. They come first, since other keys depend on them.
OPTIONAL = {"objective": ["clip", "fixed_kl", "adaptive_kl"], "value_clipping": ["none", "clamp", "max"]}
#: Not config keys themselves: ``trial_configs`` turns them into ones.
DERIVED_KEYS = ("rollout_size", "value_clipping")
_FIELDS = ("choices", "low", "high", "log", "when")


@dataclass(frozen=True)
class SearchSpace:
    """``rules`` map config keys to how they are drawn. A ``function``'s results come on top."""

    rules: dict[str, dict[str, Any]]
    function: SpaceFunction | None
    source: str

    @classmethod
    def load(cls, space: SpaceArgument, also: Collection[str], base: RunConfig) -> "SearchSpace":
        with blamed_on("search"):
            optional = {key: OPTIONAL[key] for key in sorted(check_choice("extra", key, OPTIONAL) for key in also)}
        defaults = yaml_io.read_mapping(yaml_io.SHIPPED / "search_space.yml")
        known = _known_keys(base)
        defaults = {key: rule for key, rule in defaults.items() if key.partition(".")[0] in known}
        declared: dict[str, Any]
        if callable(space):
            declared, source = {}, f"the search space {getattr(space, '__name__', space)}"
        elif space is None:
            declared, source = {"include_defaults": True}, "the default search space"
        elif isinstance(space, Mapping):
            declared, source = dict(space), "the search space"
        else:
            declared, source = yaml_io.read_mapping(Path(space)), str(space)

        with blamed_on(source, "include_defaults"):
            with_defaults = check_flag("include_defaults", declared.pop("include_defaults", False))
        if "value_clipping" in optional | declared:
            declared.setdefault("clip_range_vf", defaults.get("clip_range_vf"))
        merged = optional | (defaults if with_defaults else {}) | declared
        rules: dict[str, dict[str, Any]] = {}
        for key in sorted(merged, key=lambda key: key not in OPTIONAL):
            if merged[key] is not None:
                with blamed_on(source, key):
                    check_choice("key", str(key).partition(".")[0], known)
                    rules[key] = _checked_rule(merged[key], [*known, *rules, *OPTIONAL])
        with blamed_on(source):
            if not rules and not callable(space):
                raise ValueError("it searches nothing")
        return cls(rules, space if callable(space) else None, source)

    def draw(self, trial: optuna.Trial, base: RunConfig) -> dict[str, Any]:
        """A value for each key that applies."""
        drawn: dict[str, Any] = {}
        for key, rule in self.rules.items():
            current = {"objective": "clip"} | base.settings | drawn
            if all(_holds(current.get(name), allowed) for name, allowed in rule["when"].items()):
                drawn[key] = _draw(trial, key, rule)
        if self.function is None:
            return drawn
        with blamed_on(self.source):
            if not isinstance(more := self.function(trial), Mapping):
                raise ValueError(f"it must return a dict of config keys, got {more!r}")
        return drawn | dict(more)

    def corners(self) -> list[dict[str, Any]]:
        """Each bound and choice, under its conditions, so that a bad one is found before any trial."""
        return [
            {name: allowed[0] for name, allowed in rule["when"].items() if name != "extensions"} | {key: value}
            for key, rule in self.rules.items()
            for value in rule.get("choices") or (rule["low"], rule["high"])
        ]

    def description(self) -> dict[str, Any]:
        """What must stay the same for a study to be resumed."""
        return {**self.rules, **({"function": _source_of(self.function)} if self.function else {})}


def _holds(value: Any, allowed: list[Any]) -> bool:
    """A mapping, such as ``extensions``, meets a condition by having one of its keys."""
    return value in allowed or (isinstance(value, dict) and any(key in allowed for key in value))


def in_effect(definition: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A study's definition, less the rules and conditions that its objectives and extensions can never meet.

    :param prefix: What comes before a rule's key
    """
    possible = {}
    for name in ("objective", "extensions"):
        choices = definition.get(prefix + name, {}).get("choices", [definition.get(name)])
        possible[name] = [key for each in choices for key in (each if isinstance(each, dict | list) else [each])]
    kept = {}
    for key, rule in definition.items():
        if key.startswith(prefix) and isinstance(rule, dict):
            when = {
                name: [x for x in allowed if x in possible.get(name, allowed)] for name, allowed in rule["when"].items()
            }
            rule = rule | {"when": when} if all(when.values()) else None
        kept[key] = rule
    return kept


def _known_keys(base: RunConfig) -> list[str]:
    arguments = base.algorithm.defaults
    derived = {"rollout_size": "gae_lambda" in arguments, "value_clipping": "vf_clip_mode" in arguments}
    environment = [
        key for key in values.ENVIRONMENT_KEYS if key not in ("n_timesteps", "gym_packages", "import_paths", "metrics")
    ]
    searchable = [key for key in arguments if key not in ("seed", "device")]
    return [*searchable, *environment, "n_envs", *(key for key in DERIVED_KEYS if derived[key])]


def _checked_rule(rule: Any, known: list[str]) -> dict[str, Any]:
    if not isinstance(rule, Mapping):
        rule = {"choices": rule if isinstance(rule, list) else [rule]}
    for field in rule:
        check_choice("field", field, _FIELDS)
    when = {
        check_choice("condition", name, dict.fromkeys(known)): allowed if isinstance(allowed, list) else [allowed]
        for name, allowed in spellings.mapping("when", rule.get("when") or {}).items()
    }
    if "choices" in rule:
        if rule.keys() - {"choices", "when"} or not isinstance(rule["choices"], list) or not rule["choices"]:
            raise ValueError(f"give either a list of choices, or low and high, got {rule!r}")
        return {"choices": rule["choices"], "when": when}
    low, high = (spellings.as_number(rule.get(bound)) for bound in ("low", "high"))
    log = rule.get("log", False)
    log = log if log == "complement" else check_flag("log (or 'complement')", log)
    if check_number("low", low, FINITE) >= check_number("high", high, FINITE):
        raise ValueError(f"low must be below high, got {low} and {high}")
    if log and (high >= 1 if log == "complement" else low <= 0):
        raise ValueError(f"log: true needs low > 0, and log: complement needs high < 1, got {low} and {high}")
    return {"low": low, "high": high, "log": log, "when": when}


def _draw(trial: optuna.Trial, key: str, rule: dict[str, Any]) -> Any:
    if choices := rule.get("choices"):
        # Optuna stores only scalars.
        by_label = {unparse(each) if isinstance(each, list | tuple | dict) else each: each for each in choices}
        return by_label[trial.suggest_categorical(key, list(by_label))]
    low, high = rule["low"], rule["high"]
    if rule["log"] == "complement":
        return 1 - trial.suggest_float(f"one_minus_{key}", 1 - high, 1 - low, log=True)
    if isinstance(low, int) and isinstance(high, int) and key not in _ALWAYS_REAL and not key.startswith(_REAL_OPTIONS):
        return trial.suggest_int(key, low, high, log=rule["log"])
    return trial.suggest_float(key, low, high, log=rule["log"])


# People write "low: 0, high: 1" for these without meaning whole numbers.
_ALWAYS_REAL = (
    *("learning_rate", "gamma", "gae_lambda", "clip_range", "clip_range_vf", "ent_coef", "vf_coef", "max_grad_norm"),
    *("target_kl", "critic_learning_rate", "fixed_std", "policy_kwargs.log_std_init"),
)
_REAL_OPTIONS = ("objective_kwargs.", *(f"extensions.{name}." for name in EXTENSIONS))


def _source_of(function: SpaceFunction) -> str:
    """Its code, without comments or layout. A function typed at a prompt has only its name."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):
        return getattr(function, "__qualname__", type(function).__qualname__)
