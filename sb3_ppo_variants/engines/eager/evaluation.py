"""Calls a policy's ``evaluate_actions`` on a minibatch, with its masks and its sequences."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.distributions import ActionDistribution, Other, describe, inner_distribution
from sb3_ppo_variants.engines.eager.minibatches import Minibatch
from sb3_ppo_variants.engines.eager.sequences import has_stock_sequence_code, processing_with
from sb3_ppo_variants.engines.stock import is_library_method
from sb3_ppo_variants.envs.observations import take_rows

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
