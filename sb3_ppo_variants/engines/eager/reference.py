"""The old policy of an update, which supplies the left side of each KL."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.distributions import ActionDistribution, Other
from sb3_ppo_variants.engines.eager.evaluation import evaluate_with_distribution
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches


class ReferencePolicy:
    """The policy as it stands when this is made, in evaluation mode, as it was while acting."""

    def __init__(self, policy: ActorCriticPolicy, minibatches: Minibatches) -> None:
        self._policy = policy
        self._table = self._tabulate(minibatches) if minibatches.indexed else None
        # Weights are swapped in and out because a policy that has run cannot be deep-copied.
        self._live = list(chain(policy.parameters(), policy.buffers())) if self._table is None else []
        self._frozen = [tensor.detach().clone() for tensor in self._live]

    def distribution(self, minibatch: Minibatch) -> ActionDistribution:
        if self._table is not None:
            return self._table._make(column[minibatch.rows] for column in self._table)
        self._swap_weights()
        try:
            with acting_mode(self._policy):
                return current_distribution(self._policy, minibatch)
        finally:
            self._swap_weights()

    def _tabulate(self, minibatches: Minibatches) -> ActionDistribution | None:
        """One pass over the rollout serves every epoch, if the distribution is plain tensors."""
        chunks = []
        with acting_mode(self._policy):
            for minibatch in minibatches.in_order():
                chunks.append(current_distribution(self._policy, minibatch))
                if isinstance(chunks[0], Other):
                    return None
        return chunks[0]._make(th.cat(column) for column in zip(*chunks, strict=True))

    def _swap_weights(self) -> None:
        for index, tensor in enumerate(self._live):
            tensor.data, self._frozen[index] = self._frozen[index], tensor.data


def current_distribution(policy: ActorCriticPolicy, minibatch: Minibatch) -> ActionDistribution:
    return evaluate_with_distribution(policy, minibatch)[1]


@contextmanager
def acting_mode(policy: ActorCriticPolicy) -> Iterator[None]:
    """No dropout, no batch statistics and no gradients."""
    was_training = policy.training
    policy.set_training_mode(False)
    try:
        with th.no_grad():
            yield
    finally:
        policy.set_training_mode(was_training)
