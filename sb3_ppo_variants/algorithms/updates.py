"""One update of a model: its settings as they stand at this point of the run, and what follows from its report."""

import math
import warnings
from typing import Any

from sb3_ppo_variants.algorithms.arguments import SCHEDULED
from sb3_ppo_variants.algorithms.logs import record_update
from sb3_ppo_variants.checks import NON_NEGATIVE, check_choice, check_number
from sb3_ppo_variants.envs.normalizer import normalizers_in
from sb3_ppo_variants.objectives.formulas import VALUE_CLIP_MODES, ValueFormula, squared_error
from sb3_ppo_variants.objectives.loss import Loss
from sb3_ppo_variants.schedules import current_value
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss
from sb3_ppo_variants.training.returns import Targets
from sb3_ppo_variants.training.update import UpdateSettings, run_update

# The share of clipped values above which the critic is mostly held back.
_HEAVY_VALUE_CLIPPING = 0.5


def update(model: Any) -> None:
    settings = _settings(model)
    model._update_learning_rate(model.policy.optimizer)
    loss, buffer, ranks = settings.loss, model.rollout_buffer, model._team and model._team.ranks
    logs = loss.objective.logs() | ({"ent_coef": loss.ent_coef} if callable(model.ent_coef) else {})
    if settings.critic_learning_rate is not None:
        logs["critic_learning_rate"] = settings.critic_learning_rate
    targets = Targets(
        buffer, model._rollout_ends, model._return_scale, model.standardize_returns, model.recompute_advantage, ranks
    )

    engine = model._current_engine(buffer)
    report = run_update(engine, model.policy, targets, settings, ranks, model.num_timesteps)

    model._return_scale = targets.scale
    model._n_updates += report.n_epochs
    for extension in settings.extensions:
        logs |= extension.logs()
    record_update(model, loss, report, logs)
    _warn_of_value_clipping(model, report.means.value_clip_fraction, loss.clip_range_vf)


def _settings(model: Any) -> UpdateSettings:
    critic_rate = model.critic_learning_rate
    return UpdateSettings(
        learning_rate=_scheduled(model, "learning_rate", model.lr_schedule),
        critic_learning_rate=None if critic_rate is None else _scheduled(model, "critic_learning_rate", critic_rate),
        loss=current_loss(model),
        n_epochs=model.n_epochs,
        critic_epochs=model.critic_epochs,
        batch_size=model.batch_size or model.n_steps * model.n_envs,
        max_grad_norm=math.inf if model.max_grad_norm is None else model.max_grad_norm,
        target_kl=model.target_kl,
        extensions=model.extensions,
    )


def current_loss(model: Any) -> Loss:
    objective, extensions = model.objective, model.extensions
    objective.progress_remaining = model._current_progress_remaining
    objective.clip_range = _scheduled(model, "clip_range", model.clip_range)
    value_formula: ValueFormula = squared_error
    clip_range_vf = math.inf
    if model.clip_range_vf is not None:
        value_formula = VALUE_CLIP_MODES[check_choice("vf_clip_mode", model.vf_clip_mode, VALUE_CLIP_MODES)]
        clip_range_vf = _scheduled(model, "clip_range_vf", model.clip_range_vf)
    return Loss(
        objective,
        value_formula,
        objective.clip_range,
        clip_range_vf,
        ent_coef=_scheduled(model, "ent_coef", model.ent_coef),
        vf_coef=check_number("vf_coef", model.vf_coef, NON_NEGATIVE),
        normalize_advantage=model.normalize_advantage,
        needs_kl=any(each.needs_kl for each in (objective, *extensions)),
        moved_reference=any(extension.moves_reference for extension in extensions),
        auxiliary=tuple(each.checked_loss for each in extensions if isinstance(each, AuxiliaryLoss)),
    )


def _scheduled(model: Any, name: str, setting: Any) -> float:
    return current_value(name, setting, model._current_progress_remaining, SCHEDULED[name])


def _warn_of_value_clipping(model: Any, share: float, clip_range_vf: float) -> None:
    # A schedule that has decayed to nearly nothing clips everything by design.
    early = model._current_progress_remaining > 0.5 or model._n_updates <= model.n_epochs
    if share <= _HEAVY_VALUE_CLIPPING or model._warned_of_clipping or not early or model.standardize_returns:
        return
    if not any(normalizer.norm_reward for normalizer in normalizers_in(model.env)):
        model._warned_of_clipping = True
        warnings.warn(
            f"clip_range_vf={clip_range_vf:g} clipped {share:.0%} of the value predictions. It is in units of "
            "return: normalise rewards with VecNormalize, raise it, or leave it at None.",
            stacklevel=2,
        )
