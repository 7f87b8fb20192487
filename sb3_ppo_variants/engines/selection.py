"""Chooses the engine anew for each rollout and update, since users change models between them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.engine import TorchEngine
from sb3_ppo_variants.engines.fused.support import why_unsupported
from sb3_ppo_variants.engines.interface import Engine
from sb3_ppo_variants.objectives import Objective
from sb3_ppo_variants.objectives.loss import Term

if TYPE_CHECKING:
    from sb3_ppo_variants.engines.fused.engine import FusedEngine

ENGINES = ("auto", "torch", "fused")


class EngineSelector:
    """One model's engines. It holds only caches, so a copy of it starts empty."""

    def __init__(self) -> None:
        self._fused: FusedEngine | None = None
        self._announced = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def choose(
        self,
        requested: str,
        policy: ActorCriticPolicy,
        buffer: RolloutBuffer,
        objective: Objective,
        added_terms: Sequence[Term],
        verbose: int,
    ) -> str:
        """``"fused"`` or ``"torch"``."""
        reason = 'engine="torch" was asked for' if requested == "torch" else why_unsupported(policy, buffer, objective)
        reason = reason or ("extensions holds an auxiliary loss" if added_terms else None)
        if reason and requested == "fused":
            raise ValueError(f'engine="fused" cannot serve this model: {reason}. Use engine="auto".')
        announcement = f"Using the torch engine: {reason}" if reason else "Using the fused engine"
        if verbose >= 1 and announcement != self._announced:
            print(announcement)
        self._announced = announcement
        return "torch" if reason else "fused"

    def get(self, name: str, policy: ActorCriticPolicy, generator: np.random.Generator) -> Engine:
        """:param generator: For the fused engine. The torch engine draws as SB3 does, from the global generators"""
        if name == "torch":
            return TorchEngine(policy)
        # Models that are only loaded and asked to predict never pay for importing Numba.
        from sb3_ppo_variants.engines.fused.engine import FusedEngine

        self._fused = FusedEngine(policy, generator, self._fused)
        return self._fused
