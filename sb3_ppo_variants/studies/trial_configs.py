"""From drawn values to a valid config that stays within the step budget."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_ppo_variants.config import spellings, values
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.errors import ConfigError

# A drawn rollout is halved until the budget holds this many.
_FEWEST_UPDATES = 4


def apply(drawn: dict[str, Any], base: RunConfig, source: str) -> RunConfig:
    """The base config with the drawn values. All that was not drawn survives, also inside mappings."""
    drawn = dict(drawn)
    with blamed_on(source):
        _expand_derived_keys(drawn, base)
    changes: dict[str, Any] = {}
    for name, value in drawn.items():
        key, dot, option = name.partition(".")
        if key == "extensions" and dot:
            with blamed_on(source, name):
                extension, _, option = option.rpartition(".")
                held = values.check_value(key, changes.get(key, base.get(key)) or {}, base.algorithm.defaults)
            changes[key] = held | {extension: held.get(extension, {}) | {option: value}}
        elif dot or (key.endswith("_kwargs") and isinstance(value, dict)):
            stale = key == "objective_kwargs" and drawn.get("objective", base.get("objective")) != base.get("objective")
            inherited = base.get(key) if isinstance(base.get(key), dict) and not stale else {}
            options = {option: _decaying_like(inherited.get(option), value)} if dot else value
            changes[key] = inherited | changes.get(key, {}) | options
        else:
            changes[key] = _decaying_like(base.get(key), value)
    config = resolve_entry(base.env_id, base.settings, base.source, changes, source)
    return _fitted(config, resize=bool(changes.keys() & {"n_steps", "n_envs", "batch_size"}))


def _expand_derived_keys(drawn: dict[str, Any], base: RunConfig) -> None:
    if "rollout_size" in drawn:
        size = spellings.whole_number("rollout_size", drawn.pop("rollout_size"), 2)
        drawn["n_steps"] = max(2, size // drawn.get("n_envs", base["n_envs"]))
    if (mode := drawn.pop("value_clipping", None)) == "none":
        drawn |= {"vf_clip_mode": "clamp", "clip_range_vf": None}
    elif mode:
        drawn["vf_clip_mode"] = mode


def _decaying_like(original: Any, value: Any) -> Any:
    decays = isinstance(original, str) and original.startswith("lin_") and isinstance(value, int | float)
    return spellings.schedule_text(LinearSchedule(value, 0.0, 1.0)) if decays else value


def _fitted(config: RunConfig, resize: bool) -> RunConfig:
    """Make the batch divide the rollout, and the rollouts end within the budget."""
    if "gae_lambda" not in config.settings:  # off-policy
        return config
    budget, n_envs, n_steps = config["n_timesteps"], config["n_envs"], config["n_steps"]
    while resize and n_steps > 3 and _FEWEST_UPDATES * n_steps * n_envs > budget:
        n_steps //= 2
    rollout = n_steps * n_envs
    if rollout > budget:
        raise ConfigError(f"{config.source}: one rollout, of {rollout:,} steps, exceeds the budget of {budget:,}")
    fitted = {"n_steps": n_steps, "n_timesteps": budget - budget % rollout}
    if resize and (wanted := config.get("batch_size")):
        divisors = [size for size in range(2, min(rollout, 2 * wanted) + 1) if rollout % size == 0]
        fitted["batch_size"] = min([*divisors, rollout], key=lambda size: max(size / wanted, wanted / size))
    return config.with_settings(**fitted)
