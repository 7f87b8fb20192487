"""The critic's targets: their scale, and what it takes to estimate them again during an update."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines.buffers import is_recurrent
from sb3_ppo_variants.engines.interface import Critic, Learner, Observations
from sb3_ppo_variants.envs.observations import map_arrays
from sb3_ppo_variants.training.finite import check_batch
from sb3_ppo_variants.training.ranks import Ranks

RECOMPUTATIONS = ("returns", "gae")
_EPSILON = 1e-8


class ReturnScale(NamedTuple):
    """The critic predicts (return - ``mean``) / ``std``."""

    mean: float = 0.0
    std: float = 1.0

    def to_returns(self, values: Any) -> Any:
        return values if self == UNSCALED else values * self.std + self.mean

    def to_values(self, returns: Any) -> Any:
        return returns if self == UNSCALED else (returns - self.mean) / self.std


UNSCALED = ReturnScale()


class Timeout(NamedTuple):
    step: int
    env: int
    observation: Observations
    lstm_states: Any
    value: float  # in units of return


class RolloutEnds:
    """The states after a rollout's last step and after its time-outs, whose values stand for the rewards to come."""

    def __init__(self, gamma: float, scale: ReturnScale, keep_timeouts: bool) -> None:
        self._gamma, self._scale, self._keep_timeouts = gamma, scale, keep_timeouts
        self._timeouts: list[Timeout] = []

    def bootstrap(
        self, critic: Critic, info: dict[str, Any], step: int, env: int, lstm_states: Any, timestep: int
    ) -> Timeout | None:
        """For an episode that has ended. One that was cut short by a time limit would have gone on."""
        final = info.get("terminal_observation")
        if final is None or not info.get("TimeLimit.truncated", False):
            return None
        check_batch("observation", map_arrays(lambda x: np.asarray(x)[None], final), timestep, first_env=env)
        value = self._scale.to_returns(critic.terminal_value(final, env, lstm_states))
        timeout = Timeout(step, env, final, lstm_states, value)
        if self._keep_timeouts:
            self._timeouts.append(timeout._replace(observation=copy.deepcopy(final)))
        return timeout

    def finish(
        self, critic: Critic, buffer: RolloutBuffer, observations: Observations, dones: np.ndarray, lstm_states: Any
    ) -> th.Tensor:
        """Fill the buffer's advantages and returns, with its values in units of return. Gives the last values."""
        self._last = (observations, dones, lstm_states)
        return self._estimate(critic, buffer, self._scale)

    def estimate_again(
        self, learner: Learner, buffer: RolloutBuffer, scale: ReturnScale
    ) -> tuple[np.ndarray, np.ndarray]:
        """Advantages and returns by GAE under the current critic, by row and in its units."""

        def by_step(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(buffer.n_envs, buffer.buffer_size).T.copy()

        draft = copy.copy(buffer)
        draft.values, draft.rewards = by_step(learner.current_values()), buffer.rewards.copy()
        draft.advantages = np.empty_like(draft.values)
        if is_recurrent(buffer):  # the only kind that flattens them
            draft.episode_starts = by_step(buffer.episode_starts)
        for timeout in self._timeouts:
            value = scale.to_returns(
                learner.critic.terminal_value(timeout.observation, timeout.env, timeout.lstm_states)
            )
            draft.rewards[timeout.step, timeout.env] += self._gamma * (value - timeout.value)
        self._estimate(learner.critic, draft, scale)
        return draft.advantages.T.ravel() / scale.std, scale.to_values(draft.returns.T.ravel())

    def _estimate(self, critic: Critic, buffer: RolloutBuffer, scale: ReturnScale) -> th.Tensor:
        last_values = scale.to_returns(critic.values(*self._last))
        buffer.values = scale.to_returns(buffer.values)
        critic.compute_advantages(buffer, last_values, self._last[1])
        return last_values


class Targets:
    """The advantages and returns of one update, in the critic's units.

    :param scale: The scale that the critic has learnt so far
    :param standardize: Whether to take a new one from this rollout's returns, on all ranks
    :param recompute: One of ``RECOMPUTATIONS``, or None
    """

    def __init__(
        self,
        buffer: RolloutBuffer,
        ends: RolloutEnds | None,
        scale: ReturnScale,
        standardize: bool,
        recompute: str | None,
        ranks: Ranks | None,
    ) -> None:
        if recompute == "gae" and ends is None:
            raise ValueError('recompute_advantage="gae" needs a rollout that this model has collected')
        self.buffer, self._ends, self._recompute = buffer, ends, recompute
        self.scale = _scale_of(buffer.returns, ranks) if standardize else UNSCALED
        if self.scale != UNSCALED or scale != UNSCALED:
            # The model's own buffer stays in units of return, and as it was collected.
            self.buffer = copy.copy(buffer)
            self.buffer.observations = map_arrays(np.asarray, buffer.observations)  # a dict is flattened in place
            self.buffer.values = scale.to_values(buffer.values)
            self.buffer.returns = self.scale.to_values(buffer.returns)
            self.buffer.advantages = buffer.advantages / self.scale.std

    def refresh(self, learner: Learner, epoch: int) -> None:
        """Called before each epoch."""
        if self._recompute == "returns":
            returns = self.buffer.returns.ravel()
            learner.set_targets(returns - learner.current_values(), returns)
        elif self._recompute == "gae" and epoch and self._ends:
            learner.set_targets(*self._ends.estimate_again(learner, self.buffer, self.scale))


def _scale_of(returns: np.ndarray, ranks: Ranks | None) -> ReturnScale:
    own = (float(returns.mean(dtype=np.float64)), float(returns.var(dtype=np.float64)))
    means, variances = np.array(ranks.gather(own) if ranks else [own]).T
    return ReturnScale(float(means.mean()), math.sqrt(variances.mean() + means.var()) + _EPSILON)
