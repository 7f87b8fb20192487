"""The whole loss of one update, with every schedule already evaluated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sb3_ppo_variants.objectives.base import Objective
from sb3_ppo_variants.objectives.formulas import ValueFormula

#: Added to the advantages' standard deviation, as in Stable-Baselines3.
ADVANTAGE_EPSILON = 1e-8


@dataclass(frozen=True)
class Loss:
    """mean(policy loss) + ent_coef * mean(-entropy) + vf_coef * mean(value loss)."""

    objective: Objective
    value_formula: ValueFormula
    clip_range: float
    clip_range_vf: float  # infinite without value clipping
    ent_coef: float
    vf_coef: float
    normalize_advantage: bool
    needs_kl: bool  # for the objective, or for whatever else watches it
    #: Whether the ratio and the KL are taken against other weights than those that acted.
    moved_reference: bool = False
    #: Functions of a ``Batch`` whose results are added.
    auxiliary: tuple[Callable[[Any], Any], ...] = ()
