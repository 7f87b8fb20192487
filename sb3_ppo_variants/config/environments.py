"""Turns a config into an env. Whatever fails here is blamed on its key."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_ppo_variants.config import local_code
from sb3_ppo_variants.config.expressions import called, with_code_loaded
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.envs.envpool_vector import EnvPoolVecEnv
from sb3_ppo_variants.envs.episodes import EpisodeListener
from sb3_ppo_variants.envs.gymnasium_vector import GymnasiumVecEnv
from sb3_ppo_variants.envs.lean_dummy import LeanDummyVecEnv
from sb3_ppo_variants.envs.lean_normalize import LeanVecNormalize
from sb3_ppo_variants.envs.metrics import EpisodeMetrics
from sb3_ppo_variants.envs.trial import try_out
from sb3_ppo_variants.errors import ConfigError

# The side below which NatureCNN's convolutions do not fit.
_SMALLEST_IMAGE = 36


def env_spec(config: RunConfig) -> gym.envs.registration.EnvSpec:
    local_code.use_paths(config.get("import_paths", ()))
    return registry.find_spec(config.env_id, config.get("gym_packages", ()))


def make_one_env(config: RunConfig, fallback_time_limit: int | None = None) -> gym.Env:
    if config.get("vec_env") == "envpool":  # whose env_kwargs may mean nothing to Gymnasium's env
        config = for_evaluation(config)
    spec = env_spec(config)
    if spec.max_episode_steps is None and not registry.is_atari(spec):
        spec = replace(spec, max_episode_steps=fallback_time_limit)
    with config.blamed_for("env_kwargs" if "env_kwargs" in config.settings else None), registry.extras_named(spec):
        # `check_env` does the checker's work, once, and with errors in place of warnings. Monitor enforces order.
        env = gym.make(
            replace(spec, disable_env_checker=True, order_enforce=False),
            **with_code_loaded(config.get("env_kwargs", {})),
        )
    with config.blamed_for("env_wrapper"), registry.extras_named(spec):
        env = _wrapped(Monitor(env, **config.get("monitor_kwargs", {})), config.get("env_wrapper", ()))
    return EpisodeMetrics(env, config["metrics"]) if "metrics" in config.settings else env


def for_evaluation(config: RunConfig) -> RunConfig:
    """As in the Zoo, ``eval_env_kwargs`` take the place of ``env_kwargs``. Only separate envs can each have a seed."""
    settings = {key: value for key, value in config.settings.items() if key not in ("eval_env_kwargs", "vec_env")}
    variant = {"env_kwargs": config["eval_env_kwargs"]} if "eval_env_kwargs" in config.settings else {}
    return replace(config, settings=settings | variant)


def check_env(config: RunConfig) -> None:
    variants = [config, for_evaluation(config)] if "eval_env_kwargs" in config.settings else [config]
    for variant in variants:
        with closing(make_one_env(variant)) as env, blamed_on(f"A trial of {config.env_id}", errors=Exception):
            try_out(env, config.get("metrics", ()))


def suitable_policy(config: RunConfig) -> str:
    try:
        with closing(make_one_env(config)) as env:
            space = env.observation_space
    except ConfigError:
        return "MlpPolicy"  # the config can still be read, and building its run will say what is wrong
    if isinstance(space, gym.spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_IMAGE else "MlpPolicy"


def action_space_of(config: RunConfig) -> gym.Space:
    with closing(make_one_env(config)) as env:
        return env.action_space


def build_env(
    config: RunConfig,
    n_envs: int,
    on_episode: Callable[[int, dict[str, Any]], None] = lambda *_: None,
    fallback_time_limit: int | None = None,
) -> VecEnv:
    """In the Zoo's order: Monitor, ``env_wrapper``, the vector env, ``vec_env_wrapper``, normaliser, frame stack."""
    env: VecEnv = EpisodeListener(_vector_env(config, n_envs, fallback_time_limit), on_episode)
    with config.blamed_for("vec_env_wrapper"):
        env = _wrapped(env, config.get("vec_env_wrapper", ()))
    if "baseline" in config.settings:
        return env
    # A replay buffer stores what enters the normaliser, so there the frames must be stacked first.
    off_policy = issubclass(config.algorithm.cls, OffPolicyAlgorithm)
    for wrap in (_stacked, _normalized) if off_policy else (_normalized, _stacked):
        env = wrap(env, config)
    return BaseAlgorithm._wrap_env(env)


def _vector_env(config: RunConfig, n_envs: int, fallback_time_limit: int | None) -> VecEnv:
    kind, makers = config.get("vec_env", "dummy"), [partial(make_one_env, config, fallback_time_limit)] * n_envs
    if kind in ("dummy", "subproc"):
        return (LeanDummyVecEnv if kind == "dummy" else SubprocVecEnv)(makers)  # type: ignore[arg-type]
    with config.blamed_for("vec_env"):
        for key in ("env_wrapper", "metrics", "monitor_kwargs"):
            if key in config.settings:
                raise ValueError(f"{kind} steps all its envs in one call, so it cannot combine with {key}")
        spec, options = env_spec(config), with_code_loaded(config.get("env_kwargs", {}))
        if kind == "envpool":
            pool = EnvPoolVecEnv(spec.id, n_envs, **options)
            with closing(make_one_env(config)) as twin:
                if (shape := twin.observation_space.shape) != pool.observation_space.shape:
                    raise ValueError(
                        f"EnvPool's observations have the shape {pool.observation_space.shape}, but Gymnasium's, which "
                        f"evaluation uses, have {shape}: match them with env_kwargs and eval_env_kwargs"
                    )
            return pool
        return GymnasiumVecEnv(gym.make_vec(replace(spec, disable_env_checker=True), n_envs, **options))


def _normalized(env: VecEnv, config: RunConfig) -> VecEnv:
    if not config["normalize"]:
        return env
    options = {} if config["normalize"] is True else config["normalize"]
    space = env.observation_space
    # Only Box observations can be normalised, and a Dict's images are left for its CNN.
    if isinstance(space, gym.spaces.Dict):
        keys = [key for key, part in space.items() if isinstance(part, gym.spaces.Box) and not is_image_space(part)]
        options = ({"norm_obs_keys": keys} if keys else {"norm_obs": False}) | options
    elif not isinstance(space, gym.spaces.Box):
        options = {"norm_obs": False} | options
    with config.blamed_for("normalize"):
        return LeanVecNormalize(env, **options | ({"gamma": config["gamma"]} if "gamma" in config.settings else {}))


def _stacked(env: VecEnv, config: RunConfig) -> VecEnv:
    with config.blamed_for("frame_stack"):
        return VecFrameStack(env, config["frame_stack"]) if "frame_stack" in config.settings else env


def reward_to_stop_at(config: RunConfig) -> float | None:
    if config.get("stop_reward") != "env":
        return config.get("stop_reward")
    with config.blamed_for("stop_reward"):
        if (threshold := env_spec(config).reward_threshold) is None:
            raise ValueError(f"{config.env_id} has no reward threshold of its own: give a number")
    return threshold


def _wrapped(env: Any, calls: Any) -> Any:
    for call in calls:
        env = called(call, env)
    return env
