"""What the rollout loop and the update loop ask of an engine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.objectives.loss import Loss, Reference, Term
from sb3_ppo_variants.policies.recurrence import LstmStates

Observations = np.ndarray | dict[str, np.ndarray]
Outputs = Any  # an array or a tensor, as suits the engine


class MinibatchStats(NamedTuple):
    """Means over one minibatch, and the norm of its gradient before clipping. A part that was left out gives zeros."""

    loss: float  # all terms, with their weights
    policy_loss: float
    value_loss: float
    entropy_loss: float
    approx_kl: float
    clip_fraction: float
    value_clip_fraction: float
    kl: float  # exact, if the loss needs it
    auxiliary_loss: float
    gradient_norm: float


class Rates(NamedTuple):
    actor: float
    critic: float


class Critic(Protocol):
    def values(self, observations: Observations, episode_starts: np.ndarray, lstm_states: LstmStates) -> th.Tensor:
        """The values for one observation an env, ``(n_envs, 1)``."""

    def terminal_value(self, observation: Observations, env: int, lstm_states: LstmStates) -> float:
        """The value for one env's unbatched observation."""

    def compute_advantages(self, buffer: RolloutBuffer, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Fill the buffer's advantages and returns."""


class Collector(Protocol):
    """Serves one rollout."""

    @property
    def critic(self) -> Critic: ...

    def act(
        self,
        observations: Observations,
        episode_starts: np.ndarray,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
    ) -> tuple[np.ndarray, LstmStates]:
        """Sample actions, and give them as the env takes them, in an array of its own, with the next LSTM states.

        :raises FloatingPointError: If the action distribution is too broken to sample from
        """

    def outputs(self) -> tuple[np.ndarray, Outputs, Outputs]:
        """The last samples, with their values and log-probabilities. If ``watched``, edits to them reach the buffer."""

    def store(
        self,
        observations: Observations,
        rewards: np.ndarray,
        episode_starts: np.ndarray,
        action_masks: np.ndarray | None,
        lstm_states: LstmStates,
    ) -> None:
        """Add the last step to the buffer. Unless ``watched``, a part of it may wait for ``flush``."""

    def flush(self) -> None: ...

    def reset_noise(self) -> None:
        """Draw gSDE's matrices again."""

    def follow_edits(self) -> None:
        """Take up any change that a callback has made to the weights."""


class Learner(Protocol):
    """Serves one update. ``parts`` is ``ACTOR``, ``CRITIC`` or ``BOTH``."""

    @property
    def critic(self) -> Critic: ...

    def record_reference(self, reference: Reference) -> None:
        """Take the policy as it now stands for this reference. Needed first, for each of the loss's ``references``."""

    def minibatches(self) -> Iterable[Any]:
        """One shuffled pass over the samples. Only ``compute_gradients`` looks inside a minibatch."""

    def compute_gradients(self, minibatch: Any, parts: int) -> None:
        """Replace the gradients with those of the loss on this minibatch."""

    def gradients(self, parts: int) -> list[th.Tensor]:
        """One for each trainable parameter, to read or to edit in place."""

    def read_stats(self, parts: int) -> MinibatchStats:
        """Measure the last minibatch and the gradients as they now stand. On a GPU, this is the one host sync."""

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        """Scale the gradients and take one optimizer step, by default at the optimizer's own rate."""

    def finish_steps(self) -> None:
        """Wait for any step that is still under way. Until then, others must not touch the weights."""

    def mean_kl(self, term: Term) -> float:
        """The term's KL between its reference and the current policy, averaged over all samples."""

    def current_values(self) -> np.ndarray:
        """The critic's value for each row of the samples, which must be a table."""

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        """Use these, by row, in place of the table's."""


class Engine(Protocol):
    def reset_noise(self, n_envs: int) -> None:
        """Give the policy new gSDE matrices."""

    def collecting(self, buffer: RolloutBuffer, watched: bool) -> AbstractContextManager[Collector]:
        """:param watched: Whether a callback may read or edit the outputs of ``act``"""

    def learning(
        self, samples: SampleTable | RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int
    ) -> AbstractContextManager[Learner]:
        """
        :param samples: A table, or a user's own buffer, which makes its minibatches itself
        :param n_epochs: How many to expect, which says how much set-up will pay
        """
