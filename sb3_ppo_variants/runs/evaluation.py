"""Scores a policy on seeded episodes with raw rewards, and leaves training's random numbers alone."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.config.environments import build_env, env_spec, for_evaluation
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.envs.episodes import metrics_in
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.runs.baselines import Baseline
from sb3_ppo_variants.training.finite import check_step
from sb3_ppo_variants.training.randomness import derived_seed, globals_preserved

#: Ends an episode of an env that has no time limit, in which a deterministic policy may loop for ever.
MAX_EPISODE_STEPS = 100_000
# Episodes played side by side, which share each call of the policy.
_WAVE = 10
_SEED_BLOCK = 2**28


class Episode(NamedTuple):
    seed: int
    reward: float
    length: int
    metrics: dict[str, float]


def selection_seed(config: RunConfig) -> int:
    """The first seed of the episodes that pick the best model."""
    return 4 * _SEED_BLOCK + derived_seed(config["seed"], 0) % _SEED_BLOCK


def final_seed(config: RunConfig) -> int:
    """The first seed of the episodes that give the final score, a whole block away from those."""
    return selection_seed(config) + 2 * _SEED_BLOCK


def mean_reward(episodes: list[Episode]) -> float:
    return float(np.mean([episode.reward for episode in episodes]))


def means_of(episodes: list[Episode]) -> dict[str, float]:
    """The mean reward, and each metric's mean over the episodes that have it."""
    names = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    metrics = {
        name: float(np.mean([each.metrics[name] for each in episodes if name in each.metrics])) for name in names
    }
    return {"reward": mean_reward(episodes), **metrics}


def score_of(means: dict[str, float], config: RunConfig) -> float:
    """What picks the best model and drives tuning."""
    if (name := config.get("best_metric", "reward")) not in means:
        raise ConfigError(f"{config.source}, key 'best_metric': no evaluation episode had info[{name!r}]")
    return means[name]


def play_episodes(
    agent: Agent | Baseline,
    config: RunConfig,
    n_episodes: int,
    first_seed: int,
    on_frame: Callable[[VecEnv, int], None] | None = None,
    timestep: int = 0,
) -> list[Episode]:
    """Episode ``i`` has seed ``first_seed + i``.

    :param on_frame: Called with the env and the episode's number before each step. Episodes then run one by one
    :param timestep: How far training has come, for errors
    """
    wave = 1 if on_frame else _WAVE
    episodes: list[Episode] = []
    config, device = for_evaluation(config), agent.policy.device if isinstance(agent, Agent) else th.device("cpu")
    with globals_preserved(device), registry.extras_named(env_spec(config)):
        for start in range(0, n_episodes, wave):
            watch = None if on_frame is None else lambda env, number=start: on_frame(env, number)
            episodes += _play_wave(agent, config, min(wave, n_episodes - start), first_seed + start, watch, timestep)
    return episodes


def _play_wave(
    agent: Agent | Baseline, config: RunConfig, n_envs: int, seed: int, watch: Any, timestep: int
) -> list[Episode]:
    finished: dict[int, Episode] = {}

    def keep_first(index: int, record: dict[str, Any]) -> None:
        finished.setdefault(index, Episode(seed + index, float(record["r"]), int(record["l"]), metrics_in(record)))

    set_random_seed(seed % 2**32)
    # New envs for each wave: some wrappers, such as Atari's, carry a game across resets.
    with closing(build_env(config, n_envs, keep_first, MAX_EPISODE_STEPS)) as env:
        act = _acting(agent, env, config) if isinstance(agent, Agent) else agent.begin(env, seed)
        env.seed(seed)
        observations, starts = env.reset(), np.ones(n_envs, bool)
        while len(finished) < n_envs:
            if watch:
                watch(env)
            observations, rewards, starts, _ = env.step(act(observations, starts))
            check_step(observations, rewards, timestep)
    return [finished[index] for index in range(n_envs)]


def _acting(agent: Agent, env: VecEnv, config: RunConfig) -> Callable[[Any, np.ndarray], np.ndarray]:
    """The env has training's wrappers already, so they get the agent's statistics and the policy acts directly."""
    check_spaces(agent.policy.observation_space, agent.policy.action_space, env)
    agent.preprocessing.restore_normalizer(env)
    for normalizer in normalizers_in(env):
        normalizer.training = False
    bare, state = Agent(agent.policy, Preprocessing(env.observation_space), agent.use_masking, agent.engine), None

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
