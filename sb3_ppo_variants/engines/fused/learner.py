"""Gradients by an explicit backward pass, and Adam steps, in three kernel calls a minibatch."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from operator import add
from typing import Any, cast

import numpy as np
import torch as th

from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.kernels import adam, passes
from sb3_ppo_variants.engines.fused.mlp import MAX_FEATURES, FusedCritic, FusedMlp, check_indices, floats
from sb3_ppo_variants.engines.fused.storage import FlatStorage
from sb3_ppo_variants.engines.interface import MinibatchStats, Rates
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.objectives.base import FormulaObjective
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, VALUE_FORMULAS
from sb3_ppo_variants.objectives.loss import (
    ACTOR,
    BOTH,
    CRITIC,
    OLD_POLICY,
    EntropyTerm,
    Loss,
    PolicyTerm,
    Reference,
    Term,
    ValueTerm,
)

_MAX_COEFFICIENTS = 2


class FusedLearner:
    """For a loss that has the three usual terms and no others."""

    def __init__(
        self, mlp: FusedMlp, table: SampleTable, loss: Loss, batch_size: int, generator: np.random.Generator
    ) -> None:
        self._mlp, self._table, self._loss = mlp, table, loss
        self._batch_size, self._generator = batch_size, generator
        self._n_rows = n_rows = len(table)
        fits = n_rows * mlp.encoder.width <= MAX_FEATURES
        self._all_features = mlp.encode(table.observations, n_rows) if fits else None
        masks = table.action_masks
        self._masks = at.NO_ROWS if masks is None else floats(masks, (n_rows, sum(mlp.group_sizes)))
        columns = floats(table.columns, (at.REFERENCE_LOG_PROB, n_rows))
        self._samples = np.concatenate([columns, columns[None, at.OLD_LOG_PROB]])
        self._actions = floats(table.actions, (n_rows, len(mlp.group_sizes)))
        if mlp.distribution != at.GAUSSIAN:
            check_indices("action", self._actions, mlp.group_sizes if mlp.distribution == at.CATEGORICAL else 2)

        assert isinstance(mlp.storage, FlatStorage)
        self._storage = flat = mlp.storage
        (group,) = mlp.policy.optimizer.param_groups
        self._rates = Rates(float(group["lr"]), float(group["lr"]))
        decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
        options = np.array([float(option) for option in (*group["betas"], group["eps"], *decays)])
        spans = flat.spans()
        self._adam = (flat.weights, flat.gradients, flat.means, flat.squares, flat.step_counts, spans, options)
        start, middle, stop = spans[0, at.START], spans[1, at.START], spans[1, at.STOP]
        actors, critics, nothing = flat.gradients[start:middle], flat.gradients[middle:stop], flat.gradients[:0]
        self._flat_gradients = {ACTOR: (actors, nothing), CRITIC: (nothing, critics), BOTH: (actors, critics)}
        self._unapplied = BOTH, 1.0
        self._set_reference(at.NO_ROWS, at.NO_ROWS)

    @property
    def critic(self) -> FusedCritic:
        return FusedCritic(self._mlp)

    def record_reference(self, reference: Reference) -> None:
        parameters, log_stds, self._samples[at.REFERENCE_LOG_PROB] = self._distributions()
        if self._loss.terms[0].needs_kl:
            self._set_reference(parameters, log_stds)

    def minibatches(self) -> Iterator[np.ndarray]:
        return self._table.shuffled(self._batch_size, self._generator)

    def compute_gradients(self, minibatch: np.ndarray, parts: int) -> None:
        self._unapplied = parts, 1.0
        self._means = passes.compute_gradients(*self._arguments, *self._inputs(minibatch), parts)

    def gradients(self, parts: int) -> list[th.Tensor]:
        return self._storage.gradients_of(parts)

    def read_stats(self, parts: int) -> MinibatchStats:
        norm = math.sqrt(adam.squared_norm(*self._flat_gradients[parts]))
        return tuple.__new__(MinibatchStats, (*self._means, 0.0, norm))  # at half the cost of the class's constructor

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        self._unapplied = parts, gradient_scale
        adam.step(*self._adam, parts, gradient_scale, *(rates or self._rates))

    def finish_steps(self) -> None:
        """On one thread, each step is done when ``apply_step`` returns."""

    def mean_kl(self, term: Term) -> float:
        kls, old, new = np.empty(self._n_rows, np.float32), self._reference, self._distributions()[:2]
        passes.kls(self._mlp.head, *(new + old if term.reverse_kl else old + new), kls)
        return float(kls.mean())

    def current_values(self) -> np.ndarray:
        return self._mlp.all_values(self._table.observations, self._n_rows)

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._samples[at.ADVANTAGE], self._samples[at.RETURN] = advantages, returns

    def publish_gradients(self) -> None:
        """Leave the last clipped gradients on the parameters. The steps scale them in passing, to save a write."""
        self.finish_steps()
        parts, scale = self._unapplied
        for gradients in self._flat_gradients[parts]:
            gradients *= scale
        self._storage.publish_gradients()

    def _inputs(self, minibatch: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        if self._all_features is not None:
            return self._all_features, minibatch, 0
        return self._mlp.encode(take_rows(self._table.observations, minibatch), len(minibatch)), minibatch, 1

    def _set_reference(self, parameters: np.ndarray, log_stds: np.ndarray) -> None:
        mlp = self._mlp
        self._reference = (parameters, log_stds)
        tables = (self._masks, self._samples, self._actions, parameters, log_stds)
        self._shared_arguments = (mlp.critic, *tables, _loss_vector(self._loss), self._storage.gradients)
        self._arguments = (*mlp.arrays, *self._shared_arguments)

    def _distributions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parameters, log standard deviations and log-probabilities for the whole rollout."""
        mlp, n_rows = self._mlp, self._n_rows
        parameters, log_probs = np.empty((n_rows, sum(mlp.group_sizes)), np.float32), np.empty(n_rows, np.float32)
        log_stds = np.empty((n_rows if mlp.uses_sde else 1, len(mlp.group_sizes)), np.float32)
        for rows, features in mlp.in_blocks(self._table.observations, n_rows):
            outputs = (parameters[rows], log_stds[rows] if mlp.uses_sde else log_stds, log_probs[rows])
            passes.distributions(*mlp.arrays, features, self._masks[rows], self._actions[rows], *outputs)
        return parameters, log_stds, log_probs


