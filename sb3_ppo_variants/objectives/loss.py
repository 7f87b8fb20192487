"""The loss of one update: a list of weighted terms, each averaged over the samples of a minibatch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.objectives.base import Objective, is_formula
from sb3_ppo_variants.objectives.formulas import ValueFormula

#: The parts of a policy that a term, a gradient or a step can cover, as bits.
ACTOR, CRITIC = 1, 2
BOTH = ACTOR | CRITIC

#: Added to the advantages' standard deviation, as in Stable-Baselines3.
ADVANTAGE_EPSILON = 1e-8


@dataclass(frozen=True)
class Batch:
    """What a term sees of a minibatch. Each tensor has a row a sample."""

    policy: ActorCriticPolicy
    observations: PyTorchObs  # as the buffer holds them, before the policy's preprocessing
    actions: th.Tensor
    old_values: th.Tensor
    old_log_probs: th.Tensor
    returns: th.Tensor
    advantages: th.Tensor  # normalised if the model normalises them
    # The rest come from the current weights, and carry their gradients.
    values: th.Tensor
    log_probs: th.Tensor
    entropies: th.Tensor
    mode_actions: th.Tensor  # the likeliest actions, such as a Gaussian's mean. Empty unless a term has needs_mode


@dataclass(frozen=True, eq=False)
class Reference:
    """A policy to measure against: the model's own as the update begins, but with these parameters replaced."""

    weights: Mapping[str, th.Tensor]

    @contextmanager
    def in_place_of(self, policy: ActorCriticPolicy) -> Iterator[None]:
        live = {name: policy.get_parameter(name).data for name in self.weights}
        own = {name: tensor.clone() for name, tensor in live.items()}
        try:
            for name, tensor in live.items():
                tensor.copy_(self.weights[name])
            yield
        finally:
            for name, tensor in live.items():
                tensor.copy_(own[name])


#: The policy that collected the samples.
OLD_POLICY = Reference({})


class Comparison(NamedTuple):
    """How the current policy stands to a term's reference, with a value for each sample."""

    log_probs: th.Tensor  # that the reference gives to the actions taken
    kl: th.Tensor | None  # if the term needs it


#: A loss before its weight, for each sample or for all at once, and what to add to fields of ``MinibatchStats``.
Evaluated = tuple[th.Tensor, dict[str, th.Tensor]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Term(ABC):
    """
    :param needs_kl: Whether to work out the exact KL(reference || current), which has a cost
    :param reverse_kl: Makes that KL(current || reference)
    """

    weight: float = 1.0
    reference: Reference = OLD_POLICY
    needs_kl: bool = False
    reverse_kl: bool = False
    #: The term is left out of a step in which this part does not learn.
    part: ClassVar[int] = ACTOR
    needs_mode: ClassVar[bool] = False

    @property
    def is_formula(self) -> bool:
        """Whether it runs no code of the user's, and so may be replayed as a CUDA graph."""
        return False

    @abstractmethod
    def evaluate(self, batch: Batch, reference: Comparison) -> Evaluated: ...


@dataclass(frozen=True, eq=False)
class PolicyTerm(Term):
    """The objective. ``clip_range`` only defines the clip fraction here."""

    objective: Objective
    clip_range: float

    @property
    def is_formula(self) -> bool:
        return is_formula(self.objective)

    def evaluate(self, batch: Batch, reference: Comparison) -> Evaluated:
        log_ratio = batch.log_probs - batch.old_log_probs
        ratio = acting_ratio = log_ratio.exp()
        advantages = batch.advantages
        if self.reference is not OLD_POLICY:  # the importance weight is split in two (Hilton et al. 2022)
            ratio = (batch.log_probs - reference.log_probs).exp()
            advantages = advantages * (reference.log_probs - batch.old_log_probs).exp()
        loss = self.objective.loss(ratio, advantages, reference.kl if self.objective.needs_kl else None)
        if getattr(loss, "shape", None) != ratio.shape:
            raise ValueError(
                f"{type(self.objective).__name__}.loss must return one value a sample, a tensor of shape "
                f"{tuple(ratio.shape)}, got {getattr(loss, 'shape', loss)!r}"
            )
        with th.no_grad():
            approx_kl, clipped = acting_ratio - 1 - log_ratio, (ratio - 1).abs() > self.clip_range
        measured = {"policy_loss": loss, "approx_kl": approx_kl, "clip_fraction": clipped}
        return loss, measured if reference.kl is None else measured | {"kl": reference.kl}


class EntropyTerm(Term):
    """Minus the entropy."""

    is_formula = True

    def evaluate(self, batch: Batch, reference: Comparison) -> Evaluated:
        loss = -(batch.entropies if self.weight else batch.entropies.detach())  # which spares a backward pass
        return loss, {"entropy_loss": loss}


@dataclass(frozen=True, eq=False)
class ValueTerm(Term):
    """The critic's error. ``clip_range`` is infinite without value clipping."""

    formula: ValueFormula
    clip_range: float
    part = CRITIC
    is_formula = True

    def evaluate(self, batch: Batch, reference: Comparison) -> Evaluated:
        loss, _ = self.formula(batch.values, batch.old_values, batch.returns, self.clip_range)
        clipped = (batch.values.detach() - batch.old_values).abs() > self.clip_range
        return loss, {"value_loss": loss, "value_clip_fraction": clipped}


class Loss(NamedTuple):
    terms: tuple[Term, ...]
    normalize_advantage: bool

    def references(self) -> list[Reference]:
        """Those that must be evaluated first. The samples hold the old policy's log-probabilities, but no more."""
        needed = (term.reference for term in self.terms if term.needs_kl or term.reference is not OLD_POLICY)
        return list(dict.fromkeys(needed))
