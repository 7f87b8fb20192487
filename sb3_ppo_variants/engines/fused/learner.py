"""Gradients by an explicit backward pass, and Adam steps, in three kernel calls a minibatch."""

from collections.abc import Iterator

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused.features import check_indices
from sb3_ppo_variants.engines.fused.kernels import adam, passes
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.objectives.base import FormulaObjective
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS, VALUE_FORMULAS
from sb3_ppo_variants.objectives.loss import Loss


class FusedLearner:
    def __init__(
        self, mlp: FusedMlp, optimizer: th.optim.Optimizer, buffer: RolloutBuffer, loss: Loss, batch_size: int
    ) -> None:
        self._mlp = mlp
        self._storage = mlp.storage
        self._batch_size = batch_size
        self._n_rows = buffers.flatten(buffer)
        self._buffer = buffer
        self._all_masks = getattr(buffer, "action_masks", None)
        if self._all_masks is not None:
            self._all_masks = np.asarray(self._all_masks, np.float32).reshape(self._n_rows, sum(mlp.group_sizes))
        self._samples = buffers.per_sample_columns(buffer)
        self._actions = np.array(buffer.actions, np.float32, order="C").reshape(self._n_rows, len(mlp.group_sizes))
        if mlp.distribution != at.GAUSSIAN:
            check_indices("action", self._actions, mlp.group_sizes if mlp.distribution == at.CATEGORICAL else 2)
        self._loss = _loss_vector(loss)
        self._adam_options = _adam_options(optimizer)
        self._unapplied_scale = 1.0

        needs_kl = loss.objective.needs_kl
        self._old_parameters = self._distribution_parameters() if needs_kl else np.empty((0, 0), np.float32)
        self._old_log_std = mlp.log_std.copy()

    def minibatches(self) -> Iterator[np.ndarray]:
        return buffers.shuffled_batches(self._buffer, self._batch_size)

    def compute_gradients(self, minibatch: np.ndarray) -> None:
        self._unapplied_scale = 1.0
        self._means = passes.compute_gradients(
            *self._mlp.arrays,
            self._features(minibatch),
            self._masks(minibatch),
            minibatch,
            self._samples,
            self._actions,
            self._old_parameters,
            self._old_log_std,
            self._loss,
            self._storage.gradients,
        )

    def read_stats(self) -> MinibatchStats:
        return MinibatchStats(*self._means, adam.norm(self._storage.gradients))

    def apply_step(self, gradient_scale: float) -> None:
        flat = self._storage
        self._unapplied_scale = gradient_scale
        adam.step(
            flat.weights, flat.gradients, flat.means, flat.squares, flat.step_counts, gradient_scale, self._adam_options
        )

    def mean_kl(self) -> float:
        mlp, kls = self._mlp, np.empty(self._n_rows, np.float32)
        new = self._distribution_parameters()
        passes.kls(mlp.head, self._old_parameters, self._old_log_std, new, mlp.log_std, kls)
        return float(kls.mean())

    def publish_gradients(self) -> None:
        """Leave the last clipped gradients on the parameters. The steps scale them in passing, to save a write."""
        self._storage.gradients *= self._unapplied_scale
        self._storage.publish_gradients()

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return self._mlp.encode(self._buffer.observations.take(rows, 0), len(rows))

    def _masks(self, rows: np.ndarray) -> np.ndarray:
        return at.NO_MASKS if self._all_masks is None else self._all_masks.take(rows, 0)

    def _distribution_parameters(self) -> np.ndarray:
        batches = buffers.in_batches(np.arange(self._n_rows), self._batch_size)
        return np.concatenate(
            [self._mlp.distribution_parameters(self._features(rows), self._masks(rows)) for rows in batches]
        )


def _loss_vector(loss: Loss) -> np.ndarray:
    assert isinstance(loss.objective, FormulaObjective)
    formula, coefficients = loss.objective.formula()
    vector = np.empty(at.COEFFICIENTS + len(coefficients))
    vector[at.POLICY_FORMULA] = POLICY_FORMULAS.index(formula)
    vector[at.VALUE_FORMULA] = VALUE_FORMULAS.index(loss.value_formula)
    vector[at.CLIP_RANGE] = loss.clip_range
    vector[at.CLIP_RANGE_VF] = loss.clip_range_vf
    vector[at.ENT_COEF] = loss.ent_coef
    vector[at.VF_COEF] = loss.vf_coef
    vector[at.NORMALIZE] = loss.normalize_advantage
    vector[at.COEFFICIENTS :] = coefficients
    return vector


def _adam_options(optimizer: th.optim.Optimizer) -> np.ndarray:
    (group,) = optimizer.param_groups
    decays = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
    return np.array([float(option) for option in (group["lr"], *group["betas"], group["eps"], *decays)])
