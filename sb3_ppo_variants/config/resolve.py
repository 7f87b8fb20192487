"""From an entry and its overrides to a ``RunConfig``. It imports none of the user's code, and builds no env."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import joblib
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_ppo_variants.checks import check_choice, option_names
from sb3_ppo_variants.config import (
    by_objective,
    local_code,
    recipes,
    spellings,
    values,
    yaml_io,
)
from sb3_ppo_variants.config.run_config import (
    ALGORITHMS,
    AUTO_POLICY,
    DEFAULT_ALGO,
    RunConfig,
    blamed_on,
    default_interval,
    for_policy,
    policy_for,
)
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.objectives import make_objective
from sb3_ppo_variants.training.settings import RULES, check_batch_sizes

DEFAULT_TIMESTEPS = 100_000
# A setting that is ours alone is written only where it is not the default. So adding one changes no config, and stored
# runs, studies and rows still match theirs. The two exceptions have always been written.
_ONLY_IF_CHANGED = RULES.keys() - option_names(PPO) - {"vf_clip_mode", "engine"}

Entry = dict[Any, Any]


class EnvFacts(NamedTuple):
    """What a config can depend on of its env."""

    policy: str
    action_space: spaces.Space


def resolve_entry(
    env_id: str,
    entry: Entry,
    source: str,
    overrides: Mapping[str, Any],
    overrides_source: str,
    facts: EnvFacts | None = None,
) -> RunConfig:
    """:param facts: Without them, what depends on the env is left open, for ``env_checks.completed``"""
    if facts and entry.get("policy", AUTO_POLICY) == AUTO_POLICY:
        entry = entry | {"policy": facts.policy}
    entry, overrides, recipe, recipe_notes = _with_recipe(entry, source, dict(overrides), overrides_source, facts)
    own_algo = _checked({"algo": entry.get("algo") or DEFAULT_ALGO}, {}, source)["algo"]
    algo = _checked({"algo": overrides.get("algo") or own_algo}, {}, overrides_source)["algo"]
    own_algo = for_policy(own_algo, entry.get("policy"))
    algo = for_policy(algo, overrides.get("policy", entry.get("policy")))
    defaults, own_defaults = ALGORITHMS[algo].defaults, ALGORITHMS[own_algo].defaults
    sections = by_objective.checked_sections(entry.pop(by_objective.KEY, None), own_defaults, source)
    if by_objective.KEY in overrides:
        sections = by_objective.checked_sections(overrides.pop(by_objective.KEY), own_defaults, overrides_source)
    changes = _checked(overrides, defaults, overrides_source)
    settings = _checked(entry, own_defaults, source)
    # SB3's own PPO clips, whatever the entry's objective is.
    objective = (settings | changes).get("objective", "clip") if ALGORITHMS[algo].is_ours else "clip"
    if ALGORITHMS[algo].family == "ppo" and sections.get(objective):
        settings, source = by_objective.with_section(settings, sections, objective), f"{source}, for {objective}"
    settings, notes = _carry_over(settings, own_algo, algo, changes)
    given = {key: value for key, value in (settings | changes | {"algo": algo}).items() if _is_set(key, value, algo)}

    if folders := local_code.find_paths(env_id, given):
        given["import_paths"] = folders
    given.setdefault("policy", "MlpPolicy" if "baseline" in given else AUTO_POLICY)
    notes += _dropped_options(settings, changes, given)
    with blamed_on(source, "best_metric"):
        check_choice("metric", given.get("best_metric", "reward"), ["reward", "is_success", *given.get("metrics", ())])

    config = RunConfig(env_id, _with_defaults(env_id, given, defaults), source, (*recipe_notes, *notes))
    if "objective" in defaults:
        with blamed_on(overrides_source if "objective_kwargs" in changes else source, "objective_kwargs"):
            config = config.with_settings(**_all_objective_options(config))
        with blamed_on(source, "batch_size"):
            check_batch_sizes(*map(config.get, ("n_steps", "n_envs", "batch_size", "normalize_advantage")))
    elif isinstance(config.get("ent_coef"), str):
        raise ConfigError(f"{source}, key 'ent_coef': {algo} takes a number here, not a schedule")
    order = ["algo", "name", *values.ENVIRONMENT_KEYS, "n_envs", *defaults, "callback", *values.RUN_KEYS]
    config = replace(config, settings={key: config[key] for key in order if key in config.settings})
    if recipe:
        # Defaults must not fill the places of the values that the recipe has yet to give.
        config = config.without(*recipes.keys_by_actions(recipe) - given.keys())
        switched_off = {key: value for key, value in (settings | changes).items() if key not in given}
        config = config.with_settings(**switched_off, recipe=recipe)
    return config


def _with_recipe(
    entry: Entry, source: str, overrides: Entry, overrides_source: str, facts: EnvFacts | None
) -> tuple[Entry, Entry, str | None, list[str]]:
    """The entry with its recipe written out, and the recipe's name if part of it must wait for the env's actions.

    A run's stored config names none, so it outlasts any change to one.
    """
    entry = dict(entry)
    own = entry.pop("recipe", None)
    notes: list[str] = []
    if (name := overrides.pop("recipe", own)) is None:
        return entry, overrides, None, notes
    with blamed_on(source if name == own else overrides_source, "recipe"):
        algo = recipes.recipe_algo(name)
        if name != own:
            kept = {*values.ENVIRONMENT_KEYS, *values.RUN_KEYS} - {"name"}
            kept -= set() if not algo and str(entry.get("algo")).startswith(DEFAULT_ALGO) else {"algo"}
            if dropped := [key for key in entry if key not in kept]:
                notes.append(f"Dropped {', '.join(map(str, dropped))}: a recipe keeps only the environment's keys")
            entry = {key: value for key, value in entry.items() if key in kept}
        asked = entry | overrides
        if "algo" in asked and not str(asked["algo"]).startswith(algo or DEFAULT_ALGO):
            raise ValueError(f"the recipe {name} cannot combine with algo {asked['algo']}")
        if algo and "objective" in asked:
            raise ValueError(f"the recipe {name} cannot combine with objective {asked['objective']}")
        n_envs = values.check_value("n_envs", asked.get("n_envs", 1), {})
        keys = recipes.recipe_keys(name, facts.action_space if facts else None, n_envs)
        if keys.pop("tanh_mean", False):
            entry["policy"] = recipes.tanh_twin(name, policy_for(entry["algo"], entry["policy"]))
    if "objective" in entry and entry["objective"] != keys.get("objective"):
        keys.pop("objective_kwargs", None)
    return keys | entry, overrides, name if not facts and recipes.keys_by_actions(name) else None, notes


def _dropped_options(settings: Entry, changes: Entry, given: Entry) -> list[str]:
    """As in the Zoo, a mapping is replaced whole, which is easily taken for a change to it."""
    notes = []
    for key, new in changes.items():
        if isinstance(old := settings.get(key), dict) and isinstance(new, dict) and old.keys() - new.keys():
            names = ", ".join(name for name in old if name not in new)
            notes.append(f"Dropped {names} from {key}: the new {key} takes the place of the entry's")
    if missing := [name for name in given.get("env_kwargs", ()) if name not in given.get("eval_env_kwargs", [name])]:
        notes.append(f"Evaluation goes without {', '.join(missing)}: eval_env_kwargs takes the place of env_kwargs")
    return notes


def _is_set(key: str, value: Any, algo: str) -> bool:
    if key in yaml_io.NULL_IS_A_VALUE and ALGORITHMS[algo].is_ours:
        return True
    return value not in (None, {}, []) and not (key in _ONLY_IF_CHANGED and value == ALGORITHMS[algo].defaults[key])


def baseline_config(config: RunConfig, baseline: str) -> RunConfig:
    """A policy that does not learn, on the same task and evaluation episodes as ``config``."""
    shared = ["seed", "n_timesteps", "task", "gym_packages", "import_paths", "env_kwargs", "eval_env_kwargs"]
    shared += ["monitor_kwargs", "env_wrapper", "vec_env_wrapper", "metrics", "best_metric", "minimize"]
    shared += ["final_eval_episodes", "eval_max_steps", *["vec_env"] * (config.get("vec_env") == "subproc")]
    entry = {key: config[key] for key in shared if key in config.settings}
    return resolve_entry(config.env_id, entry, config.source, {"baseline": baseline}, "the baselines")


def _checked(entry: Mapping[Any, Any], defaults: dict[str, Any], source: str) -> Entry:
    checked = {}
    for key, value in entry.items():
        with blamed_on(source, key):
            checked[key] = values.check_value(key, value, defaults)
    return checked


def _carry_over(settings: Entry, own_algo: str, algo: str, changes: Entry) -> tuple[Entry, list[str]]:
    """The entry, less what does not apply to the algorithm or objective that was asked for."""
    own_objective = settings.get("objective", "clip")
    if ALGORITHMS[algo].family != ALGORITHMS[own_algo].family:
        kept, reason = [*values.ENVIRONMENT_KEYS, *values.RUN_KEYS], f"{algo} keeps only the environment's keys"
    elif algo != own_algo:
        kept = [key for key in settings if key in ALGORITHMS[algo].defaults or key not in ALGORITHMS[own_algo].defaults]
        reason = f"{algo} does not take them"
    else:
        kept, reason = list(settings), ""
    notes = []
    if dropped := [key for key in settings if key not in kept]:
        notes.append(f"Dropped {', '.join(dropped)}: {reason}")
    settings = {key: value for key, value in settings.items() if key in kept}
    if changes.get("objective", own_objective) != own_objective and (options := settings.pop("objective_kwargs", None)):
        notes.append(
            f"Dropped {own_objective}'s options ({', '.join(options)}): the objective is {changes['objective']}"
        )
    return settings, notes


def _with_defaults(env_id: str, given: Entry, defaults: dict[str, Any]) -> Entry:
    settings = {key: value for key, value in defaults.items() if value is not None and key not in _ONLY_IF_CHANGED}
    settings |= {"n_timesteps": DEFAULT_TIMESTEPS, "n_envs": 1, "normalize": False}
    settings |= {"eval_episodes": 5, "final_eval_episodes": 20}
    # The config's gamma is also the normaliser's, so a default must not displace one that the normaliser was given.
    if isinstance(normalize := given.get("normalize"), dict) and "gamma" in normalize:
        del settings["gamma"]
    settings |= given
    if settings["policy"] != AUTO_POLICY:
        settings["policy"] = policy_for(settings["algo"], settings["policy"])
        is_cnn = "Cnn" in settings["policy"]
        settings.setdefault("n_threads", joblib.cpu_count(only_physical_cores=True) if is_cnn else 1)
    settings.setdefault("eval_freq", default_interval(settings["n_timesteps"]))
    # As in the Zoo: a deterministic policy gets stuck in these games.
    sampled = any(
        word in str(settings.get("env_wrapper", "")) + env_id for word in ("AtariWrapper", "MiniGrid", "ALE/")
    )
    settings.setdefault("eval_deterministic", not sampled)
    return settings


def _all_objective_options(config: RunConfig) -> dict[str, Any]:
    given = config.get("objective_kwargs", {})
    objective: Any = make_objective(config["objective"], spellings.objective_options(given))
    options = {key: spellings.schedule_text(value) for key, value in objective.state_dict().items()}
    return {"objective_kwargs": options} if options else {}
