"""What an update writes to the logger."""

from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import explained_variance

from sb3_ppo_variants.objectives.formulas import squared_error
from sb3_ppo_variants.objectives.loss import Loss
from sb3_ppo_variants.training.update import UpdateReport


def record_update(model: OnPolicyAlgorithm, loss: Loss, report: UpdateReport, more: dict[str, float]) -> None:
    buffer = model.rollout_buffer
    values = {
        "entropy_loss": report.means.entropy_loss,
        "policy_gradient_loss": report.means.policy_loss,
        "value_loss": report.means.value_loss,
        "approx_kl": report.last_epoch_approx_kl,
        "clip_fraction": report.means.clip_fraction,
        "loss": report.last_loss,
        "explained_variance": explained_variance(buffer.values.flatten(), buffer.returns.flatten()),
        "clip_range": loss.clip_range,
        **more,
    }
    if hasattr(model.policy, "log_std"):
        values["std"] = model.policy.log_std.detach().exp().mean().item()
    if loss.value_formula is not squared_error:
        values["clip_range_vf"] = loss.clip_range_vf
        values["value_clip_fraction"] = report.means.value_clip_fraction
    if loss.auxiliary:
        values["auxiliary_loss"] = report.means.auxiliary_loss
    if report.kl is not None:
        values["kl"] = report.kl
    for key, value in values.items():
        model.logger.record(f"train/{key}", value)
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    if report.stopped_at_kl is not None and model.verbose >= 1:
        print(f"Early stopping at step {report.n_epochs - 1} due to reaching max kl: {report.stopped_at_kl:.2f}")
