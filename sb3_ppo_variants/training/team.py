"""Keeps one model in step with its twins on other ranks: as ``learn`` starts, after rollouts, and in updates."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.interface import Learner, MinibatchStats
from sb3_ppo_variants.envs import normalizer
from sb3_ppo_variants.objectives.loss import ACTOR
from sb3_ppo_variants.training.extensions.base import Extension, trainable
from sb3_ppo_variants.training.ranks import Ranks
from sb3_ppo_variants.training.rollout import Model


class Team:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        #: Whether the ranks have begun from the same weights.
        self.started = False
        #: Whether this rank's envs and actions have seeds that differ from the others'.
        self.seeded_apart = False
        self._agreed_statistics: list[normalizer.State] = []

    def __deepcopy__(self, memo: dict[int, object]) -> "Team":
        return Team(self.ranks)

    def check_alike(self, model: Model, values: dict[str, Any]) -> None:
        """Ranks that differ in any of these would send each other messages that do not fit."""
        first, *others = self.ranks.gather(
            {
                **values,
                "n_envs": model.n_envs,
                "number of normalisers": len(normalizer.normalizers_in(model.env)),
                "shapes of the weights": [tuple(parameter.shape) for parameter in model.policy.parameters()],
            }
        )
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if first[name] != other[name]):
                raise ValueError(
                    f"Ranks must agree on {name}, but rank 0 has {first[name]} and rank {rank} {other[name]}"
                )

    def start(self, model: Model, state: dict[str, Any], keep_weights: bool) -> dict[str, Any]:
        """Give the model rank 0's weights, step count and normaliser. Returns rank 0's ``state``."""

        def pack() -> bytes:
            parameters = io.BytesIO()
            th.save(model.get_parameters(), parameters)  # which, unlike a pickle, can be loaded onto another device
            return cloudpickle.dumps((state, parameters.getvalue(), model.num_timesteps, _statistics(model)))

        state, parameters, model.num_timesteps, self._agreed_statistics = cloudpickle.loads(self.ranks.from_first(pack))
        if self.ranks.rank and not keep_weights:
            model.set_parameters(th.load(io.BytesIO(parameters), model.device, weights_only=True))
        self._set_statistics(model)
        self.started = True
        return state

    def collect(self, model: Model, collect: Callable[[], bool]) -> bool:
        """A rollout on every rank. If one is stopped or fails, so are all, once the others have finished theirs."""
        start = model.num_timesteps

        def own_part() -> tuple[bool, int, list[normalizer.State]]:
            completed = collect()
            return completed, (model.num_timesteps - start) // self.ranks.size, _statistics(model)

        completed, steps, statistics = zip(*self.ranks.each(own_part), strict=True)
        model.num_timesteps = start + sum(steps)
        self._agreed_statistics = [
            normalizer.pooled(agreed, [each[index] for each in statistics])
            for index, agreed in enumerate(self._agreed_statistics)
        ]
        self._set_statistics(model)
        return all(completed)

    def _set_statistics(self, model: Model) -> None:
        for wrapper, state in zip(normalizer.normalizers_in(model.env), self._agreed_statistics, strict=True):
            normalizer.set_statistics(wrapper, state)


def _statistics(model: Model) -> list[normalizer.State]:
    return [normalizer.state_of(wrapper) for wrapper in normalizer.normalizers_in(model.env)]


def weight_share(extensions: Sequence[Extension]) -> float | None:
    """How far ranks that step alone move towards their average weights. None if they average their gradients."""
    return next((each.weight_share for each in extensions if each.weight_share is not None), None)


class GradientExchange:
    """What ranks tell each other during one update.

    :param kl_decides: Whether a minibatch's KL decides anything, which ranks that step alone must still agree on
    """

    def __init__(self, ranks: Ranks, extensions: Sequence[Extension], kl_decides: bool) -> None:
        self.ranks, self._extensions = ranks, extensions
        self._weight_share = weight_share(extensions)
        self._in_step = self._weight_share is None or kl_decides

    def agree(self, learner: Learner, parts: int) -> MinibatchStats:
        """The minibatch's statistics over all ranks. A NaN on one reaches all, along with the gradients."""
        own = learner.read_stats(parts)
        if not self._in_step:
            return own
        if self._weight_share is not None:
            stats = MinibatchStats._make(self.ranks.average(numbers=own))
            return stats._replace(gradient_norm=own.gradient_norm) if math.isfinite(stats.gradient_norm) else stats
        auxiliary = [p.grad for p in self._extensions_parameters() if p.grad is not None] if parts & ACTOR else []
        stats = MinibatchStats._make(self.ranks.average(learner.gradients(parts) + auxiliary, own))
        return stats._replace(gradient_norm=learner.read_stats(parts).gradient_norm)

    def around_epochs(self, run: Callable[[], None], policy: ActorCriticPolicy) -> None:
        if self._in_step:
            run()
        else:
            self.ranks.each(run)
        # Such as batch norm's statistics, which no gradient keeps together.
        tensors = [buffer for buffer in policy.buffers() if buffer.is_floating_point()]
        if self._weight_share is not None:
            tensors += [*trainable(policy).values(), *self._extensions_parameters()]
        if tensors:
            self.ranks.average(tensors, share=self._weight_share or 1.0)

    def _extensions_parameters(self) -> list[th.Tensor]:
        return [parameter for extension in self._extensions for parameter in extension.parameters()]