class PairedLearner(FusedLearner):
    """The same results from two threads. A helper does all of the critic's work, so each part stays in one cache.

    The critic's step is not waited for: the helper goes straight on to the next minibatch. Whatever else reads the
    critic calls ``finish_steps`` first.
    """

    def __init__(self, helper: Executor, *args: Any) -> None:
        super().__init__(*args)
        self._helper, self._helpers_arrays = helper, (*self._mlp.arrays[:-1], self._mlp.new_work())
        self._critics_step: Future | None = None
        self._squared_norm: float | None = None

    @property
    def critic(self) -> FusedCritic:
        self.finish_steps()
        return super().critic

    def compute_gradients(self, minibatch: np.ndarray, parts: int) -> None:
        if parts != BOTH:
            self.finish_steps()
            return super().compute_gradients(minibatch, parts)
        self._unapplied, inputs = (parts, 1.0), self._inputs(minibatch)
        critics = self._helper.submit(self._pass, self._helpers_arrays, inputs, CRITIC)
        *means, self._squared_norm = map(add, self._pass(self._mlp.arrays, inputs, ACTOR), critics.result())
        self._means = means

    def gradients(self, parts: int) -> list[th.Tensor]:
        self.finish_steps()
        return super().gradients(parts)

    def read_stats(self, parts: int) -> MinibatchStats:
        if parts != BOTH or self._squared_norm is None:
            return super().read_stats(parts)
        return MinibatchStats._make([*self._means, 0.0, math.sqrt(self._squared_norm)])

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        if parts == BOTH:
            self._critics_step = self._helper.submit(
                adam.step, *self._adam, CRITIC, gradient_scale, *(rates or self._rates)
            )
        super().apply_step(ACTOR if parts == BOTH else parts, gradient_scale, rates)
        self._unapplied = parts, gradient_scale

    def current_values(self) -> np.ndarray:
        self.finish_steps()
        return super().current_values()

    def _pass(self, arrays: tuple, inputs: tuple, part: int) -> tuple[float, ...]:
        means = passes.compute_gradients(*arrays, *self._shared_arguments, *inputs, part)
        return *means, adam.squared_norm(*self._flat_gradients[part])

    def finish_steps(self) -> None:
        """The caller may edit the gradients, so their norm is also forgotten."""
        if self._critics_step:
            self._critics_step.result()
        self._critics_step = self._squared_norm = None


def _loss_vector(loss: Loss) -> np.ndarray:
    policy, entropy, value = cast(tuple[PolicyTerm, EntropyTerm, ValueTerm], loss.terms)
    assert isinstance(policy.objective, FormulaObjective)
    formula, coefficients = policy.objective.formula()
    vector = np.zeros(at.COEFFICIENTS + _MAX_COEFFICIENTS)
    vector[at.POLICY_FORMULA] = POLICY_FORMULAS.index(formula)
    vector[at.VALUE_FORMULA] = VALUE_FORMULAS.index(value.formula)
    vector[at.CLIP_RANGE] = policy.clip_range
    vector[at.CLIP_RANGE_VF] = value.clip_range
    vector[at.ENT_COEF] = entropy.weight
    vector[at.VF_COEF] = value.weight
    vector[at.NORMALIZE] = loss.normalize_advantage
    vector[at.REVERSE_KL] = policy.reverse_kl
    vector[at.MOVED_REFERENCE] = policy.reference is not OLD_POLICY
    vector[at.COEFFICIENTS : at.COEFFICIENTS + len(coefficients)] = coefficients
    return vector
