"""Predicting and evaluating with action masks, so that no illegal action is taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ppo_variants.engines.prediction import Predictor
from sb3_ppo_variants.envs.actions import MaskChecker, require_masks
from sb3_ppo_variants.envs.observations import map_arrays
from sb3_ppo_variants.policies.recurrence import is_recurrent_policy

#: The predictor that this thread is evaluating, and the env that has its masks.
_EVALUATED: ContextVar[tuple[object, VecEnv] | None] = ContextVar("evaluated", default=None)


class MaskedPredictor:
    """``predict`` for a model or an agent whose policy may take masks."""

    policy: Any
    engine: str
    use_masking: bool
    _predictor: Predictor

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's ``predict``.

        :param action_masks: One for each observation. A policy that trained with masks needs them
        """
        if action_masks is None and (evaluated := _EVALUATED.get()) and evaluated[0] is self:
            action_masks = evaluated[1].env_method("action_masks")
        if action_masks is None:
            if self.use_masking:
                raise ValueError(
                    "This policy trained with action masks, and without them it would take illegal actions. Pass "
                    "action_masks, and evaluate with sb3_ppo_variants' evaluate_policy or MaskedEvalCallback."
                )
            return self._predictor.predict(self.policy, self.engine, observation, state, episode_start, deterministic)
        if (
            state is None
            and episode_start is not None
            and not np.all(episode_start)
            and is_recurrent_policy(self.policy)
        ):
            raise ValueError(
                "predict got no LSTM state in the middle of an episode. sb3-contrib's masked evaluation drops "
                "the state at each step: use sb3_ppo_variants' evaluate_policy or MaskedEvalCallback."
            )
        rows = next(iter(observation.values())) if isinstance(observation, dict) else observation
        n_envs = len(rows) if self.policy.is_vectorized_observation(map_arrays(np.asarray, observation)) else 1
        legal = MaskChecker(self.policy.action_space).checked(action_masks, n_envs)
        return self._predictor.predict(
            self.policy, self.engine, observation, state, episode_start, deterministic, legal
        )


@contextmanager
def masks_from(env: VecEnv, predictor: object) -> Iterator[None]:
    """Lets code that knows nothing of masks call ``predict``, which then asks the env for them."""
    if not (isinstance(predictor, MaskedPredictor) and predictor.use_masking):
        yield
        return
    require_masks(env)
    token = _EVALUATED.set((predictor, env))
    try:
        yield
    finally:
        _EVALUATED.reset(token)


def evaluate_policy(model: PolicyPredictor, env: gym.Env | VecEnv, *args: Any, **kwargs: Any) -> Any:
    """SB3's ``evaluate_policy``, for any of our models or agents. It carries both masks and recurrent state."""
    vector_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    with masks_from(vector_env, model):
        return evaluation.evaluate_policy(model, vector_env, *args, **kwargs)


class MaskedEvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, carrying both masks and recurrent state."""

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        with masks_from(self.eval_env, self.model):
            return super()._on_step()
