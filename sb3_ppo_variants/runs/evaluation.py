"""Scores a policy on seeded episodes with raw rewards, and leaves training's random numbers alone."""

import copy
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.config.environments import build_env, env_spec, for_evaluation
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.envs.episodes import Record, metrics_in
from sb3_ppo_variants.envs.observations import check_batch, check_step
from sb3_ppo_variants.errors import ConfigError, CutEpisodesWarning
from sb3_ppo_variants.training.randomness import derived_seed, globals_preserved

#: Ends an episode of an env that has no longer limit of its own, in which a deterministic policy may loop for ever.
DEFAULT_MAX_STEPS = 1_000_000
# Episodes played side by side, which share each call of the policy.
_DEFAULT_N_ENVS = 10
_SEED_BLOCK = 2**28

Act = Callable[[VecEnvObs, np.ndarray], np.ndarray]


class Episode(NamedTuple):
    """``reward`` and ``length`` are the bare env's. ``cut`` says that it had not ended at ``eval_max_steps``."""

    seed: int
    reward: float
    length: int
    metrics: dict[str, float]
    cut: bool = False


def selection_seed(config: RunConfig) -> int:
    """The first seed of the episodes that pick the best model."""
    return 4 * _SEED_BLOCK + derived_seed(config["seed"], 0) % _SEED_BLOCK


def final_seed(config: RunConfig) -> int:
    """The first seed of the episodes that give the final score, a whole block away from those."""
    return selection_seed(config) + 2 * _SEED_BLOCK


def mean_reward(episodes: list[Episode]) -> float:
    return float(np.mean([episode.reward for episode in episodes]))


def count_cut(episodes: list[Episode]) -> int:
    return sum(episode.cut for episode in episodes)


def means_of(episodes: list[Episode]) -> dict[str, float]:
    """The mean reward, and each metric's mean over the episodes that have it. A metric with a NaN has no mean."""
    names = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    values = {name: [each.metrics[name] for each in episodes if name in each.metrics] for name in names}
    metrics = {name: float(np.mean(each)) for name, each in values.items() if np.isfinite(each).all()}
    return {"reward": mean_reward(episodes), **metrics}


def score_of(means: dict[str, float], config: RunConfig) -> float | None:
    """What picks the best model and drives tuning. None if that is a metric with no value."""
    return means.get(config.get("best_metric", "reward"))


def check_can_evaluate(config: RunConfig, training_env: VecEnv) -> None:
    """Evaluation's envs must be able to exist beside training's, and suit the same policy."""
    n_envs = min(_envs_at_once(config), max(config["eval_episodes"], config["final_eval_episodes"]))
    with globals_preserved(th.device("cpu")):
        try:
            env = build_env(for_evaluation(config), n_envs)
        except (ConfigError, ChildProcessError) as error:
            raise ConfigError(
                f"Evaluation cannot make {n_envs} more of {config.env_id} beside training's {config['n_envs']}: "
                f"{error}. If it allows one instance in a process, use --vec-env subproc. If it allows only a few in "
                "all, lower eval_n_envs"
            ) from error
        with closing(env):
            check_spaces(training_env.observation_space, training_env.action_space, env)


def play_episodes(
    agent: Agent | None,
    config: RunConfig,
    n_episodes: int,
    first_seed: int,
    on_frame: Callable[[VecEnv, int], None] | None = None,
    timestep: int = 0,
) -> list[Episode]:
    """Episode ``i`` has seed ``first_seed + i``.

    :param agent: None for the config's baseline
    :param on_frame: Called with the env and the episode's number before each step
    :param timestep: How far training has come, for errors
    """
    # A rule may keep state of its own anywhere, and gains nothing from company.
    at_once = _envs_at_once(config) if agent and not on_frame else 1
    episodes: list[Episode] = []
    config, spec = for_evaluation(config), env_spec(config)
    max_steps = config.get("eval_max_steps", max(DEFAULT_MAX_STEPS, _own_time_limit(config)))
    with globals_preserved(agent.policy.device if agent else th.device("cpu")), registry.extras_named(spec):
        for start in range(0, n_episodes, at_once):
            watch = None if on_frame is None else lambda env, number=start: on_frame(env, number)
            seeds = range(first_seed + start, first_seed + min(start + at_once, n_episodes))
            episodes += _play_side_by_side(agent, config, seeds, max_steps, watch, timestep)
    if cut := count_cut(episodes):
        warnings.warn(
            f"{cut} of {n_episodes} evaluation episodes had not ended after {max_steps:,} steps, and are scored on "
            "those alone. Give the env a time limit, or set eval_max_steps",
            CutEpisodesWarning,
            stacklevel=2,
        )
    return episodes


