"""Scores a policy on seeded episodes with raw rewards, and leaves training's random numbers alone."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.envs import registry
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.envs.preprocessing import Preprocessing
from sb3_ppo_variants.errors import ConfigError
from sb3_ppo_variants.experiments.config.run_config import RunConfig
from sb3_ppo_variants.experiments.runs.building import build_env, env_spec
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


def selection_seed(config: RunConfig) -> int:
    """The first seed of the episodes that pick the best model."""
    return 4 * _SEED_BLOCK + derived_seed(config["seed"], 0) % _SEED_BLOCK


def final_seed(config: RunConfig) -> int:
    """The first seed of the episodes that give the final score, a whole block away from those."""
    return selection_seed(config) + 2 * _SEED_BLOCK


def mean_reward(episodes: list[Episode]) -> float:
    return float(np.mean([episode.reward for episode in episodes]))


def play_episodes(
    agent: Agent,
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
    with globals_preserved(agent.policy.device), registry.extras_named(env_spec(config)):
        for start in range(0, n_episodes, wave):
            watch = None if on_frame is None else lambda env, number=start: on_frame(env, number)
            episodes += _play_wave(agent, config, min(wave, n_episodes - start), first_seed + start, watch, timestep)
    return episodes


def _play_wave(agent: Agent, config: RunConfig, n_envs: int, seed: int, watch: Any, timestep: int) -> list[Episode]:
    finished: dict[int, Episode] = {}

    def keep_first(index: int, record: dict[str, Any]) -> None:
        finished.setdefault(index, Episode(seed + index, float(record["r"]), int(record["l"])))

    set_random_seed(seed % 2**32)
    # New envs for each wave: some wrappers, such as Atari's, carry a game across resets.
    with closing(build_env(config, n_envs, keep_first, MAX_EPISODE_STEPS)) as env:
        _check_spaces(agent, env)
        agent.preprocessing.restore_normalizer(env)
        for normalizer in normalizers_in(env):
            normalizer.training = False
        env.seed(seed)
        observations: Any = env.reset()
        on_prepared = Agent(agent.policy, Preprocessing(env.observation_space), agent.use_masking)
        state, starts = None, np.ones(n_envs, bool)
        while len(finished) < n_envs:
            if watch:
                watch(env)
            masks = env.env_method("action_masks") if agent.use_masking else None
            actions, state = on_prepared.predict(observations, state, starts, config["eval_deterministic"], masks)
            observations, rewards, starts, _ = env.step(actions)
            check_step(observations, rewards, timestep)
    return [finished[index] for index in range(n_envs)]


def _check_spaces(agent: Agent, env: VecEnv) -> None:
    for kind in ("observation_space", "action_space"):
        trained, given = getattr(agent.policy, kind), getattr(env, kind)
        # Other env arguments may move a Box's bounds, which the policy does not depend on.
        if trained != given and not (
            type(trained) is type(given) and hasattr(given, "low") and trained.shape == given.shape
        ):
            raise ConfigError(f"The model's {kind} is {trained}, but this env's is {given}")
