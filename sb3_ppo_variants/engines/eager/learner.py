"""Gradients by autograd, and steps by the policy's own optimizer."""

from collections.abc import Iterator

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.evaluation import evaluate, evaluate_with_distribution
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches
from sb3_ppo_variants.engines.eager.optimizer import Stepper
from sb3_ppo_variants.engines.eager.reference import ReferencePolicy, acting_mode, current_distribution
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.objectives.loss import ADVANTAGE_EPSILON, Loss


class TorchLearner:
    def __init__(self, policy: ActorCriticPolicy, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> None:
        self._policy = policy
        self._loss = loss
        self._parameters = list(policy.parameters())
        self._stepper = Stepper(policy.optimizer)
        self._minibatches = Minibatches(buffer, policy.device, batch_size)
        self._reference = ReferencePolicy(policy, self._minibatches) if loss.objective.needs_kl else None

    def minibatches(self) -> Iterator[Minibatch]:
        return self._minibatches.shuffled()

    def compute_gradients(self, minibatch: Minibatch) -> None:
        loss = self._loss
        values, log_prob, entropy, kl = self._evaluate(minibatch)
        advantages = minibatch.advantages
        if loss.normalize_advantage and len(advantages) > 1:
            std, mean = th.std_mean(advantages)
            advantages = (advantages - mean) / (std + ADVANTAGE_EPSILON)

        log_ratio = log_prob - minibatch.old_log_prob
        ratio = log_ratio.exp()
        policy_loss = loss.objective.loss(ratio, advantages, kl)
        if getattr(policy_loss, "shape", None) != ratio.shape:
            raise ValueError(
                f"{type(loss.objective).__name__}.loss must return one value a sample, a tensor of shape "
                f"{tuple(ratio.shape)}, got {getattr(policy_loss, 'shape', policy_loss)!r}"
            )
        value_loss, _ = loss.value_formula(values, minibatch.old_values, minibatch.returns, loss.clip_range_vf)
        # Without a closed form, -log p estimates the entropy.
        entropy_loss = log_prob if entropy is None else -entropy
        total = policy_loss.add(value_loss, alpha=loss.vf_coef).mean()
        if loss.ent_coef:
            total = total.add(entropy_loss.mean(), alpha=loss.ent_coef)
        self._stepper.zero_grad()
        total.backward()

        with th.no_grad():
            change = ratio - 1
            clipped = change.abs() > loss.clip_range
            value_clipped = (values - minibatch.old_values).abs() > loss.clip_range_vf
            per_sample = [policy_loss, value_loss, entropy_loss.expand_as(ratio), change - log_ratio]
            self._means = th.stack([*per_sample, clipped, value_clipped]).mean(1)

    def read_stats(self) -> MinibatchStats:
        self._gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = th.linalg.vector_norm(th.stack(th._foreach_norm(self._gradients)), dim=0, keepdim=True)
        return MinibatchStats(*th.cat([self._means, norm]).tolist())

    def apply_step(self, gradient_scale: float) -> None:
        if gradient_scale < 1:
            th._foreach_mul_(self._gradients, gradient_scale)
        self._stepper.step()

    def mean_kl(self) -> float:
        assert self._reference is not None
        kls = []
        with acting_mode(self._policy):
            for minibatch in self._minibatches.in_order():
                old = self._reference.distribution(minibatch)
                kls.append(old.kl_to(current_distribution(self._policy, minibatch)))
        return th.cat(kls).mean().item()

    def _evaluate(self, minibatch: Minibatch) -> tuple[th.Tensor, th.Tensor, th.Tensor | None, th.Tensor | None]:
        """Values, log-probabilities, entropies and KLs, one of each a sample."""
        if self._reference is None:
            values, log_prob, entropy = evaluate(self._policy, minibatch)
            return values.flatten(), log_prob, entropy, None
        old = self._reference.distribution(minibatch)
        (values, log_prob, entropy), new = evaluate_with_distribution(self._policy, minibatch)
        return values.flatten(), log_prob, entropy, old.kl_to(new)
