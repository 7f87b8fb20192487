"""Policy objectives, value losses and KL controllers: formulas that know nothing of networks."""

from sb3_ppo_variants.objectives.base import Objective
from sb3_ppo_variants.objectives.builtin import OBJECTIVES, AdaptiveKL, Clip, FixedKL, Unclipped, make_objective

__all__ = ["OBJECTIVES", "AdaptiveKL", "Clip", "FixedKL", "Objective", "Unclipped", "make_objective"]
