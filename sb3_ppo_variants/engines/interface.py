"""What the rollout loop and the update loop ask of an engine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.objectives.loss import Loss

Observations = np.ndarray | dict[str, np.ndarray]
Outputs = Any  # an array or a tensor, as suits the engine


class MinibatchStats(NamedTuple):
    """Means over one minibatch, and the norm of its gradient before clipping. A part that was left out gives zeros."""

    policy_loss: float
    value_loss: float
    entropy_loss: float
    approx_kl: float
    clip_fraction: float
    value_clip_fraction: float
    kl: float  # exact, if the loss needs it
    gradient_norm: float
    auxiliary_loss: float = 0.0


class Rates(NamedTuple):
    actor: float
    critic: float


class Critic(Protocol):
    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: Any) -> th.Tensor:
        """The values for one observation an env, ``(n_envs, 1)``."""

    def terminal_value(self, observation: Observations, env: int, lstm_states: Any) -> float:
        """The value for one env's unbatched observation."""

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Fill the buffer's advantages and returns."""


class Collector(Protocol):
    """Serves one rollout."""

    @property
    def critic(self) -> Critic: ...

    def act(
        self, observations: Observations, episode_starts: np.ndarray, action_masks: Any, lstm_states: Any
    ) -> tuple[np.ndarray, Any]:
        """Sample actions, and give them as the env takes them, with the next LSTM states.

        :raises FloatingPointError: If the action distribution is too broken to sample from
        """

    def outputs(self) -> tuple[np.ndarray, Outputs, Outputs]:
        """The last samples, with their values and log-probabilities. A watching callback's edits reach the buffer."""

    def store(
        self,
        observations: Observations,
        rewards: np.ndarray,
        episode_starts: np.ndarray,
        action_masks: Any,
        lstm_states: Any,
    ) -> None:
        """Add the last step to the buffer. While nobody watches, a part of it may wait for ``flush``."""

    def flush(self) -> None: ...

    def reset_noise(self) -> None:
        """Draw gSDE's matrices again."""

    def follow_edits(self) -> None:
        """Take up any change that a callback has made to the weights."""


class Learner(Protocol):
    """Serves one update. ``parts`` is ``ACTOR``, ``CRITIC`` or ``BOTH``."""

    @property
    def critic(self) -> Critic: ...

    def fix_reference(self) -> None:
        """Make the policy as it now stands "the old policy". Needed first, if the loss needs a KL or moves it."""

    def minibatches(self) -> Iterable[Any]:
        """One shuffled pass over the rollout. Only ``compute_gradients`` looks inside a minibatch."""

    def compute_gradients(self, minibatch: Any, parts: int) -> None:
        """Replace the gradients with those of the loss on this minibatch."""

    def gradients(self, parts: int) -> list[th.Tensor]:
        """One for each trainable parameter, to read or to edit in place."""

    def read_stats(self, parts: int) -> MinibatchStats:
        """Measure the last minibatch and the gradients as they now stand. On a GPU, this is the one host sync."""

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        """Scale the gradients and take one optimizer step, by default at the optimizer's own rate."""

    def mean_kl(self) -> float:
        """The objective's KL between the old and the current policy, averaged over the whole rollout."""

    def current_values(self) -> np.ndarray:
        """The critic's value for each row of the flattened buffer, which must be a stock one."""

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        """Use these, by row, in place of the buffer's."""


class Engine(Protocol):
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> AbstractContextManager[Collector]:
        """:param watched: Whether a callback may read or edit the outputs of ``act``"""

    def learning(
        self, buffer: RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int
    ) -> AbstractContextManager[Learner]:
        """:param n_epochs: How many to expect, which says how much set-up will pay"""
