"""The update loop: epochs, early stopping, the finiteness check, gradient clipping and the step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.engines.interface import Engine, Learner, MinibatchStats, Rates
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.objectives.loss import ACTOR, BOTH, CRITIC, Loss, Term
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.settings import Settings
from sb3_ppo_variants.training.team import GradientExchange

# Both as in Stable-Baselines3 and torch.
_TARGET_KL_MARGIN = 1.5
_NORM_EPSILON = 1e-6


class UpdatePlan(NamedTuple):
    """All that one update goes by, with every schedule evaluated."""

    settings: Settings
    loss: Loss
    batch_size: int
    actor_rate: float  # which the optimizer holds already
    critic_rate: float | None  # None follows the actor's
    extensions: Sequence[Extension]
    exchange: GradientExchange | None  # None for a process on its own
    before_epoch: Callable[[Learner, int], None]  # which may give the learner new targets
    timestep: int  # for error messages


@dataclass
class UpdateReport:
    actor_epochs: list[list[MinibatchStats]] = field(default_factory=list)  # including one that was cut short
    critic_steps: list[MinibatchStats] = field(default_factory=list)
    stopped_at_kl: float | None = None
    kls: dict[Term, float] = field(default_factory=dict)  # over all samples, under the final weights

    def logs(self) -> dict[str, float]:
        """Means over the minibatches, under SB3's names."""
        actor, critic = _means([stats for epoch in self.actor_epochs for stats in epoch]), _means(self.critic_steps)
        return {
            "entropy_loss": actor.entropy_loss,
            "policy_gradient_loss": actor.policy_loss,
            "value_loss": critic.value_loss,
            "approx_kl": _means(self.actor_epochs[-1]).approx_kl,
            "clip_fraction": actor.clip_fraction,
            "loss": self.actor_epochs[-1][-1].loss,
            "value_clip_fraction": critic.value_clip_fraction,
            "auxiliary_loss": actor.auxiliary_loss,
        }


def run_update(
    engine: Engine, policy: ActorCriticPolicy, samples: SampleTable | RolloutBuffer, plan: UpdatePlan
) -> UpdateReport:
    report, exchange = UpdateReport(), plan.exchange
    with engine.learning(samples, plan.loss, plan.batch_size, plan.settings.n_epochs) as learner:
        for reference in plan.loss.references():
            with reference.in_place_of(policy):
                learner.record_reference(reference)
        if exchange:
            exchange.around_epochs(partial(_run_epochs, learner, plan, report), policy)
        else:
            _run_epochs(learner, plan, report)
        report.kls = {term: learner.mean_kl(term) for term in plan.loss.terms if term.needs_kl}

    if exchange and report.kls:
        report.kls = dict(zip(report.kls, exchange.ranks.average(numbers=[*report.kls.values()]), strict=True))
    for kl in report.kls.values():
        if not math.isfinite(kl):
            raise NonFiniteError("KL", plan.timestep, f"it is {kl} after the update; lower learning_rate")
    return report


def _run_epochs(learner: Learner, plan: UpdatePlan, report: UpdateReport) -> None:
    epoch = 0
    while _learning_parts(plan.settings, epoch, report):
        plan.before_epoch(learner, epoch)
        _run_epoch(learner, plan, epoch, report)
        epoch += 1
    learner.finish_steps()


def _run_epoch(learner: Learner, plan: UpdatePlan, epoch: int, report: UpdateReport) -> None:
    settings, parts = plan.settings, _learning_parts(plan.settings, epoch, report)
    kl_limit = _TARGET_KL_MARGIN * (settings.target_kl or math.inf)
    max_norm = settings.max_grad_norm or math.inf
    rates = None if plan.critic_rate is None else Rates(plan.actor_rate, plan.critic_rate)
    read_stats = partial(plan.exchange.agree, learner) if plan.exchange else learner.read_stats
    actor_steps: list[MinibatchStats] = []
    if parts & ACTOR:
        report.actor_epochs.append(actor_steps)

    for minibatch in learner.minibatches():
        learner.compute_gradients(minibatch, parts)
        stats = read_stats(parts)
        if parts & CRITIC:
            report.critic_steps.append(stats)
        if parts & ACTOR:
            actor_steps.append(stats)

        # The actor takes no step after an early stop, so that can end an update whose ratios have overflowed.
        if stats.approx_kl > kl_limit:
            report.stopped_at_kl = stats.approx_kl
            if not (parts := _learning_parts(settings, epoch, report)):
                return
            stats = read_stats(parts)._replace(loss=stats.value_loss)
        if not math.isfinite(stats.loss + stats.gradient_norm):
            _check_finite(stats, plan.timestep)

        norm = stats.gradient_norm + _NORM_EPSILON
        scale = max_norm / norm if norm > max_norm else 1.0
        if plan.extensions:
            _step_with_extensions(learner, plan, parts, scale, stats)
        else:
            learner.apply_step(parts, scale, rates)


def _learning_parts(settings: Settings, epoch: int, report: UpdateReport) -> int:
    """Without epochs of its own, the critic stops when the actor does."""
    actor = epoch < settings.n_epochs and report.stopped_at_kl is None
    if settings.critic_epochs is None:
        return BOTH * actor
    return ACTOR * actor | CRITIC * (epoch < settings.critic_epochs)


def _step_with_extensions(learner: Learner, plan: UpdatePlan, parts: int, scale: float, stats: MinibatchStats) -> None:
    extensions, rate = plan.extensions, plan.actor_rate
    for extension in extensions:
        rate = extension.actor_rate(rate, stats if parts & ACTOR else None)
    if parts & ACTOR:  # with which the extensions' own networks step
        if not math.isfinite(norm := sum(extension.clip_gradients() for extension in extensions)):
            raise NonFiniteError("gradient", plan.timestep, f"that of an auxiliary network has the norm {norm}")
        for extension in extensions:
            extension.step(rate)

    if editors := [extension for extension in extensions if extension.edits_gradients]:
        gradients = learner.gradients(parts)
        th._foreach_mul_(gradients, scale)
        scale = 1.0
        for extension in editors:
            extension.edit_gradients(gradients)

    rates = Rates(rate, rate if plan.critic_rate is None else plan.critic_rate)
    learner.apply_step(parts, scale, None if rate == plan.actor_rate and plan.critic_rate is None else rates)


def _check_finite(stats: MinibatchStats, timestep: int) -> None:
    if not math.isfinite(stats.loss):
        parts = f"policy {stats.policy_loss:g}, value {stats.value_loss:g}, entropy {stats.entropy_loss:g}"
        raise NonFiniteError("loss", timestep, f"its parts are {parts}; {_likely_cause(stats)}")
    if not math.isfinite(stats.gradient_norm):
        raise NonFiniteError("gradient", timestep, f"its norm is {stats.gradient_norm}; {_likely_cause(stats)}")


def _likely_cause(stats: MinibatchStats) -> str:
    if stats.approx_kl > 1e6:
        return "the probability ratio overflowed, so lower learning_rate or n_epochs, or set target_kl"
    return "lower learning_rate, or normalise observations and rewards"


def _means(rows: list[MinibatchStats]) -> MinibatchStats:
    return MinibatchStats._make([sum(column) / len(rows) for column in zip(*rows, strict=True)])
