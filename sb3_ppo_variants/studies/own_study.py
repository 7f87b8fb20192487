"""Our search space and pruning, as pieces for a study that you run yourself."""

from collections.abc import Collection
from typing import Any

import gymnasium as gym
import optuna
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ppo_variants.algorithms.agent import Agent
from sb3_ppo_variants.algorithms.masking import evaluate_policy
from sb3_ppo_variants.checks import check_integer
from sb3_ppo_variants.config.building import model_argument
from sb3_ppo_variants.config.resolve import resolve_entry
from sb3_ppo_variants.studies.space import SearchSpace, SpaceArgument
from sb3_ppo_variants.studies.trial_configs import apply
from sb3_ppo_variants.training.randomness import globals_preserved


def sample_hyperparameters(
    trial: optuna.Trial,
    *,
    objective: str = "clip",
    n_envs: int = 1,
    n_timesteps: int = 100_000,
    search_space: SpaceArgument = None,
    search: Collection[str] = (),
) -> dict[str, Any]:
    """Keyword arguments for ``PPOVariant``, for use inside your own ``study.optimize``.

    :param n_envs: The size of your vector env, so that the batch divides the rollout
    :param n_timesteps: Your budget, which the rollout must fit several times
    :param search: Any of ``"objective"`` and ``"value_clipping"``
    """
    entry = {"policy": "MlpPolicy", "objective": objective, "n_envs": n_envs, "n_timesteps": n_timesteps}
    base = resolve_entry("", entry, "sample_hyperparameters", {}, "")
    space = SearchSpace.load(search_space, search, base)
    config = apply(space.draw(trial, base), base, space.source)
    arguments = config.algorithm.defaults
    changed = [key for key in arguments if key in config.settings and config[key] != arguments[key]]
    return {key: model_argument(key, config[key]) for key in dict.fromkeys(["objective", *changed])}


class PruningCallback(BaseCallback):
    """Evaluates at even shares of a ``learn`` call, reports to the trial, and raises ``optuna.TrialPruned`` if told to.

    The pruner's steps are the evaluations' numbers, from 1. The last follows the final update, and stays in ``score``.

    :param eval_env: With raw observations and rewards: the model's normaliser and frame stack are applied for you
    :param seed: Of the evaluation episodes, which are the same each time
    :param leave_out_wrappers: As for ``load_agent``
    """

    reads_locals = False
    score: float

    def __init__(
        self,
        trial: optuna.Trial,
        eval_env: gym.Env | VecEnv,
        n_evaluations: int = 5,
        n_eval_episodes: int = 10,
        deterministic: bool = True,
        seed: int = 1_000_000,
        *,
        leave_out_wrappers: bool = False,
    ) -> None:
        super().__init__()
        self._trial, self._env, self._deterministic, self._seed = trial, eval_env, deterministic, seed
        self._leave_out_wrappers = leave_out_wrappers
        self._n_evaluations = check_integer("n_evaluations", n_evaluations, 1)
        self._n_episodes = check_integer("n_eval_episodes", n_eval_episodes, 1)

    def _on_training_start(self) -> None:
        self._first, self._reported = self.model.num_timesteps, 0
        self._agent()  # refuses before any training

    def _agent(self) -> Agent:
        return Agent.from_model(self.model, leave_out_wrappers=self._leave_out_wrappers)

    def _on_rollout_start(self) -> None:
        done, total = self.model.num_timesteps - self._first, self.locals["total_timesteps"] - self._first
        if (number := int(done * self._n_evaluations // total)) > self._reported:
            self._evaluate(number)
            if self._trial.should_prune():
                raise optuna.TrialPruned

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._evaluate(self._n_evaluations)

    def _evaluate(self, number: int) -> None:
        with globals_preserved(self.model.device):
            if isinstance(self._env, VecEnv):
                self._env.seed(self._seed)
            else:
                self._env.reset(seed=self._seed)
            score, _ = evaluate_policy(self._agent(), self._env, self._n_episodes, self._deterministic, warn=False)
        self.score, self._reported = float(score), number
        self._trial.report(self.score, number)
