"""Policies that do not learn: ``random``, or a rule named as ``module:function`` or ``module:Class``."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ppo_variants.config import local_code
from sb3_ppo_variants.config.expressions import Code
from sb3_ppo_variants.config.run_config import RunConfig
from sb3_ppo_variants.envs.episodes import Step
from sb3_ppo_variants.envs.trial import random_action, seeded_actions
from sb3_ppo_variants.training.randomness import derived_seed

Rule = Callable[..., object]


def new_rule(config: RunConfig) -> Rule | None:
    """The rule for one episode: a class's new instance, or a copy of a callable object. None stands for ``random``."""
    if config["baseline"] == "random":
        return None
    local_code.use_paths(config.get("import_paths", ()))
    with config.blamed_for("baseline"):
        named = Code(config["baseline"]).load()
        try:
            rule = named() if inspect.isclass(named) else copy.deepcopy(named)
        except TypeError as error:
            raise ValueError(
                f"each episode needs its own {config['baseline']}, so name a function, an object that can be copied, "
                f"or a class that takes no arguments: {error}"
            ) from error
        if not callable(rule):
            raise ValueError(f"{config['baseline']} cannot be called with an observation")
    return rule


class RulePlayer(gym.Wrapper):
    """Stands directly around the bare env, and plays a baseline there in place of whatever action reaches it.

    So the rule sees the bare env's observations and gives its actions, while the agent's wrappers still end episodes
    and add metrics as they do for the agent.
    """

    def __init__(self, env: gym.Env, config: RunConfig) -> None:
        super().__init__(env)
        self._config = config
        self._masks_from: gym.Env = env
        self._choices = seeded_actions(env, 0)
        self._choose: Callable[[], object] | None = None
        self._observation: object = None
        self._action: object = None

    def take_over(self, layer: gym.Env) -> None:
        """Give the rule's action to a wrapper that takes the bare env's kind too, since it may measure or mask it."""
        if layer.action_space == self.action_space:
            step, self._masks_from = layer.step, layer
            layer.step = lambda action: step(self._next_action())  # type: ignore[method-assign]

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._choices.seed(derived_seed(seed, 0))  # not the episode's own, whose numbers the actions would mirror
        result = self.env.reset(seed=seed, **options)
        self._choose, self._observation, self._action = None, _own_copy(result[0], self.observation_space), None
        return result

    def step(self, action: object) -> Step:
        step = self.env.step(self._next_action())
        self._observation, self._action = _own_copy(step[0], self.observation_space), None
        return step

    def _next_action(self) -> object:
        if self._action is None:
            self._choose = self._choose or self._chooser()
            action, shape = self._choose(), self.action_space.shape
            self._action = action if shape is None else np.reshape(action, shape)[()]  # type: ignore[call-overload]
        return copy.copy(self._action)

    def _chooser(self) -> Callable[[], object]:
        if (rule := new_rule(self._config)) is None:
            return lambda: random_action(self._masks_from, self._choices)
        if "action_masks" in inspect.signature(rule).parameters:
            return lambda: rule(self._observation, action_masks=self._masks_from.get_wrapper_attr("action_masks")())
        return lambda: rule(self._observation)


def _own_copy(observation: Any, space: spaces.Space) -> object:
    """Wrappers may edit the env's arrays in place."""
    if isinstance(space, spaces.Dict):
        return {key: _own_copy(observation[key], part) for key, part in space.items()}
    return np.array(observation) if space.shape else copy.deepcopy(observation)
