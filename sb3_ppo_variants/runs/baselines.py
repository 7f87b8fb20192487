"""Policies that do not learn: ``random``, or a rule written as ``module:function``."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.config import local_code
from sb3_ppo_variants.config.expressions import Code
from sb3_ppo_variants.config.run_config import RunConfig, blamed_on
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.envs.random_actions import random_action, seeded_actions
from sb3_ppo_variants.training.randomness import derived_seed


class Baseline:
    """A rule gets one raw observation, and ``action_masks`` too if it has an argument of that name."""

    def __init__(self, config: RunConfig) -> None:
        local_code.use_paths(config.get("import_paths", ()))
        self._rule: Any = None
        if config["baseline"] != "random":
            with blamed_on(config.source, "baseline", errors=(ValueError, TypeError)):
                self._rule = Code(config["baseline"]).load()
                self._takes_masks = "action_masks" in inspect.signature(self._rule).parameters

    def begin(self, env: VecEnv, seed: int) -> Callable[[Any, np.ndarray], np.ndarray]:
        """The function that acts in ``env``, whose first episode has this seed."""
        envs = env.unwrapped.envs  # type: ignore[attr-defined]
        # Not the episodes' own seeds, whose random numbers the actions would then mirror.
        spaces = [seeded_actions(each, derived_seed(seed + index, 0)) for index, each in enumerate(envs)]

        def act(observations: Any, _: np.ndarray) -> np.ndarray:
            if self._rule is None:
                return np.array(list(map(random_action, envs, spaces)))
            actions = []
            for index, each in enumerate(envs):
                masks = {"action_masks": each.get_wrapper_attr("action_masks")()} if self._takes_masks else {}
                actions.append(self._rule(take_rows(observations, index), **masks))
            return np.array(actions).reshape(len(envs), *(env.action_space.shape or ()))

        return act
