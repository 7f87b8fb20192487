"""Turns a config into an env. Whatever fails here is blamed on its key."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ppo_variants.config import local_code
from sb3_ppo_variants.config.baselines import RulePlayer
from sb3_ppo_variants.config.expressions import called, with_code_loaded
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.envs.batched import BatchedVecEnv, EnvPoolVecEnv, GymnasiumVecEnv
from sb3_ppo_variants.envs.episodes import EpisodeAccount, EpisodeListener, OnEpisode, OutermostLayer
from sb3_ppo_variants.envs.lean_dummy import LeanDummyVecEnv
from sb3_ppo_variants.envs.lean_normalize import LeanVecNormalize
from sb3_ppo_variants.envs.processes import ProcessVecEnv


def env_spec(config: RunConfig) -> gym.envs.registration.EnvSpec:
    local_code.use_paths(config.get("import_paths", ()))
    return registry.find_spec(config.env_id, config.get("gym_packages", ()))


def make_one_env(config: RunConfig) -> gym.Env:
    if config.get("vec_env") == "envpool":  # whose env_kwargs may mean nothing to Gymnasium's env
        config = for_evaluation(config)
    spec = env_spec(config)
    with config.blamed_for("env_kwargs" if "env_kwargs" in config.settings else None), registry.extras_named(spec):
        # `check_env` does the checker's work, once, and with errors in place of warnings. Monitor enforces order.
        env = gym.make(
            replace(spec, disable_env_checker=True, order_enforce=False),
            **with_code_loaded(config.get("env_kwargs", {})),
        )
    player = RulePlayer(env, config) if "baseline" in config.settings else None
    has_wrappers = bool(config.settings.keys() & {"env_wrapper", "vec_env_wrapper"})
    env = account = EpisodeAccount(player or env, has_wrappers, **config.get("monitor_kwargs", {}))
    with config.blamed_for("env_wrapper"), registry.extras_named(spec):
        for call in config.get("env_wrapper", ()):
            env = called(call, env)
            if player:
                player.take_over(env)
    if env is account and "metrics" not in config.settings:
        return env
    return OutermostLayer(env, account, config.get("metrics", {}))


def for_evaluation(config: RunConfig) -> RunConfig:
    """As in the Zoo, ``eval_env_kwargs`` take the place of ``env_kwargs``. Only separate envs can each have a seed."""
    variant = {"env_kwargs": config["eval_env_kwargs"]} if "eval_env_kwargs" in config.settings else {}
    batched = [] if config.get("vec_env") == "subproc" else ["vec_env"]
    return config.without("eval_env_kwargs", *batched).with_settings(**variant)


def build_env(config: RunConfig, n_envs: int, on_episode: OnEpisode = lambda *_: None) -> VecEnv:
    """In the Zoo's order: Monitor, ``env_wrapper``, the vector env, ``vec_env_wrapper``, normaliser, frame stack.

    :param on_episode: Called with the env's index and the record of each episode that ends
    """
    env = wrapped_envs(config, n_envs)
    if isinstance(env.unwrapped, BatchedVecEnv):
        env.unwrapped.on_episode = on_episode
    else:
        env = EpisodeListener(env, on_episode)
    if "baseline" in config.settings:
        return env
    # A replay buffer stores what enters the normaliser, so there the frames must be stacked first.
    off_policy = issubclass(config.algorithm.cls, OffPolicyAlgorithm)
    for wrap in (_stacked, _normalized) if off_policy else (_normalized, _stacked):
        env = wrap(env, config)
    return BaseAlgorithm._wrap_env(env)


def wrapped_envs(config: RunConfig, n_envs: int) -> VecEnv:
    """The vector env inside the user's own wrappers."""
    env = _vector_env(config, n_envs)
    with config.blamed_for("vec_env_wrapper"):
        for call in config.get("vec_env_wrapper", ()):
            env = called(call, env)
    return env


def _vector_env(config: RunConfig, n_envs: int) -> VecEnv:
    kind, make = config.get("vec_env", "dummy"), partial(make_one_env, config)
    if kind == "subproc":
        return ProcessVecEnv([local_code.portable(make, [config])] * n_envs)
    if kind == "dummy":
        with ExitStack() as unless_all_start:
            envs = [unless_all_start.enter_context(make()) for _ in range(n_envs)]
            unless_all_start.pop_all()
        return LeanDummyVecEnv([iter(envs).__next__] * n_envs)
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
