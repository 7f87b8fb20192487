"""The torch learner with each minibatch's forward and backward pass replayed as one CUDA graph."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch as th

from sb3_ppo_variants.engines.eager.graphs import Replay
from sb3_ppo_variants.engines.eager.learner import TorchLearner


class GraphedLearner(TorchLearner):
    """A graph holds the update's coefficients as constants, so each update captures its own."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._policy.action_dist.distribution = None  # type: ignore[assignment]
        self._replays: dict[tuple[int, int], Replay] = {}

    def minibatches(self) -> Iterator[Any]:
        on_device = self._minibatches.observations_on_device is not None
        return self._minibatches.shuffled_rows() if on_device else super().minibatches()

    def compute_gradients(self, minibatch: Any, parts: int) -> None:
        if not isinstance(minibatch, th.Tensor):
            return super().compute_gradients(minibatch, parts)
        if (key := (len(minibatch), parts)) not in self._replays:
            self._replays[key] = Replay(partial(self._passes, parts), minibatch, minibatch.device)
        self._means, gradients = self._replays[key](minibatch)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _passes(self, parts: int, rows: th.Tensor) -> tuple[th.Tensor, list[Any]]:
        total, means = self.loss_and_means(self._minibatches.at_rows(rows), parts)
        found = th.autograd.grad(total, self._parameters, allow_unused=True) if total.requires_grad else ()
        # An autograd graph that lived on would tie the parameters to this stream.
        self._policy.action_dist.distribution = None  # type: ignore[assignment]
        gradients = [None if each is None else each.contiguous() for each in found]
        return means, gradients or [None] * len(self._parameters)
