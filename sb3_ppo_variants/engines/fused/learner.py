"""Gradients by an explicit backward pass, and Adam steps, in three kernel calls a minibatch."""

import math
from collections.abc import Iterator

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.critic import FusedCritic
from sb3_ppo_variants.engines.fused.features import check_indices, floats
from sb3_ppo_variants.engines.fused.kernels import adam, passes
from sb3_ppo_variants.engines.fused.mlp import MAX_FEATURES, FusedMlp
from sb3_ppo_variants.engines.interface import MinibatchStats, Rates
from sb3_ppo_variants.engines.parts import ACTOR, BOTH, CRITIC
from sb3_ppo_variants.envs.observations import take_rows
from sb3_ppo_variants.objectives.base import FormulaObjective
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, VALUE_FORMULAS
from sb3_ppo_variants.objectives.loss import Loss

_MAX_COEFFICIENTS = 2


class FusedLearner:
    def __init__(self, mlp: FusedMlp, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> None:
        self._mlp, self._buffer, self._loss, self._batch_size = mlp, buffer, loss, batch_size
        self._n_rows = n_rows = buffers.flatten(buffer)
        fits = n_rows * mlp.encoder.width <= MAX_FEATURES
        self._all_features = mlp.encode(buffer.observations, n_rows) if fits else None
        masks = getattr(buffer, "action_masks", None)
        self._masks = at.NO_ROWS if masks is None else floats(masks, (n_rows, sum(mlp.group_sizes)))
        columns = buffers.per_sample_columns(buffer)
        self._samples = np.concatenate([columns, columns[None, at.OLD_LOG_PROB]])
        self._actions = floats(buffer.actions, (n_rows, len(mlp.group_sizes)))
        if mlp.distribution != at.GAUSSIAN:
            check_indices("action", self._actions, mlp.group_sizes if mlp.distribution == at.CATEGORICAL else 2)
        self._set_reference(at.NO_ROWS, at.NO_ROWS)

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

    @property
    def critic(self) -> FusedCritic:
        return FusedCritic(self._mlp)

    def fix_reference(self) -> None:
        parameters, log_stds, self._samples[at.REFERENCE_LOG_PROB] = self._distributions()
        if self._loss.needs_kl:
            self._set_reference(parameters, log_stds)

    def minibatches(self) -> Iterator[np.ndarray]:
        return buffers.shuffled_batches(self._buffer, self._batch_size)

    def compute_gradients(self, minibatch: np.ndarray, parts: int) -> None:
        self._unapplied = parts, 1.0
        self._means = passes.compute_gradients(*self._arguments, *self._inputs(minibatch), parts)

    def gradients(self, parts: int) -> list[th.Tensor]:
        return self._storage.gradients_of(parts)

    def read_stats(self, parts: int) -> MinibatchStats:
        norm = math.sqrt(adam.squared_norm(*self._flat_gradients[parts]))
        return tuple.__new__(MinibatchStats, (*self._means, norm, 0.0))  # at half the cost of the class's constructor

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        self._unapplied = parts, gradient_scale
        adam.step(*self._adam, parts, gradient_scale, *(rates or self._rates))

    def mean_kl(self) -> float:
        kls, old, new = np.empty(self._n_rows, np.float32), self._reference, self._distributions()[:2]
        passes.kls(self._mlp.head, *(new + old if self._loss.objective.reverse_kl else old + new), kls)
        return float(kls.mean())

    def current_values(self) -> np.ndarray:
        return self._mlp.all_values(self._buffer.observations, self._n_rows)

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._samples[at.ADVANTAGE], self._samples[at.RETURN] = advantages, returns

    def publish_gradients(self) -> None:
        """Leave the last clipped gradients on the parameters. The steps scale them in passing, to save a write."""
        parts, scale = self._unapplied
        for gradients in self._flat_gradients[parts]:
            gradients *= scale
        self._storage.publish_gradients()

    def _inputs(self, minibatch: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        if self._all_features is not None:
            return self._all_features, minibatch, 0
        return self._mlp.encode(take_rows(self._buffer.observations, minibatch), len(minibatch)), minibatch, 1

    def _set_reference(self, parameters: np.ndarray, log_stds: np.ndarray) -> None:
        mlp = self._mlp
        self._reference = (parameters, log_stds)
        tables = (self._masks, self._samples, self._actions, parameters, log_stds)
        self._shared_arguments = (mlp.critic, *tables, _loss_vector(self._loss), mlp.storage.gradients)
        self._arguments = (*mlp.arrays, *self._shared_arguments)

    def _distributions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parameters, log standard deviations and log-probabilities for the whole rollout."""
        mlp, n_rows = self._mlp, self._n_rows
        parameters, log_probs = np.empty((n_rows, sum(mlp.group_sizes)), np.float32), np.empty(n_rows, np.float32)
        log_stds = np.empty((n_rows if mlp.uses_sde else 1, len(mlp.group_sizes)), np.float32)
        for rows, features in mlp.in_blocks(self._buffer.observations, n_rows):
            outputs = (parameters[rows], log_stds[rows] if mlp.uses_sde else log_stds, log_probs[rows])
            passes.distributions(*mlp.arrays, features, self._masks[rows], self._actions[rows], *outputs)
        return parameters, log_stds, log_probs


def _loss_vector(loss: Loss) -> np.ndarray:
    assert isinstance(loss.objective, FormulaObjective)
    formula, coefficients = loss.objective.formula()
    vector = np.zeros(at.COEFFICIENTS + _MAX_COEFFICIENTS)
    vector[at.POLICY_FORMULA] = POLICY_FORMULAS.index(formula)
    vector[at.VALUE_FORMULA] = VALUE_FORMULAS.index(loss.value_formula)
    vector[at.CLIP_RANGE] = loss.clip_range
    vector[at.CLIP_RANGE_VF] = loss.clip_range_vf
    vector[at.ENT_COEF] = loss.ent_coef
    vector[at.VF_COEF] = loss.vf_coef
    vector[at.NORMALIZE] = loss.normalize_advantage
    vector[at.REVERSE_KL] = loss.objective.reverse_kl
    vector[at.MOVED_REFERENCE] = loss.moved_reference
    vector[at.COEFFICIENTS : at.COEFFICIENTS + len(coefficients)] = coefficients
    return vector
