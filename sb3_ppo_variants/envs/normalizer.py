"""A ``VecNormalize``'s settings and statistics as plain data."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_ppo_variants.errors import NonFiniteError

State = dict[str, Any]

_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def normalizers_in(env: VecEnv | None) -> list[VecNormalize]:
    """Innermost first."""
    if not isinstance(env, VecEnvWrapper):
        return []
    return normalizers_in(env.venv) + ([env] if isinstance(env, VecNormalize) else [])


def state_of(normalizer: VecNormalize) -> State:
    return {
        "settings": {name: copy.copy(getattr(normalizer, name)) for name in _SETTINGS},
        "observations": [_moments(rms) for rms in _observation_moments(normalizer)],
        "returns": _moments(normalizer.ret_rms),
    }


def fill_in(normalizer: VecNormalize, state: State) -> None:
    """Give saved statistics to a wrapper that has none. One that has its own is the user's choice, and is kept."""
    saved, own = state["observations"], _observation_moments(normalizer)
    alike = normalizer.norm_obs_keys == state["settings"]["norm_obs_keys"] or not saved
    if not alike or [np.shape(moments["mean"]) for moments in saved] != [rms.mean.shape for rms in own]:
        raise ValueError(
            "This env's VecNormalize does not normalise the same observations as the one that the model trained "
            f"with, whose settings were {state['settings']}. Leave it out, and the model's own is put back."
        )
    pairs = list(zip(own, saved, strict=True))
    # A reset alone counts a few observations, but no return.
    if normalizer.ret_rms.count < 1 and all(rms.count <= moments["count"] for rms, moments in pairs):
        set_statistics(normalizer, state)
        normalizer.clip_obs, normalizer.epsilon = state["settings"]["clip_obs"], state["settings"]["epsilon"]
    elif not all(np.allclose(rms.mean, old["mean"]) and np.allclose(rms.var, old["var"]) for rms, old in pairs):
        warnings.warn(
            "This env's VecNormalize keeps its own statistics, which differ from the model's. "
            "Pass the env without it, or with a new one, to use the model's.",
            stacklevel=2,
        )


def pooled(start: State, ends: list[State]) -> State:
    """The statistics that one normaliser would have, had it seen all that several saw since they stood at ``start``."""

    def pool(base: State, parts: list[State]) -> State:
        # Sums about the common mean, so that nothing large cancels.
        count = base["count"] + sum(part["count"] - base["count"] for part in parts)
        shift = sum(part["count"] * (part["mean"] - base["mean"]) for part in parts) / count
        squares = sum(part["count"] * (part["var"] + (part["mean"] - base["mean"]) ** 2) for part in parts)
        var = (squares - (len(parts) - 1) * base["count"] * base["var"]) / count - shift**2
        return {"mean": np.array(base["mean"] + shift), "var": np.array(np.maximum(var, 0)), "count": count}

    observations = [
        pool(base, [end["observations"][i] for end in ends]) for i, base in enumerate(start["observations"])
    ]
    return start | {"observations": observations, "returns": pool(start["returns"], [end["returns"] for end in ends])}


@contextmanager
def statistics_guarded(env: VecEnv) -> Iterator[None]:
    """One NaN spoils running statistics for good, so put back the earlier ones if training meets one."""
    states = [(normalizer, state_of(normalizer)) for normalizer in normalizers_in(env)]
    try:
        yield
    except NonFiniteError:
        for normalizer, state in states:
            set_statistics(normalizer, state)
        raise


def _observation_moments(normalizer: VecNormalize) -> list[RunningMeanStd]:
    if not normalizer.norm_obs:
        return []
    moments = normalizer.obs_rms
    return [moments[key] for key in normalizer.norm_obs_keys or ()] if isinstance(moments, dict) else [moments]


def _moments(rms: RunningMeanStd) -> State:
    return {"mean": np.array(rms.mean), "var": np.array(rms.var), "count": float(rms.count)}


def set_statistics(normalizer: VecNormalize, state: State) -> None:
    targets = [*_observation_moments(normalizer), normalizer.ret_rms]
    for rms, moments in zip(targets, [*state["observations"], state["returns"]], strict=True):
        rms.mean, rms.var, rms.count = moments["mean"].copy(), moments["var"].copy(), moments["count"]
