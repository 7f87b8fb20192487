"""The fused learner on two threads, with the same results."""

import math
from concurrent.futures import Executor, Future
from operator import add
from typing import Any

import numpy as np
import torch as th

from sb3_ppo_variants.engines.fused.critic import FusedCritic
from sb3_ppo_variants.engines.fused.kernels import adam, passes
from sb3_ppo_variants.engines.fused.learner import FusedLearner
from sb3_ppo_variants.engines.interface import MinibatchStats, Rates
from sb3_ppo_variants.engines.parts import ACTOR, BOTH, CRITIC


class PairedLearner(FusedLearner):
    """A helper thread does all of the critic's work, Adam included, so that each part stays in one core's cache.

    The critic's step is not waited for: the helper goes straight on to the next minibatch. Whatever else reads the
    critic waits first.
    """

    def __init__(self, helper: Executor, *args: Any) -> None:
        super().__init__(*args)
        self._helper, self._helpers_arrays = helper, (*self._mlp.arrays[:-1], self._mlp.new_work())
        self._critics_step: Future | None = None
        self._squared_norm: float | None = None

    @property
    def critic(self) -> FusedCritic:
        self._wait()
        return super().critic

    def compute_gradients(self, minibatch: np.ndarray, parts: int) -> None:
        if parts != BOTH:
            self._wait()
            return super().compute_gradients(minibatch, parts)
        self._unapplied, inputs = (parts, 1.0), self._inputs(minibatch)
        critics = self._helper.submit(self._pass, self._helpers_arrays, inputs, CRITIC)
        *means, self._squared_norm = map(add, self._pass(self._mlp.arrays, inputs, ACTOR), critics.result())
        self._means = means

    def gradients(self, parts: int) -> list[th.Tensor]:
        self._wait()
        return super().gradients(parts)

    def read_stats(self, parts: int) -> MinibatchStats:
        if parts != BOTH or self._squared_norm is None:
            return super().read_stats(parts)
        return MinibatchStats._make([*self._means, math.sqrt(self._squared_norm), 0.0])

    def apply_step(self, parts: int, gradient_scale: float, rates: Rates | None) -> None:
        if parts == BOTH:
            self._critics_step = self._helper.submit(
                adam.step, *self._adam, CRITIC, gradient_scale, *(rates or self._rates)
            )
        super().apply_step(ACTOR if parts == BOTH else parts, gradient_scale, rates)
        self._unapplied = parts, gradient_scale

    def current_values(self) -> np.ndarray:
        self._wait()
        return super().current_values()

    def publish_gradients(self) -> None:
        self._wait()
        super().publish_gradients()

    def _pass(self, arrays: tuple, inputs: tuple, part: int) -> tuple[float, ...]:
        means = passes.compute_gradients(*arrays, *self._shared_arguments, *inputs, part)
        return *means, adam.squared_norm(*self._flat_gradients[part])

    def _wait(self) -> None:
        """The caller may edit the gradients, so their norm is also forgotten."""
        if self._critics_step:
            self._critics_step.result()
        self._critics_step = self._squared_norm = None
