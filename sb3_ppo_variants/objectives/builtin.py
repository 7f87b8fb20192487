"""The objectives that ``objective=`` can name."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from sb3_ppo_variants.checks import NON_NEGATIVE, POSITIVE, Range, check_choice, check_number, option_names
from sb3_ppo_variants.objectives import formulas
from sb3_ppo_variants.objectives.base import FormulaObjective, Objective
from sb3_ppo_variants.objectives.formulas import PolicyFormula
from sb3_ppo_variants.schedules import Scheduled, check_schedule, current_value


class Unclipped(FormulaObjective):
    """Maximise r A, with nothing to hold the policy near the old one."""

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        return formulas.unclipped, ()


class Clip(FormulaObjective):
    """Maximise min(r A, clip(r) A), with the model's ``clip_range``."""

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        return formulas.clipped, (self.clip_range,)


class KLPenalty(FormulaObjective):
    """Maximise r A - beta KL(old || new). Subclasses decide beta, which is ``kl_coef``."""

    needs_kl = True
    kl_coef: float

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        kl_coef = check_number("kl_coef", self.kl_coef, NON_NEGATIVE)
        # Zero times an infinite KL would be NaN, so zero leaves the term out.
        return (formulas.kl_penalised, (kl_coef,)) if kl_coef else (formulas.unclipped, ())

    def logs(self) -> dict[str, float]:
        return {"kl_coef": self.kl_coef}


class FixedKL(KLPenalty):
    """A KL penalty whose coefficient is given.

    :param kl_coef: Beta: a number, or a function of the progress remaining
    """

    def __init__(self, kl_coef: Scheduled = 3.0) -> None:
        self.kl_coef = kl_coef

    @property
    def kl_coef(self) -> float:
        return current_value("kl_coef", self._schedule, self.progress_remaining, NON_NEGATIVE)

    @kl_coef.setter
    def kl_coef(self, setting: Scheduled) -> None:
        self._schedule = check_schedule("kl_coef", setting, NON_NEGATIVE)

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._schedule}


class AdaptiveKL(KLPenalty):
    """A KL penalty whose coefficient is steered, once an update, towards a desired KL.

    :param kl_coef: Beta for the first update
    :param desired_kl: The mean KL that an update should reach
    :param band: Beta stays as it is while the KL is within this factor of ``desired_kl``
    :param factor: What beta is multiplied or divided by outside the band
    :param min_kl_coef: The floor, from which beta can always grow back
    :param max_kl_coef: The ceiling, which keeps the loss finite
    """

    def __init__(
        self,
        kl_coef: float = 1.0,
        desired_kl: float = 0.01,
        band: float = 1.5,
        factor: float = 2.0,
        min_kl_coef: float = 1e-4,
        max_kl_coef: float = 1e4,
    ) -> None:
        self.desired_kl = check_number("desired_kl", desired_kl, POSITIVE)
        self.band = check_number("band", band, Range(1))
        self.factor = check_number("factor", factor, Range(1, above=True))
        self.min_kl_coef = check_number("min_kl_coef", min_kl_coef, POSITIVE)
        self.max_kl_coef = check_number("max_kl_coef (at least min_kl_coef)", max_kl_coef, Range(min_kl_coef))
        self.kl_coef = check_number(
            "adaptive_kl's kl_coef (from min_kl_coef to max_kl_coef)", kl_coef, Range(min_kl_coef, max_kl_coef)
        )
        self._warned = False

    def after_update(self, kl: float | None) -> None:
        assert kl is not None
        if kl < self.desired_kl / self.band:
            self.kl_coef = max(self.kl_coef / self.factor, self.min_kl_coef)
        elif kl > self.desired_kl * self.band:
            if self.kl_coef >= self.max_kl_coef and not self._warned:
                self._warned = True
                warnings.warn(
                    f"kl_coef is at its ceiling of {self.max_kl_coef:g} and the KL ({kl:.3g}) is still above "
                    f"desired_kl ({self.desired_kl:g}). Lower learning_rate, or raise desired_kl or max_kl_coef.",
                    stacklevel=2,
                )
            self.kl_coef = min(self.kl_coef * self.factor, self.max_kl_coef)


class ReverseKL(FixedKL):
    """A penalty on KL(new || old) (Hsu et al. 2020).

    :param kl_coef: Beta: a number, or a function of the progress remaining
    """

    reverse_kl = True


