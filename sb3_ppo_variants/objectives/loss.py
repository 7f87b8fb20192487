"""The whole loss of one update, with every schedule already evaluated."""

from dataclasses import dataclass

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
