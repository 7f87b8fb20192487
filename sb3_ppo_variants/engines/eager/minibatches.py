"""A rollout as minibatches of tensors: by row for SB3's own buffers, and through ``get`` for any other."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.engines import buffers


class Minibatch(NamedTuple):
    observations: PyTorchObs
    actions: th.Tensor
    old_values: th.Tensor
    old_log_prob: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    rows: th.Tensor | None  # in the flattened buffer, where known


class Minibatches:
    def __init__(self, buffer: RolloutBuffer, device: th.device, batch_size: int) -> None:
        self._batch_size = batch_size
        self._buffer = buffer
        self._device = device
        self._discrete = isinstance(buffer.action_space, spaces.Discrete)
        #: Whether minibatches know their rows.
        self.indexed = buffers.is_stock(buffer)
        if self.indexed:
            self._n_rows = buffers.flatten(buffer)
            self._columns = self._to_device(buffers.per_sample_columns(buffer))
            self._actions = self._as_actions(self._to_device(buffer.actions.astype(np.float32, copy=False)))

    def shuffled(self) -> Iterator[Minibatch]:
        if self.indexed:
            return map(self._take, buffers.shuffled_batches(self._n_rows, self._batch_size))
        return map(self._from_samples, self._buffer.get(self._batch_size))

    def in_order(self) -> Iterator[Minibatch]:
        """Every sample once. A custom buffer chooses the order itself."""
        if self.indexed:
            return map(self._take, buffers.in_batches(np.arange(self._n_rows), self._batch_size))
        return self.shuffled()

    def _take(self, rows: np.ndarray) -> Minibatch:
        stored = self._buffer.observations
        taken = {key: array[rows] for key, array in stored.items()} if isinstance(stored, dict) else stored[rows]
        observations = self._to_device(taken)
        index = self._to_device(rows)
        old_values, old_log_prob, advantages, returns = self._columns.index_select(1, index).unbind()
        actions = self._actions.index_select(0, index)
        return Minibatch(observations, actions, old_values, old_log_prob, advantages, returns, index)

    def _from_samples(self, data: Any) -> Minibatch:
        actions = self._as_actions(data.actions)
        return Minibatch(
            data.observations, actions, data.old_values, data.old_log_prob, data.advantages, data.returns, None
        )

    def _as_actions(self, stored: th.Tensor) -> th.Tensor:
        return stored.long().flatten() if self._discrete else stored

    def _to_device(self, arrays: Any) -> Any:
        return to_device(arrays, self._device)


def to_device(arrays: Any, device: th.device) -> Any:
    """An array, or a dict of them, as tensors. On CUDA the host does not wait for the device."""
    if isinstance(arrays, dict):
        return {key: to_device(array, device) for key, array in arrays.items()}
    # CUDA stages pageable memory before it returns, so the array may change; other backends make no such promise.
    return th.from_numpy(arrays).to(device, non_blocking=device.type == "cuda")
