"""Gradients by autograd, and steps by the policy's own optimizer."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ppo_variants.engines.eager import evaluation
from sb3_ppo_variants.engines.eager.batch import Batch
from sb3_ppo_variants.engines.eager.critic import TorchCritic
from sb3_ppo_variants.engines.eager.distributions import ActionDistribution
from sb3_ppo_variants.engines.eager.images import image_layout
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches
from sb3_ppo_variants.engines.eager.optimizer import Stepper
from sb3_ppo_variants.engines.eager.ownership import split_parameters
from sb3_ppo_variants.engines.eager.reference import ReferencePolicy, acting_mode
from sb3_ppo_variants.engines.interface import MinibatchStats, Rates
from sb3_ppo_variants.engines.parts import ACTOR, BOTH, CRITIC
from sb3_ppo_variants.objectives.loss import ADVANTAGE_EPSILON, Loss


class TorchLearner:
    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> None:
        self._policy = policy
        self._loss = loss
        self._parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self._stepper = Stepper(policy.optimizer)
        self._minibatches = Minibatches(buffer, policy.device, batch_size, image_layout(policy))
        self._reference: ReferencePolicy | None = None
        self.critic = TorchCritic(policy)

    def fix_reference(self) -> None:
        self._reference = ReferencePolicy(self._policy, self._minibatches, self._loss.needs_kl)

    def minibatches(self) -> Iterator[Minibatch]:
        return self._minibatches.shuffled()

    def compute_gradients(self, minibatch: Minibatch, parts: int) -> None:
        total, self._means = self.loss_and_means(minibatch, parts)
        self._stepper.zero_grad()
        if total.requires_grad:  # a part may be frozen whole
            total.backward()

    def loss_and_means(self, minibatch: Minibatch, parts: int) -> tuple[th.Tensor, th.Tensor]:
        """The means are in ``MinibatchStats``' order, without the norm."""
        loss, policy = self._loss, self._policy
        reference_log_prob, old = self._reference.outputs(minibatch) if self._reference else (None, None)
        if loss.needs_kl or loss.auxiliary:
            (values, log_prob, entropy), holder = evaluation.evaluate_with_holder(policy, minibatch)
        else:
            values, log_prob, entropy = evaluation.evaluate(policy, minibatch)
        values = values.flatten()
        advantages = weighted = minibatch.advantages
        if loss.normalize_advantage and len(advantages) > 1:
            std, mean = th.std_mean(advantages)
            advantages = weighted = (advantages - mean) / (std + ADVANTAGE_EPSILON)
        log_ratio = log_prob - minibatch.old_log_prob
        ratio = acting_ratio = log_ratio.exp()
        if loss.moved_reference and reference_log_prob is not None:
            ratio = (log_prob - reference_log_prob).exp()
            weighted = advantages * (reference_log_prob - minibatch.old_log_prob).exp()

        nothing = policy_loss = value_loss = entropy_loss = auxiliary = th.zeros_like(ratio)
        kl = self._kl(old, evaluation.distribution_in(holder, policy, minibatch)) if loss.needs_kl else nothing
        if parts & ACTOR:
            policy_loss = self._policy_loss(ratio, weighted, kl)
            # Without a closed form, -log p estimates the entropy.
            entropy_loss = (log_prob if entropy is None else -entropy).expand_as(ratio)
        if parts & CRITIC:
            value_loss, _ = loss.value_formula(values, minibatch.old_values, minibatch.returns, loss.clip_range_vf)
        total = policy_loss.add(value_loss, alpha=loss.vf_coef).mean()
        if loss.ent_coef:
            total = total.add(entropy_loss.mean(), alpha=loss.ent_coef)
        if loss.auxiliary and parts & ACTOR:
            modes = evaluation.without_padding(holder.mode(), policy, minibatch)
            batch = Batch(policy, *minibatch[:2], minibatch.returns, advantages, values, log_prob, modes)
            auxiliary = th.stack([term(batch) for term in loss.auxiliary]).sum()
            total = total + auxiliary

        with th.no_grad():
            clipped = (ratio - 1).abs() > loss.clip_range
            value_clipped = (values - minibatch.old_values).abs() > loss.clip_range_vf
            per_sample = [policy_loss, value_loss, entropy_loss, acting_ratio - 1 - log_ratio, clipped, value_clipped]
            return total, th.stack([*per_sample, kl, auxiliary.expand_as(ratio)]).mean(1)

    def gradients(self, parts: int) -> list[th.Tensor]:
        return [parameter.grad for parameter in self._parameters_of(parts) if parameter.grad is not None]

    def read_stats(self, parts: int) -> MinibatchStats:
        self._gradients = self.gradients(parts) or [self._means.new_zeros(1)]
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(self._gradients)), dim=0, keepdim=True)
        *means, auxiliary_loss, gradient_norm = th.cat([self._means, norm]).tolist()
        return MinibatchStats._make([*means, gradient_norm, auxiliary_loss])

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

    def mean_kl(self) -> float:
        assert self._reference is not None
        kls = []
        with acting_mode(self._policy):
            for minibatch in self._minibatches.in_order():
                _, old = self._reference.outputs(minibatch)
                kls.append(self._kl(old, evaluation.evaluate_with_distribution(self._policy, minibatch)[1]))
        return th.cat(kls).mean().item()

    def current_values(self) -> np.ndarray:
        with acting_mode(self._policy):
            values = [evaluation.evaluate(self._policy, minibatch)[0] for minibatch in self._minibatches.in_order()]
        return th.cat(values).flatten().cpu().numpy()

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._minibatches.set_targets(advantages, returns)

    def _kl(self, old: ActionDistribution, new: ActionDistribution) -> th.Tensor:
        return new.kl_to(old) if self._loss.objective.reverse_kl else old.kl_to(new)

    def _policy_loss(self, ratio: th.Tensor, advantages: th.Tensor, kl: th.Tensor) -> th.Tensor:
        objective = self._loss.objective
        policy_loss = objective.loss(ratio, advantages, kl if objective.needs_kl else None)
        if getattr(policy_loss, "shape", None) != ratio.shape:
            raise ValueError(
                f"{type(objective).__name__}.loss must return one value a sample, a tensor of shape "
                f"{tuple(ratio.shape)}, got {getattr(policy_loss, 'shape', policy_loss)!r}"
            )
        return policy_loss

    def _parameters_of(self, parts: int) -> list[nn.Parameter]:
        return self._parameters if parts == BOTH else self._split[parts == CRITIC]

    @cached_property
    def _split(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        return split_parameters(self._policy)
