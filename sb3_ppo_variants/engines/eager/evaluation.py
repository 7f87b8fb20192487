"""Evaluates a policy on a minibatch, with its masks and its sequences: as it is now, or as it once was."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.customisation import is_library_method
from sb3_ppo_variants.engines.eager.distributions import ActionDistribution, Other, describe, inner_distribution
from sb3_ppo_variants.engines.eager.minibatches import Minibatch, Minibatches
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.policies.recurrence import has_stock_sequence_code, processing_with

Evaluation = tuple[th.Tensor, th.Tensor, th.Tensor | None]  # values, log-probabilities and entropies


def evaluate(policy: Any, minibatch: Minibatch) -> Evaluation:
    observations, actions, sequences = minibatch.observations, minibatch.actions, minibatch.sequences
    masks = {} if minibatch.action_masks is None else {"action_masks": minibatch.action_masks}
    if sequences is None:
        return policy.evaluate_actions(observations, actions, **masks)
    if has_stock_sequence_code(policy, "evaluate_actions"):
        with processing_with(policy, sequences.run):
            return policy.evaluate_actions(observations, actions, sequences.lstm_states, None, **masks)
    # A custom policy gets padded sequences, as from sb3-contrib.
    places = sequences.padded.flatten()
    no_starts = th.zeros(len(places), device=places.device)
    evaluation = policy.evaluate_actions(
        take_rows(observations, places), actions[places], sequences.lstm_states, no_starts, **take_rows(masks, places)
    )
    values, log_probs, entropies = (None if output is None else output[sequences.real] for output in evaluation)
    return values, log_probs, entropies  # type: ignore[return-value]


def evaluate_with_distribution(
    policy: ActorCriticPolicy, minibatch: Minibatch
) -> tuple[Evaluation, ActionDistribution]:
    """The evaluation, and the very distribution that it used."""
    evaluation, holder = evaluate_with_holder(policy, minibatch)
    return evaluation, distribution_in(holder, policy, minibatch)


def evaluate_with_holder(policy: ActorCriticPolicy, minibatch: Minibatch) -> tuple[Evaluation, Any]:
    """The evaluation, and SB3's object around its distribution, which the policy's next call overwrites."""
    holder = getattr(policy, "action_dist", None)
    before = inner_distribution(holder)
    evaluation = evaluate(policy, minibatch)
    return evaluation, _ask_for_distribution(policy, minibatch) if inner_distribution(holder) is before else holder


def distribution_in(holder: Any, policy: ActorCriticPolicy, minibatch: Minibatch) -> ActionDistribution:
    distribution = describe(inner_distribution(holder))
    if not _is_padded(policy, minibatch):
        return distribution
    if isinstance(distribution, Other):
        raise ValueError("A recurrent policy with its own sequence code needs a standard distribution for the exact KL")
    return distribution._make(without_padding(column, policy, minibatch) for column in distribution)


def without_padding(rows: th.Tensor, policy: ActorCriticPolicy, minibatch: Minibatch) -> th.Tensor:
    return rows[minibatch.sequences.real] if minibatch.sequences and _is_padded(policy, minibatch) else rows


def _is_padded(policy: ActorCriticPolicy, minibatch: Minibatch) -> bool:
    return minibatch.sequences is not None and not has_stock_sequence_code(policy, "evaluate_actions")


def _ask_for_distribution(policy: Any, minibatch: Minibatch) -> Any:
    """A custom policy that builds its distributions elsewhere needs a second pass."""
    hidden = is_library_method(policy, "get_distribution") and not is_library_method(policy, "evaluate_actions")
    if hidden or minibatch.sequences:
        raise ValueError(
            f"The exact KL and auxiliary losses need the action distribution, but {type(policy).__name__}"
            ".evaluate_actions does not use "
            "self.action_dist. Override get_distribution to return the distribution that it does use, or, in a "
            "recurrent policy, build it with self.action_dist."
        )
    masks = () if minibatch.action_masks is None else (minibatch.action_masks,)
    return policy.get_distribution(minibatch.observations, *masks)


class FrozenPolicy:
    """The policy as it stands when this is made, in evaluation mode, as it is while acting."""

    def __init__(self, policy: ActorCriticPolicy, minibatches: Minibatches, needs_kl: bool) -> None:
        self._policy, self._needs_kl = policy, needs_kl
        self._table = self._tabulate(minibatches) if minibatches.table else None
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
