"""What the rollout loop and the update loop ask of an engine."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.objectives.loss import Loss

Observations = np.ndarray | dict[str, np.ndarray]
Outputs = Any  # an array or a tensor, as suits the engine


class MinibatchStats(NamedTuple):
    """Means over one minibatch, and the norm of its gradient before clipping."""

    policy_loss: float
    value_loss: float
    entropy_loss: float
    approx_kl: float
    clip_fraction: float
    value_clip_fraction: float
    gradient_norm: float


class Collector(Protocol):
    """Serves one rollout."""

    #: Adds one step to the buffer: observations, actions, rewards, episode starts, values and log-probabilities,
    #: and by keyword the ``action_masks`` and ``lstm_states`` that ``act`` was given.
    store: Callable[..., None]

    def act(
        self, observations: Observations, episode_starts: np.ndarray, action_masks: Any = None, lstm_states: Any = None
    ) -> tuple[np.ndarray, Outputs, Outputs, Any]:
        """Sample actions. Also gives values, ``(n_envs, 1)``, log-probabilities, ``(n_envs,)``, and the next states.

        :raises FloatingPointError: If the action distribution is too broken to sample from
        """

    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        """The critic's values for one observation an env, ``(n_envs, 1)``."""

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        """The critic's value for one env's unbatched observation."""

    def follow_edits(self) -> None:
        """Take up any change that a callback has made to the weights."""

    def compute_advantages(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Fill the buffer's advantages and returns."""


class Learner(Protocol):
    """Serves one update. The policy as it stood when the learner was made is "the old policy"."""

    def minibatches(self) -> Iterable[Any]:
        """One shuffled pass over the rollout. Only ``compute_gradients`` looks inside a minibatch."""

    def compute_gradients(self, minibatch: Any) -> None:
        """Replace the gradients with those of the loss on this minibatch."""

    def read_stats(self) -> MinibatchStats:
        """Measure the last minibatch and the gradients as they now stand. On a GPU, this is the one host sync."""

    def apply_step(self, gradient_scale: float) -> None:
        """Scale the gradients and take one optimizer step."""

    def mean_kl(self) -> float:
        """KL(old || current), averaged over the whole rollout."""


class Engine(Protocol):
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> AbstractContextManager[Collector]:
        """:param watched: Whether a callback may read or edit the outputs of ``act``"""

    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> AbstractContextManager[Learner]: ...
