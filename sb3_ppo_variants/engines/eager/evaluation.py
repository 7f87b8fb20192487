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
    holder = getattr(policy, "action_dist", None)
    before = inner_distribution(holder)
    evaluation = evaluate(policy, minibatch)
    if (used := inner_distribution(holder)) is before:
        used = inner_distribution(_ask_for_distribution(policy, minibatch))
    distribution = describe(used)
    if minibatch.sequences and not has_stock_sequence_code(policy, "evaluate_actions"):
        if isinstance(distribution, Other):
            raise ValueError(
                "A recurrent policy with its own sequence code needs a standard distribution for the exact KL"
            )
        distribution = distribution._make(column[minibatch.sequences.real] for column in distribution)
    return evaluation, distribution


def _ask_for_distribution(policy: Any, minibatch: Minibatch) -> Any:
    """A custom policy that builds its distributions elsewhere needs a second pass."""
    hidden = is_library_method(policy, "get_distribution") and not is_library_method(policy, "evaluate_actions")
    if hidden or minibatch.sequences:
        raise ValueError(
            f"This objective needs the exact KL, but {type(policy).__name__}.evaluate_actions does not use "
            "self.action_dist. Override get_distribution to return the distribution that it does use, or, in a "
            "recurrent policy, build it with self.action_dist."
        )
    masks = () if minibatch.action_masks is None else (minibatch.action_masks,)
    return policy.get_distribution(minibatch.observations, *masks)
