"""The old policy of an update, which supplies the left side of each KL."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.distributions import ActionDistribution, Other
from sb3_ppo_variants.engines.eager.evaluation import evaluate, evaluate_with_distribution
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches


class ReferencePolicy:
    """The policy as it stands when this is made, in evaluation mode, as it was while acting."""

    def __init__(self, policy: ActorCriticPolicy, minibatches: Minibatches, needs_kl: bool) -> None:
        self._policy, self._needs_kl = policy, needs_kl
        self._table = self._tabulate(minibatches) if minibatches.indexed else None
        # Weights are swapped in and out because a policy that has run cannot be deep-copied.
        self._live = list(chain(policy.parameters(), policy.buffers())) if self._table is None else []
        self._frozen = [tensor.detach().clone() for tensor in self._live]

    def outputs(self, minibatch: Minibatch) -> tuple[th.Tensor, ActionDistribution]:
        """The log-probabilities of the actions taken, and the distribution, or None if no KL is needed."""
        if self._table is not None:
            log_probs, table = self._table
            return log_probs[minibatch.rows], table and table._make(column[minibatch.rows] for column in table)
        self._swap_weights()
        try:
            with acting_mode(self._policy):
                return self._evaluate(minibatch)
        finally:
            self._swap_weights()

    def _evaluate(self, minibatch: Minibatch) -> tuple[th.Tensor, ActionDistribution]:
        if not self._needs_kl:
            return evaluate(self._policy, minibatch)[1], None
        (_, log_probs, _), distribution = evaluate_with_distribution(self._policy, minibatch)
        return log_probs, distribution

    def _tabulate(self, minibatches: Minibatches) -> tuple[th.Tensor, ActionDistribution] | None:
        """One pass over the rollout serves every epoch, if the distribution is plain tensors."""
        chunks = []
        with acting_mode(self._policy):
            for minibatch in minibatches.in_order():
                chunks.append(self._evaluate(minibatch))
                if isinstance(chunks[0][1], Other):
                    return None
        log_probs, parts = zip(*chunks, strict=True)
        return th.cat(log_probs), parts[0] and parts[0]._make(th.cat(column) for column in zip(*parts, strict=True))

    def _swap_weights(self) -> None:
        for index, tensor in enumerate(self._live):
            tensor.data, self._frozen[index] = self._frozen[index], tensor.data


@contextmanager
def acting_mode(policy: ActorCriticPolicy) -> Iterator[None]:
    """No dropout, no batch statistics and no gradients."""
    was_training = policy.training
    if was_training:
        policy.set_training_mode(False)
    try:
        with th.no_grad():
            yield
    finally:
        if was_training:
            policy.set_training_mode(True)
