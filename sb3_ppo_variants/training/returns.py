"""The critic's targets: their scale, and what it takes to estimate them again during an update."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines.buffers import is_recurrent, samples_in
from sb3_ppo_variants.engines.interface import Critic, Learner, Observations
from sb3_ppo_variants.envs.observations import check_batch, map_arrays
from sb3_ppo_variants.policies.recurrence import LstmStates
from sb3_ppo_variants.training.ranks import Ranks
from sb3_ppo_variants.training.settings import Settings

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
    """An episode that a time limit cut short, and that would have gone on."""

    step: int
    env: int
    observation: Observations
    lstm_states: LstmStates
    value: float  # in units of return


class RolloutEnds:
    """The states after a rollout's last step and after its time-outs, whose values stand for the rewards to come."""

    def __init__(self, buffer: RolloutBuffer, settings: Settings, scale: ReturnScale) -> None:
        self._buffer, self._gamma, self._scale = buffer, settings.gamma, scale
        self._timeouts: list[Timeout] = []
        #: Whether it keeps what ``estimate_again`` needs.
        self.keeps_timeouts = settings.recompute_advantage == "gae"

    def timeouts(
        self,
        critic: Critic,
        ended: Sequence[int],
        infos: list[dict[str, Any]],
        step: int,
        lstm_states: LstmStates,
        timestep: int,
    ) -> list[Timeout]:
        """Those among the envs whose episodes have just ended."""
        found = []
        for env in ended:
            final = infos[env].get("terminal_observation")
            if final is not None and infos[env].get("TimeLimit.truncated", False):
                check_batch("observation", map_arrays(lambda x: np.asarray(x)[None], final), timestep, first_env=env)
                value = self._scale.to_returns(critic.terminal_value(final, env, lstm_states))
                found.append(Timeout(step, env, final, lstm_states, value))
        if self.keeps_timeouts:
            self._timeouts += [timeout._replace(observation=copy.deepcopy(timeout.observation)) for timeout in found]
        return found

    def bootstrapped(self, rewards: np.ndarray, timeouts: list[Timeout]) -> np.ndarray:
        rewards = rewards.copy()  # the array is the env's
        for timeout in timeouts:
            rewards[timeout.env] += self._gamma * timeout.value
        return rewards

    def finish(self, critic: Critic, observations: Observations, dones: np.ndarray, states: LstmStates) -> th.Tensor:
        """Fill the buffer's advantages and returns, with its values in units of return. Gives the last values."""
        self._last = (map_arrays(np.array, observations), dones.copy(), states)
        return self._estimate(critic, self._buffer, self._scale)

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
    """The samples of one update, with their advantages and returns in the critic's units.

    :param scale: The scale that the critic has learnt so far
    """

    def __init__(
        self,
        buffer: RolloutBuffer,
        ends: RolloutEnds | None,
        scale: ReturnScale,
        settings: Settings,
        ranks: Ranks | None,
    ) -> None:
        self._recompute = settings.recompute_advantage
        if self._recompute == "gae" and ends is None:
            raise ValueError('recompute_advantage="gae" needs a rollout that this model has collected')
        self.scale = _scale_of(buffer.returns, ranks) if settings.standardize_returns else UNSCALED
        if self.scale != UNSCALED or scale != UNSCALED:
            # The model's own buffer stays in units of return, and as it was collected.
            buffer = copy.copy(buffer)
            buffer.observations = map_arrays(np.asarray, buffer.observations)  # a dict is flattened in place
            buffer.values = scale.to_values(buffer.values)
            buffer.returns = self.scale.to_values(buffer.returns)
            buffer.advantages = buffer.advantages / self.scale.std
        self._buffer, self._ends = buffer, ends
        self.samples, self.n_samples = samples_in(buffer), buffer.buffer_size * buffer.n_envs

    def refresh(self, learner: Learner, epoch: int) -> None:
        """Called before each epoch."""
        if self._recompute == "returns":
            returns = self._buffer.returns.ravel()
            learner.set_targets(returns - learner.current_values(), returns)
        elif self._recompute == "gae" and epoch and self._ends and self._ends.keeps_timeouts:
            learner.set_targets(*self._ends.estimate_again(learner, self._buffer, self.scale))


def _scale_of(returns: np.ndarray, ranks: Ranks | None) -> ReturnScale:
    own = (float(returns.mean(dtype=np.float64)), float(returns.var(dtype=np.float64)))
    means, variances = np.array(ranks.gather(own) if ranks else [own]).T
    return ReturnScale(float(means.mean()), math.sqrt(variances.mean() + means.var()) + _EPSILON)
