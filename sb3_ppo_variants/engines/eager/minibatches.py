"""A rollout as minibatches of tensors: by row for stock buffers, and through ``get`` for any other."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.eager.sequences import Sequences, padding_for
from sb3_ppo_variants.envs.observations import bytes_in, map_arrays, take_rows

# Of a GPU's free memory, for the rollout. A larger one goes over a minibatch at a time.
_DEVICE_SHARE = 0.25


class Minibatch(NamedTuple):
    """One row a sample, with no padding."""

    observations: PyTorchObs
    actions: th.Tensor
    old_values: th.Tensor
    old_log_prob: th.Tensor
    advantages: th.Tensor
    returns: th.Tensor
    action_masks: th.Tensor | None
    sequences: Sequences | None
    rows: th.Tensor | None  # in the flattened buffer, where known


class Minibatches:
    """:param arrange: Applied to each minibatch's observations"""

    def __init__(
        self, buffer: RolloutBuffer, device: th.device, batch_size: int, arrange: Callable[[Any], Any]
    ) -> None:
        self._arrange = arrange
        #: The whole rollout's, if they are on a GPU.
        self.observations_on_device: Any = None
        self._buffer: Any = buffer
        self._device = device
        self._batch_size = batch_size
        #: Whether minibatches know their rows.
        self.indexed = buffers.is_stock(buffer)
        if self.indexed:
            self._n_rows = buffers.flatten(buffer)
            self._columns = to_device(buffers.per_sample_columns(buffer), device)
            self._actions = self._as_actions(to_device(buffer.actions.astype(np.float32, copy=False), device))
            if (
                device.type == "cuda"
                and bytes_in(buffer.observations) < _DEVICE_SHARE * th.cuda.mem_get_info(device)[0]
            ):
                self.observations_on_device = to_device(buffer.observations, device)

    def shuffled(self) -> Iterator[Minibatch]:
        if self.indexed:
            return map(self._take, buffers.shuffled_batches(self._buffer, self._batch_size))
        return map(self._from_samples, self._buffer.get(self._batch_size))

    def in_order(self) -> Iterator[Minibatch]:
        """Every sample once. A custom buffer chooses the order itself."""
        if self.indexed:
            return map(self._take, buffers.in_batches(np.arange(self._n_rows), self._batch_size))
        return self.shuffled()

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._columns[2:] = to_device(np.array([advantages, returns], np.float32), self._device)

    def shuffled_rows(self) -> Iterator[th.Tensor]:
        """One epoch's minibatches as rows, which go to the device together."""
        rows = np.concatenate(list(buffers.shuffled_batches(self._buffer, self._batch_size)))
        return iter(to_device(rows, self._device).split(self._batch_size))

    def at_rows(self, index: th.Tensor, observations: Any = None) -> Minibatch:
        """Without masks or sequences. If the rollout is on the device, this does no work on the host."""
        observations = take_rows(self.observations_on_device, index) if observations is None else observations
        columns = self._columns.index_select(1, index).unbind()
        return Minibatch._make(
            [self._arrange(observations), self._actions.index_select(0, index), *columns, None, None, index]
        )

    def _take(self, rows: np.ndarray) -> Minibatch:
        buffer, on_host = self._buffer, self.observations_on_device is None
        observations = to_device(take_rows(buffer.observations, rows), self._device) if on_host else None
        minibatch = self.at_rows(to_device(rows, self._device), observations)
        if hasattr(buffer, "action_masks"):
            minibatch = minibatch._replace(action_masks=to_device(buffer.action_masks[rows], self._device))
        return minibatch._replace(sequences=self._cut(rows)) if buffers.is_recurrent(buffer) else minibatch

    def _cut(self, rows: np.ndarray) -> Sequences:
        """A sequence begins with the minibatch, with an episode, and with each env's first step."""
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        buffer = self._buffer
        episode_starts = buffer.episode_starts[rows, 0]
        begins = (episode_starts != 0) | (rows % buffer.buffer_size == 0)
        begins[0] = True
        firsts = np.flatnonzero(begins)
        h_pi, c_pi, h_vf, c_vf = (
            to_device(getattr(buffer, name)[rows[firsts]].swapaxes(0, 1), self._device) for name in buffers.LSTM_FIELDS
        )
        states, starts = RNNStates((h_pi, c_pi), (h_vf, c_vf)), to_device(episode_starts[firsts], self._device)
        return self._sequences(states, starts, np.diff(firsts, append=len(rows)))

    def _sequences(self, states: Any, episode_starts: th.Tensor, lengths: np.ndarray) -> Sequences:
        goes_on = (1 - episode_starts)[:, None]
        cleared = states._make(tuple((goes_on * part).contiguous() for part in state) for state in states)
        return Sequences(cleared, *(to_device(index, self._device) for index in padding_for(lengths)))

    def _from_samples(self, data: Any) -> Minibatch:
        fields = {name: getattr(data, name) for name in Minibatch._fields[:6]}
        masks = getattr(data, "action_masks", None) if hasattr(self._buffer, "action_masks") else None
        sequences = None
        if buffers.is_recurrent(self._buffer):
            real, n_sequences = data.mask > 1e-8, data.lstm_states.pi[0].shape[1]
            fields, masks = take_rows(fields, real), None if masks is None else masks[real]
            lengths = real.reshape(n_sequences, -1).sum(1).cpu().numpy()
            sequences = self._sequences(data.lstm_states, data.episode_starts.reshape(n_sequences, -1)[:, 0], lengths)
        fields["observations"] = self._arrange(fields["observations"])
        fields["actions"] = self._as_actions(fields["actions"])
        return Minibatch(**fields, action_masks=masks, sequences=sequences, rows=None)

    def _as_actions(self, stored: th.Tensor) -> th.Tensor:
        if isinstance(self._buffer.action_space, spaces.Discrete):
            return stored.long().flatten()
        # sb3-contrib's buffers leave MultiBinary actions as int8, which a Bernoulli cannot take.
        return stored if stored.is_floating_point() else stored.float()


def to_device(arrays: Any, device: th.device) -> Any:
    """An array, or a dict of them, as tensors. On CUDA the host does not wait for the device."""
    # CUDA stages pageable memory before it returns, so the array may change; other backends make no such promise.
    return map_arrays(lambda array: th.from_numpy(array).to(device, non_blocking=device.type == "cuda"), arrays)


def as_starts(episode_starts: np.ndarray, device: th.device) -> th.Tensor:
    return to_device(episode_starts.astype(np.float32), device)