class ClipKL(FixedKL):
    """The clipped objective, with the model's ``clip_range``, less beta KL(old || new).

    :param kl_coef: Beta: a number, or a function of the progress remaining
    """

    def __init__(self, kl_coef: Scheduled = 0.3) -> None:
        super().__init__(kl_coef)

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        if kl_coef := self.kl_coef:
            return formulas.clipped_and_penalised, (self.clip_range, kl_coef)
        return formulas.clipped, (self.clip_range,)


class DualClip(FormulaObjective):
    """The clipped objective, with the model's ``clip_range``, and bounded below where the advantage is negative.

    :param max_ratio: c: beyond this ratio, a negative advantage has no gradient
    """

    def __init__(self, max_ratio: float = 3.0) -> None:
        self.max_ratio = check_number("max_ratio", max_ratio, Range(1, above=True))

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        return formulas.dual_clipped, (self.clip_range, self.max_ratio)


class AsymmetricClip(FormulaObjective):
    """The clipped objective with the ratio held to [1 - ``clip_low``, 1 + ``clip_high``]."""

    def __init__(self, clip_low: float = 0.2, clip_high: float = 0.28) -> None:
        self.clip_low = check_number("clip_low", clip_low, NON_NEGATIVE)
        self.clip_high = check_number("clip_high", clip_high, NON_NEGATIVE)

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        return formulas.asymmetric_clipped, (self.clip_low, self.clip_high)


class SPO(FormulaObjective):
    """Simple Policy Optimization: a quadratic penalty whose optimum is at a ratio of 1 +/- ``epsilon``."""

    def __init__(self, epsilon: float = 0.2) -> None:
        self.epsilon = check_number("epsilon", epsilon, POSITIVE)

    def formula(self) -> tuple[PolicyFormula, tuple[float, ...]]:
        return formulas.simple, (self.epsilon,)


OBJECTIVES: dict[str, type[FormulaObjective]] = {
    "clip": Clip,
    "fixed_kl": FixedKL,
    "adaptive_kl": AdaptiveKL,
    "unclipped": Unclipped,
    "reverse_kl": ReverseKL,
    "clip_kl": ClipKL,
    "dual_clip": DualClip,
    "asymmetric_clip": AsymmetricClip,
    "spo": SPO,
}


def make_objective(objective: str | Objective, options: Mapping[str, Any] | None = None) -> Objective:
    """Build an objective from the model's ``objective`` and ``objective_kwargs`` arguments."""
    options = _check_options(options)
    if isinstance(objective, Objective):
        if options:
            raise ValueError(f"objective_kwargs={options!r} cannot apply to an objective object: give them to it")
        # Models that are built from one object must not share an adapted coefficient.
        return copy.copy(objective)
    if not isinstance(objective, str):
        raise ValueError(
            f"objective must be one of {', '.join(map(repr, OBJECTIVES))} or an instance of an Objective subclass, "
            f"got {objective!r}"
        )
    objective_class = OBJECTIVES[check_choice("objective", objective, OBJECTIVES)]
    for option in options:
        owners = [name for name, other in OBJECTIVES.items() if option in option_names(other)]
        try:
            check_choice(f"objective_kwargs key for {objective!r}:", option, option_names(objective_class))
        except ValueError as error:
            hint = f". {option!r} belongs to objective={' or '.join(map(repr, owners))}" if owners else ""
            raise ValueError(f"{error}{hint}") from None
    return objective_class(**options)


def pack_objective(objective: Objective) -> dict[str, Any]:
    """A built-in objective as its name and current options, which are plain data. Any other stays an object."""
    for name, objective_class in OBJECTIVES.items():
        if type(objective) is objective_class:
            return {"name": name, "options": objective.state_dict()}
    return {"object": objective}


def unpack_objective(
    packed: Mapping[str, Any], objective: str | Objective | None = None, options: Mapping[str, Any] | None = None
) -> Objective:
    """The packed objective with the given changes. Its options and state carry over unless another is named."""
    objective = packed.get("name") or packed["object"] if objective is None else objective
    kept = packed["options"] if isinstance(objective, str) and objective == packed.get("name") else {}
    return make_objective(objective, {**kept, **_check_options(options)})


def _check_options(options: Any) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ValueError(f"objective_kwargs must be a dict or None, got {options!r}")
    return options or {}