def _envs_at_once(config: RunConfig) -> int:
    most = min(_DEFAULT_N_ENVS, config["n_envs"]) if config.get("vec_env") == "subproc" else _DEFAULT_N_ENVS
    return config.get("eval_n_envs", most)


def _own_time_limit(config: RunConfig) -> int:
    return config.get("env_kwargs", {}).get("max_episode_steps") or env_spec(config).max_episode_steps or 0


def _play_side_by_side(
    agent: Agent | None,
    config: RunConfig,
    seeds: range,
    max_steps: int,
    watch: Callable[[VecEnv], None] | None,
    timestep: int,
) -> list[Episode]:
    finished: dict[int, Episode] = {}

    def keep_first(index: int, record: Record, cut: bool = False) -> None:
        finished.setdefault(index, Episode(seeds[index], record["r"], record["l"], metrics_in(record), cut))

    set_random_seed(seeds[0] % 2**32)
    # New envs each time: some wrappers, such as Atari's, carry a game across resets.
    with closing(build_env(config, len(seeds), keep_first)) as env:
        act = _acting(agent, env, config) if agent else _placeholder_actions(env)
        env.seed(seeds[0])
        observations, starts = env.reset(), np.ones(len(seeds), bool)
        for _ in range(max_steps):
            if watch:
                watch(env)
            observations, rewards, starts, _infos = env.step(act(observations, starts))
            check_step(observations, rewards, timestep)
            if len(finished) == len(seeds):
                break
        else:
            # First any end that a wrapper has hidden, and then the episodes that are still under way.
            for cut in (False, True):
                for index, records in enumerate(env.unwrapped.env_method("take_episodes")):
                    for record in records:
                        keep_first(index, record, cut)
                env.unwrapped.env_method("end_episode")
    episodes = [finished[index] for index in range(len(seeds))]
    check_batch("reward", np.array([each.reward for each in episodes]), timestep)  # a wrapper may have clipped it
    return episodes


def _placeholder_actions(env: VecEnv) -> Act:
    """A baseline is played inside the wrappers, and ignores these."""
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    actions = np.array([space.sample()])
    return lambda *_: actions.copy()


def _acting(agent: Agent, env: VecEnv, config: RunConfig) -> Act:
    """The env has training's wrappers already, so they get the agent's statistics and the policy acts directly."""
    check_spaces(agent.policy.observation_space, agent.policy.action_space, env)
    bare, state = agent.on_wrapped_env(env), None

    def act(observations: Any, starts: np.ndarray) -> np.ndarray:
        nonlocal state
        masks = env.env_method("action_masks") if agent.use_masking else None
        actions, state = bare.predict(observations, state, starts, config["eval_deterministic"], masks)
        return actions

    return act


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space, env: VecEnv) -> None:
    pairs = {"observation": (observation_space, env.observation_space), "action": (action_space, env.action_space)}
    for kind, (trained, given) in pairs.items():
        if not _fits(trained, given):
            raise ConfigError(f"The model's {kind} space is {trained}, but this env's is {given}")


def _fits(trained: spaces.Space, given: spaces.Space) -> bool:
    if isinstance(trained, spaces.Dict) and isinstance(given, spaces.Dict):
        return list(trained) == list(given) and all(_fits(trained[key], given[key]) for key in trained)
    # Other env arguments may move a Box's bounds, which the weights do not depend on.
    return (
        trained.shape == given.shape
        if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box)
        else trained == given
    )
