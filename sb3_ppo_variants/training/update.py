"""The update loop: epochs, early stopping, gradient exchange and clipping, the finiteness check and the statistics."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch as th

from sb3_ppo_variants.engines.interface import Engine, Learner, MinibatchStats, Rates
from sb3_ppo_variants.engines.parts import ACTOR, BOTH, CRITIC
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.objectives.loss import Loss
from sb3_ppo_variants.training.exchange import Exchange
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.finite import check_minibatch
from sb3_ppo_variants.training.ranks import Ranks
from sb3_ppo_variants.training.returns import Targets

# Both as in Stable-Baselines3 and torch.
_TARGET_KL_MARGIN = 1.5
_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class UpdateSettings:
    loss: Loss
    n_epochs: int
    batch_size: int
    max_grad_norm: float
    target_kl: float | None
    learning_rate: float  # which the optimizer holds already
    critic_learning_rate: float | None
    critic_epochs: int | None  # None ties the critic to the actor, in its early stop too
    extensions: Sequence[Extension]


@dataclass(frozen=True)
class UpdateReport:
    means: MinibatchStats  # over all minibatches
    last_epoch_approx_kl: float
    last_loss: float
    n_epochs: int  # the actor's, including one that was cut short
    stopped_at_kl: float | None
    kl: float | None  # exact, under the final weights


def run_update(
    engine: Engine, policy: Any, targets: Targets, settings: UpdateSettings, ranks: Ranks | None, timestep: int
) -> UpdateReport:
    loss = settings.loss
    watches_kl = settings.target_kl is not None or any(extension.needs_kl for extension in settings.extensions)
    exchange = Exchange(ranks, settings.extensions, watches_kl) if ranks else None
    with engine.learning(targets.buffer, loss, settings.batch_size, settings.n_epochs) as learner:
        if loss.needs_kl or loss.moved_reference:
            with ExitStack() as stack:
                for extension in settings.extensions:
                    stack.enter_context(extension.reference_weights(policy))
                learner.fix_reference()
        epochs = _Epochs(learner, targets, settings, exchange, timestep)
        if exchange:
            exchange.around_epochs(epochs.run, policy)
        else:
            epochs.run()
        kl = learner.mean_kl() if loss.needs_kl else None

    if kl is not None and ranks:
        (kl,) = ranks.average(numbers=[kl])
    if kl is not None and not math.isfinite(kl):
        raise NonFiniteError("KL", timestep, f"it is {kl} after the update; lower learning_rate")
    loss.objective.after_update(kl if loss.objective.needs_kl else None)
    for extension in settings.extensions:
        extension.after_update(policy)
    return epochs.report(kl)


class _Epochs:
    def __init__(
        self, learner: Learner, targets: Targets, settings: UpdateSettings, exchange: Exchange | None, timestep: int
    ) -> None:
        self._learner, self._targets, self._settings = learner, targets, settings
        self._exchange, self._timestep = exchange, timestep
        self._auxiliary = [each for each in settings.extensions if isinstance(each, AuxiliaryLoss)]
        self._actor_epochs: list[list[MinibatchStats]] = []
        self._critic_stats: list[MinibatchStats] = []
        self._stopped_at_kl: float | None = None
        self._actor_rate = settings.learning_rate

    def run(self) -> None:
        learner, settings, exchange, critic_stats = self._learner, self._settings, self._exchange, self._critic_stats
        loss, max_norm = settings.loss, settings.max_grad_norm
        kl_limit = math.inf if settings.target_kl is None else _TARGET_KL_MARGIN * settings.target_kl
        rates = self._rates(settings.learning_rate) if settings.critic_learning_rate is not None else None
        epoch = 0
        while parts := self._parts_in(epoch):
            self._targets.refresh(learner, epoch)
            actor_stats: list[MinibatchStats] = []
            if parts & ACTOR:
                self._actor_epochs.append(actor_stats)
            for minibatch in learner.minibatches():
                learner.compute_gradients(minibatch, parts)
                stats = exchange.agree(learner, parts) if exchange else learner.read_stats(parts)
                total = stats.policy_loss + loss.ent_coef * stats.entropy_loss + loss.vf_coef * stats.value_loss
                if parts & CRITIC:
                    critic_stats.append(stats)
                if parts & ACTOR:
                    actor_stats.append(stats)
                    self._last_loss = total = total + stats.auxiliary_loss
                    # No step of the actor follows an early stop, so it can end an update whose ratios have overflowed.
                    if stats.approx_kl > kl_limit:
                        self._stopped_at_kl = stats.approx_kl
                        if not (parts := self._parts_in(epoch)):
                            break
                        stats = exchange.agree(learner, parts) if exchange else learner.read_stats(parts)
                        total = stats.value_loss
                if not math.isfinite(total + stats.gradient_norm):
                    check_minibatch(total, stats, self._timestep)
                norm = stats.gradient_norm + _NORM_EPSILON
                scale = max_norm / norm if norm > max_norm else 1.0
                if settings.extensions:
                    self._extended_step(parts, scale, stats)
                else:
                    learner.apply_step(parts, scale, rates)
            epoch += 1

    def report(self, kl: float | None) -> UpdateReport:
        actors, critics = _means([stats for epoch in self._actor_epochs for stats in epoch]), _means(self._critic_stats)
        return UpdateReport(
            means=actors._replace(value_loss=critics.value_loss, value_clip_fraction=critics.value_clip_fraction),
            last_epoch_approx_kl=_means(self._actor_epochs[-1]).approx_kl,
            last_loss=self._last_loss,
            n_epochs=len(self._actor_epochs),
            stopped_at_kl=self._stopped_at_kl,
            kl=kl,
        )

    def _parts_in(self, epoch: int) -> int:
        actor = epoch < self._settings.n_epochs and self._stopped_at_kl is None
        if self._settings.critic_epochs is None:
            return BOTH * actor
        return ACTOR * actor | CRITIC * (epoch < self._settings.critic_epochs)

    def _rates(self, actor_rate: float) -> Rates:
        critic_rate = self._settings.critic_learning_rate
        return Rates(actor_rate, actor_rate if critic_rate is None else critic_rate)

    def _extended_step(self, parts: int, scale: float, stats: MinibatchStats) -> None:
        settings = self._settings
        if parts & ACTOR:
            if not math.isfinite(norm := sum(each.clip_gradients() for each in self._auxiliary)):
                raise NonFiniteError("gradient", self._timestep, f"that of an auxiliary network has the norm {norm}")
            self._actor_rate = settings.learning_rate
            for extension in settings.extensions:
                self._actor_rate = extension.actor_rate(self._actor_rate, stats)
            for each in self._auxiliary:
                each.step(self._actor_rate)
        if editors := [extension for extension in settings.extensions if extension.edits_gradients]:
            gradients = self._learner.gradients(parts)
            th._foreach_mul_(gradients, scale)
            scale = 1.0
            for extension in editors:
                extension.edit_gradients(gradients)
        own_rates = self._actor_rate != settings.learning_rate or settings.critic_learning_rate is not None
        self._learner.apply_step(parts, scale, self._rates(self._actor_rate) if own_rates else None)


def _means(rows: list[MinibatchStats]) -> MinibatchStats:
    return MinibatchStats._make(sum(column) / len(rows) for column in zip(*rows, strict=True))
