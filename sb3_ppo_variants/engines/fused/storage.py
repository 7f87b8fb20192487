"""Moves a policy's weights, gradients and Adam state into flat arrays that torch and the kernels both see."""

from itertools import accumulate

import numpy as np
import torch as th
from torch import nn

from sb3_ppo_variants.engines.fused.layout import aligned_zeros, padded
from sb3_ppo_variants.objectives.loss import ACTOR, CRITIC


class WeightsInPlace:
    """Lets the kernels read contiguous parameters where they lie, by their distances from the first."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self._held = [parameter.detach() for parameter in parameters]
        self.weights = self._held[0].numpy().reshape(-1)
        self.offsets = [(each.data_ptr() - self._held[0].data_ptr()) // each.itemsize for each in self._held]
        self.largest_size = max(parameter.numel() for parameter in parameters)


class FlatStorage:
    """The torch objects stay the owners: whenever one is found pointing elsewhere, its values are taken in again."""

    def __init__(self, actors: list[nn.Parameter], critics: list[nn.Parameter]) -> None:
        self.parameters = parameters = actors + critics
        self._n_actors = len(actors)
        self.shapes = [parameter.shape for parameter in parameters]
        self.largest_size = max(shape.numel() for shape in self.shapes)
        *self.offsets, size = accumulate((padded(shape.numel()) for shape in self.shapes), initial=0)
        self.weights, self.gradients, self.means, self.squares = (aligned_zeros(size) for _ in range(4))
        self.step_counts = np.zeros(len(parameters), np.float32)
        # Torch gets aliases of these views, never the views themselves, which a user could rebind.
        self._weights = self._views(self.weights)
        self._gradients = self._views(self.gradients)
        self._adam_state = {
            "step": [th.from_numpy(self.step_counts[i, ...]) for i in range(len(parameters))],
            "exp_avg": self._views(self.means),
            "exp_avg_sq": self._views(self.squares),
        }
        self._pointers = [view.data_ptr() for view in self._weights]

    def holds(self, parameters: list[nn.Parameter]) -> bool:
        known = list(zip(map(id, self.parameters), self.shapes, strict=True))
        return known == [(id(parameter), parameter.shape) for parameter in parameters]

    def weights_moved(self) -> bool:
        return list(map(th.Tensor.data_ptr, self.parameters)) != self._pointers

    def adopt_weights(self) -> None:
        strays = [
            (parameter, view)
            for parameter, view in zip(self.parameters, self._weights, strict=True)
            if not _same_memory(parameter, view)
            # A new shape, dtype or device is a change of structure, which counts from the next rollout or update.
            and (parameter.shape, parameter.dtype, parameter.device) == (view.shape, view.dtype, view.device)
        ]
        # A stray may point at another's slot, so all are read before any is written.
        values = [parameter.detach().clone() for parameter, _ in strays]
        for (parameter, view), value in zip(strays, values, strict=True):
            parameter.data = view.copy_(value)

    def adopt_adam_state(self, optimizer: th.optim.Optimizer) -> None:
        for name, views in self._adam_state.items():
            for parameter, view in self._trainable(views):
                state = optimizer.state[parameter]
                if name not in state:
                    state[name] = view.zero_().detach()
                elif not _same_memory(stored := th.as_tensor(state[name]), view):
                    state[name] = view.copy_(stored).detach()

    def publish_gradients(self) -> None:
        """Callbacks may read ``parameter.grad`` after an update, as they can under autograd."""
        for parameter, view in self._trainable(self._gradients):
            parameter.grad = view.detach()

    def gradients_of(self, parts: int) -> list[th.Tensor]:
        first = self._first_trainable if parts & ACTOR else self._n_actors
        return self._gradients[first : None if parts & CRITIC else self._n_actors]

    def spans(self) -> np.ndarray:
        """Adam's table: the actor's row, then the critic's."""
        first, middle, offsets = self._first_trainable, self._n_actors, self.offsets
        critics = [offsets[middle], len(self.weights), middle, len(offsets)]
        return np.array([[offsets[first], offsets[middle], first, middle], critics], np.int64)

    @property
    def _first_trainable(self) -> int:
        """Only ``log_std``, which comes first, may be frozen."""
        return 0 if self.parameters[0].requires_grad else 1

    def _trainable(self, views: list[th.Tensor]) -> list[tuple[nn.Parameter, th.Tensor]]:
        return list(zip(self.parameters, views, strict=True))[self._first_trainable :]

    def _views(self, flat: np.ndarray) -> list[th.Tensor]:
        # Each has a storage of its own size, so saving one does not save them all.
        return [
            th.from_numpy(flat[offset : offset + shape.numel()].reshape(shape))
            for offset, shape in zip(self.offsets, self.shapes, strict=True)
        ]


def _same_memory(tensor: th.Tensor, view: th.Tensor) -> bool:
    return tensor.data_ptr() == view.data_ptr() and tensor.is_contiguous()
