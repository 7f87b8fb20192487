"""The update loop: epochs, early stopping, gradient clipping, the finiteness check and the statistics."""

import math
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ppo_variants.engines.interface import Engine, MinibatchStats
from sb3_ppo_variants.errors import NonFiniteError
from sb3_ppo_variants.objectives.loss import Loss
from sb3_ppo_variants.training.finite import check_minibatch

# Both as in Stable-Baselines3 and torch.
_TARGET_KL_MARGIN = 1.5
_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class UpdateSettings:
    loss: Loss
    n_epochs: int
    batch_size: int
    max_grad_norm: float
    target_kl: float | None


@dataclass(frozen=True)
class UpdateReport:
    means: MinibatchStats  # over all minibatches
    last_epoch_approx_kl: float
    last_loss: float
    n_epochs: int  # including one that was cut short
    stopped_at_kl: float | None
    kl: float | None  # exact, under the final weights


def run_update(engine: Engine, buffer: RolloutBuffer, settings: UpdateSettings, timestep: int) -> UpdateReport:
    loss = settings.loss
    kl_limit = math.inf if settings.target_kl is None else _TARGET_KL_MARGIN * settings.target_kl
    epochs: list[list[MinibatchStats]] = []
    stopped_at_kl = None

    with engine.learning(buffer, loss, settings.batch_size) as learner:
        while len(epochs) < settings.n_epochs and stopped_at_kl is None:
            epochs.append([])
            for minibatch in learner.minibatches():
                learner.compute_gradients(minibatch)
                stats = learner.read_stats()
                epochs[-1].append(stats)
                total = stats.policy_loss + loss.ent_coef * stats.entropy_loss + loss.vf_coef * stats.value_loss
                # No step follows an early stop, so it can end an update whose ratios have overflowed.
                if stats.approx_kl > kl_limit:
                    stopped_at_kl = stats.approx_kl
                    break
                check_minibatch(total, stats, timestep)
                learner.apply_step(min(1.0, settings.max_grad_norm / (stats.gradient_norm + _NORM_EPSILON)))
        kl = learner.mean_kl() if loss.objective.needs_kl else None

    if kl is not None and not math.isfinite(kl):
        raise NonFiniteError("KL", timestep, f"it is {kl} after the update; lower learning_rate")
    loss.objective.after_update(kl)
    return UpdateReport(
        means=MinibatchStats(*np.mean([stats for epoch in epochs for stats in epoch], axis=0).tolist()),
        last_epoch_approx_kl=sum(stats.approx_kl for stats in epochs[-1]) / len(epochs[-1]),
        last_loss=total,
        n_epochs=len(epochs),
        stopped_at_kl=stopped_at_kl,
        kl=kl,
    )
