"""Gradients by autograd, and steps by the policy's own optimizer."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.optim.adam import adam

from sb3_ppo_variants.customisation import adam_customisation
from sb3_ppo_variants.engines.eager import evaluation
from sb3_ppo_variants.engines.eager.collector import TorchCritic
from sb3_ppo_variants.engines.eager.distributions import ActionDistribution
from sb3_ppo_variants.engines.eager.evaluation import FrozenPolicy, acting_mode
from sb3_ppo_variants.engines.eager.graphs import Replay
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches
from sb3_ppo_variants.engines.interface import MinibatchStats, Rates
from sb3_ppo_variants.objectives.loss import (
    ACTOR,
    ADVANTAGE_EPSILON,
    BOTH,
    CRITIC,
    OLD_POLICY,
    Batch,
    Comparison,
    Loss,
    Reference,
    Term,
)
from sb3_ppo_variants.policies.inspection import split_parameters

_MEANS = MinibatchStats._fields[:-1]
_NO_MODES = th.empty(0)


class TorchLearner:
    def __init__(self, policy: ActorCriticPolicy, minibatches: Minibatches, loss: Loss) -> None:
        self._policy, self._minibatches, self._loss = policy, minibatches, loss
        self._parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self._stepper = Stepper(policy.optimizer)
        self._references: dict[Reference, FrozenPolicy] = {}
        self.critic = TorchCritic(policy)
        # Once it has freed a block this large, glibc's malloc keeps the memory of a minibatch's gradients for the next,
        # instead of returning it to the system and faulting it in again. The block is never touched.
        np.empty(16 * 2**20, np.uint8)

    def record_reference(self, reference: Reference) -> None:
        needs_kl = any(term.needs_kl for term in self._loss.terms if term.reference is reference)
        self._references[reference] = FrozenPolicy(self._policy, self._minibatches, needs_kl)

    def minibatches(self) -> Iterator[Minibatch]:
        return self._minibatches.shuffled()

    def compute_gradients(self, minibatch: Minibatch, parts: int) -> None:
        total, self._means = self.loss_and_means(minibatch, parts)
        self._stepper.zero_grad()
        if total.requires_grad:  # a part may be frozen whole
            total.backward()

    def loss_and_means(self, minibatch: Minibatch, parts: int) -> tuple[th.Tensor, th.Tensor]:
        """The means are in ``MinibatchStats``' order, without the norm."""
        terms = [term for term in self._loss.terms if term.part & parts]
        # The references come first, since each call of the policy overwrites its distribution.
        outputs = {OLD_POLICY: (minibatch.old_log_prob, None)} | {
            reference: frozen.outputs(minibatch) for reference, frozen in self._references.items()
        }
        batch, distribution = self._forward(minibatch, terms)

        total = nothing = th.zeros_like(batch.log_probs)
        measured: dict[str, th.Tensor] = {}
        for term in terms:
            log_probs, references_distribution = outputs[term.reference]
            kl = _kl(term, references_distribution, distribution) if term.needs_kl else None
            loss, measures = term.evaluate(batch, Comparison(log_probs, kl))
            total = total.add(loss, alpha=term.weight)
            for name, values in measures.items():
                measured[name] = measured[name] + values if name in measured else values

        measured["loss"] = total
        with th.no_grad():
            rows = [measured.get(name, nothing) for name in _MEANS]
            means = th.stack([row if row.shape == total.shape else row.expand_as(total) for row in rows]).mean(1)
        return total.mean(), means

    def gradients(self, parts: int) -> list[th.Tensor]:
        return [parameter.grad for parameter in self._parameters_of(parts) if parameter.grad is not None]

    def read_stats(self, parts: int) -> MinibatchStats:
        self._gradients = self.gradients(parts) or [self._means.new_zeros(1)]
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(self._gradients)), dim=0, keepdim=True)
        return MinibatchStats._make(th.cat([self._means, norm]).tolist())

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        if gradient_scale < 1:
            th._foreach_mul_(self._gradients, gradient_scale)
        if parts == BOTH and rates is None:
            self._stepper.step()
        elif parts == BOTH and rates and rates.actor == rates.critic:
            self._stepper.step_part([], rates.actor)
        else:
            for part, rate in zip((ACTOR, CRITIC), rates or (None, None), strict=True):
                if parts & part:
                    self._stepper.step_part(self._parameters_of(BOTH ^ part), rate)

    def finish_steps(self) -> None:
        """Each step is done, or queued on the device, when ``apply_step`` returns."""

    def mean_kl(self, term: Term) -> float:
        kls = []
        with acting_mode(self._policy):
            for minibatch in self._minibatches.in_order():
                _, old = self._references[term.reference].outputs(minibatch)
                kls.append(_kl(term, old, evaluation.evaluate_with_distribution(self._policy, minibatch)[1]))
        return th.cat(kls).mean().item()

    def current_values(self) -> np.ndarray:
        with acting_mode(self._policy):
            values = [evaluation.evaluate(self._policy, minibatch)[0] for minibatch in self._minibatches.in_order()]
        return th.cat(values).flatten().cpu().numpy()

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._minibatches.set_targets(advantages, returns)

    def _forward(self, minibatch: Minibatch, terms: list[Term]) -> tuple[Batch, ActionDistribution]:
        """The distribution is None unless a term needs a KL."""
        policy, distribution, modes = self._policy, None, _NO_MODES
        needs_kl, needs_mode = any(term.needs_kl for term in terms), any(term.needs_mode for term in terms)
        if needs_kl or needs_mode:
            (values, log_probs, entropies), holder = evaluation.evaluate_with_holder(policy, minibatch)
            distribution = evaluation.distribution_in(holder, policy, minibatch) if needs_kl else None
            modes = evaluation.without_padding(holder.mode(), policy, minibatch) if needs_mode else modes
        else:
            values, log_probs, entropies = evaluation.evaluate(policy, minibatch)
        advantages = minibatch.advantages
        if self._loss.normalize_advantage and len(advantages) > 1:
            std, mean = th.std_mean(advantages)
            advantages = (advantages - mean) / (std + ADVANTAGE_EPSILON)
        # Without a closed form, -log p estimates the entropy.
        current = values.flatten(), log_probs, -log_probs if entropies is None else entropies, modes
        return Batch(policy, *minibatch[:4], minibatch.returns, advantages, *current), distribution

    def _parameters_of(self, parts: int) -> list[nn.Parameter]:
        return self._parameters if parts == BOTH else self._split[parts == CRITIC]

    @cached_property
    def _split(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return split_parameters(self._policy)


def _kl(term: Term, reference: ActionDistribution, current: ActionDistribution) -> th.Tensor:
    return current.kl_to(reference) if term.reverse_kl else reference.kl_to(current)


class GraphedLearner(TorchLearner):
    """Replays each minibatch's forward and backward pass as one CUDA graph.

    A graph holds the update's coefficients as constants, so each update captures its own.
    """

    def __init__(self, policy: ActorCriticPolicy, minibatches: Minibatches, loss: Loss) -> None:
        super().__init__(policy, minibatches, loss)
        self._policy.action_dist.distribution = None  # type: ignore[assignment]
        self._replays: dict[tuple[int, int], Replay] = {}

    def minibatches(self) -> Iterator[Any]:
        on_device = self._minibatches.observations_on_device is not None
        return self._minibatches.shuffled_rows() if on_device else super().minibatches()

    def compute_gradients(self, minibatch: Any, parts: int) -> None:
        if not isinstance(minibatch, th.Tensor):
            return super().compute_gradients(minibatch, parts)
        if (key := (len(minibatch), parts)) not in self._replays:
            self._replays[key] = Replay(partial(self._passes, parts), minibatch, minibatch.device)
        self._means, gradients = self._replays[key](minibatch)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _passes(self, parts: int, rows: th.Tensor) -> tuple[th.Tensor, list[Any]]:
        total, means = self.loss_and_means(self._minibatches.at_rows(rows), parts)
        found = th.autograd.grad(total, self._parameters, allow_unused=True) if total.requires_grad else ()
        # An autograd graph that lived on would tie the parameters to this stream.
        self._policy.action_dist.distribution = None  # type: ignore[assignment]
        gradients = [None if each is None else each.contiguous() for each in found]
        return means, gradients or [None] * len(self._parameters)


class Stepper:
    """Optimizer steps for one update, with less Python around them: for a small network, that is most of their cost.

    Plain Adam on the CPU runs as torch's fused kernel. Any other optimizer runs as it is.
    """

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._group = optimizer.param_groups[0]
        self._parameters: list[th.Tensor] = self._group["params"]
        self._plain = adam_customisation(optimizer) is None and all(
            p.is_cpu and p.dtype == th.float32 and _is_dense(p) for p in self._parameters
        )
        self._moments: dict[int, tuple[th.Tensor, th.Tensor, th.Tensor]] = {}

    def zero_grad(self) -> None:
        if not self._plain:
            return self._optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None

    def step_part(self, others: list[Any], rate: float | None) -> None:
        """Step all but ``others``. A gradient of zero would not stop Adam, but having none does."""
        groups = self._optimizer.param_groups
        gradients, rates = [parameter.grad for parameter in others], [group["lr"] for group in groups]
        for parameter in others:
            parameter.grad = None
        for group in groups if rate is not None else ():
            group["lr"] = rate
        try:
            self.step()
        finally:
            for parameter, gradient in zip(others, gradients, strict=True):
                parameter.grad = gradient
            for group, own_rate in zip(groups, rates, strict=True):
                group["lr"] = own_rate

    def step(self) -> None:
        parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not (self._plain and parameters and all(map(self._has_moments, parameters))):
            self._optimizer.step()
            return
        means, squares, step_counts = map(list, zip(*(self._moments[id(p)] for p in parameters), strict=True))
        group = self._group
        with th.no_grad():
            adam(
                parameters,
                [parameter.grad for parameter in parameters],  # type: ignore[misc]
                means,
                squares,
                [],
                step_counts,
                fused=True,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in _OPTIONS},
            )

    def _has_moments(self, parameter: th.Tensor) -> bool:
        """False until the optimizer's own first step has made them, in the parameter's own memory layout."""
        if id(parameter) not in self._moments:
            state = self._optimizer.state.get(parameter)
            if not state or any(state[key].stride() != parameter.stride() for key in ("exp_avg", "exp_avg_sq")):
                return False
            self._moments[id(parameter)] = state["exp_avg"], state["exp_avg_sq"], state["step"]
        return True


def _is_dense(tensor: th.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=th.channels_last)


_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
