"""Samples as minibatches of tensors: by row from a table, and through ``get`` from a user's own buffer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ppo_variants.customisation import customisation, is_intercepted
from sb3_ppo_variants.engines.buffers import Memory, SampleTable, is_recurrent
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.envs.observations import bytes_in, map_arrays, take_rows
from sb3_ppo_variants.policies.recurrence import Sequences, padding_for

# Of a GPU's free memory, for the observations. More than that go over a minibatch at a time.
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
    rows: th.Tensor | None  # of the table, if there is one


class Minibatches:
    def __init__(self, samples: SampleTable | RolloutBuffer, policy: ActorCriticPolicy, batch_size: int) -> None:
        self._samples: Any = samples
        self._batch_size, self._arrange = batch_size, image_layout(policy)
        self._device = device = policy.device
        self._action_is_index = ActionLayout(policy.action_space).is_index
        #: Without one, minibatches do not know their rows.
        self.table = samples if isinstance(samples, SampleTable) else None
        #: The whole table's, if they are on a GPU.
        self.observations_on_device: Any = None
        if table := self.table:
            self._columns = to_device(table.columns, device)
            self._actions = self._as_actions(to_device(table.actions.astype(np.float32, copy=False), device))
            if device.type == "cuda" and bytes_in(table.observations) < _DEVICE_SHARE * th.cuda.mem_get_info(device)[0]:
                self.observations_on_device = to_device(table.observations, device)

    def shuffled(self) -> Iterator[Minibatch]:
        if self.table:
            return map(self._take, self.table.shuffled(self._batch_size))
        return map(self._from_samples, self._samples.get(self._batch_size))

    def in_order(self) -> Iterator[Minibatch]:
        """Every sample once. A user's own buffer chooses the order itself."""
        return map(self._take, self.table.in_order(self._batch_size)) if self.table else self.shuffled()

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray) -> None:
        self._columns[2:] = to_device(np.array([advantages, returns], np.float32), self._device)

    def shuffled_rows(self) -> Iterator[th.Tensor]:
        """One epoch's minibatches as rows of the table, which go to the device together."""
        rows = np.concatenate(list(self._samples.shuffled(self._batch_size)))
        return iter(to_device(rows, self._device).split(self._batch_size))

    def at_rows(self, index: th.Tensor, observations: Any = None) -> Minibatch:
        """Without masks or sequences. If the table is on the device, this does no work on the host."""
        observations = take_rows(self.observations_on_device, index) if observations is None else observations
        columns = self._columns.index_select(1, index).unbind()
        return Minibatch._make(
            [self._arrange(observations), self._actions.index_select(0, index), *columns, None, None, index]
        )

    def _take(self, rows: np.ndarray) -> Minibatch:
        table, on_host = self._samples, self.observations_on_device is None
        observations = to_device(take_rows(table.observations, rows), self._device) if on_host else None
        minibatch = self.at_rows(to_device(rows, self._device), observations)
        if table.action_masks is not None:
            minibatch = minibatch._replace(action_masks=to_device(table.action_masks[rows], self._device))
        return minibatch._replace(sequences=self._cut(table.memory, rows)) if table.memory else minibatch

    def _cut(self, memory: Memory, rows: np.ndarray) -> Sequences:
        """A sequence begins with the minibatch, with an episode, and with each env's first step."""
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        episode_starts = memory.episode_starts[rows]
        begins = (episode_starts != 0) | (rows % memory.steps_per_env == 0)
        begins[0] = True
        firsts = np.flatnonzero(begins)
        h_pi, c_pi, h_vf, c_vf = (
            to_device(states[rows[firsts]].swapaxes(0, 1), self._device) for states in memory.lstm_states
        )
        states, starts = RNNStates((h_pi, c_pi), (h_vf, c_vf)), to_device(episode_starts[firsts], self._device)
        return self._sequences(states, starts, np.diff(firsts, append=len(rows)))

    def _sequences(self, states: Any, episode_starts: th.Tensor, lengths: np.ndarray) -> Sequences:
        goes_on = (1 - episode_starts)[:, None]
        cleared = states._make(tuple((goes_on * part).contiguous() for part in state) for state in states)
        return Sequences(cleared, *(to_device(index, self._device) for index in padding_for(lengths)))

    def _from_samples(self, data: Any) -> Minibatch:
        fields = {name: getattr(data, name) for name in Minibatch._fields[:6]}
        masks = getattr(data, "action_masks", None) if hasattr(self._samples, "action_masks") else None
        sequences = None
        if is_recurrent(self._samples):
            real, n_sequences = data.mask > 1e-8, data.lstm_states.pi[0].shape[1]
            fields, masks = take_rows(fields, real), None if masks is None else masks[real]
            lengths = real.reshape(n_sequences, -1).sum(1).cpu().numpy()
            sequences = self._sequences(data.lstm_states, data.episode_starts.reshape(n_sequences, -1)[:, 0], lengths)
        fields["observations"] = self._arrange(fields["observations"])
        fields["actions"] = self._as_actions(fields["actions"])
        return Minibatch(**fields, action_masks=masks, sequences=sequences, rows=None)

    def _as_actions(self, stored: th.Tensor) -> th.Tensor:
        if self._action_is_index:
            return stored.long().flatten()
        # sb3-contrib's buffers leave MultiBinary actions as int8, which a Bernoulli cannot take.
        return stored if stored.is_floating_point() else stored.float()


def to_device(arrays: Any, device: th.device) -> Any:
    """An array, or a dict of them, as tensors. On CUDA the host does not wait for the device."""
    # CUDA stages pageable memory before it returns, so the array may change; other backends make no such promise.
    return map_arrays(lambda array: th.from_numpy(array).to(device, non_blocking=device.type == "cuda"), arrays)


def as_starts(episode_starts: np.ndarray, device: th.device) -> th.Tensor:
    return to_device(episode_starts.astype(np.float32), device)


def image_layout(policy: ActorCriticPolicy) -> Callable[[Any], Any]:
    """What to pass observations through: convolutions are faster on images with the channels last in memory.

    The weights keep their layout, since SB3 and users take flat views of them.
    """
    extractors = [getattr(policy, f"{part}_features_extractor", None) for part in ("pi", "vf")]
    # A custom extractor may take such views of its activations.
    known = not any(customisation(extractor, (NatureCNN, CombinedExtractor)) for extractor in extractors)
    parts = [part for extractor in extractors for part in extractor.modules()] if known else []  # type: ignore[union-attr]
    if not any(isinstance(part, NatureCNN) for part in parts) or not all(map(_is_shipped, parts)):
        return lambda observations: observations
    return lambda observations: map_arrays(_channels_last, observations)


def _is_shipped(module: th.nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.", "stable_baselines3.")) and not is_intercepted([module])


def _channels_last(batch: th.Tensor) -> th.Tensor:
    return batch.contiguous(memory_format=th.channels_last) if batch.dim() == 4 else batch
