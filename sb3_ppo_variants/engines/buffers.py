"""Fills SB3's own rollout buffers directly, and reads them as a table of samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_ppo_variants.customisation import customisation, optional_classes
from sb3_ppo_variants.envs.actions import ActionLayout

LSTM_FIELDS = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")


def feed_forward_classes() -> tuple[type, ...]:
    """The stock buffers that ``add`` can fill."""
    maskable = optional_classes(
        "sb3_contrib.common.maskable.buffers", "MaskableRolloutBuffer", "MaskableDictRolloutBuffer"
    )
    return RolloutBuffer, DictRolloutBuffer, *maskable


def is_stock(buffer: RolloutBuffer) -> bool:
    classes = (
        *feed_forward_classes(),
        *optional_classes(
            "sb3_contrib.common.recurrent.buffers", "RecurrentRolloutBuffer", "RecurrentDictRolloutBuffer"
        ),
        *optional_classes(
            "sb3_ppo_variants.policies.buffers", "MaskableRecurrentRolloutBuffer", "MaskableRecurrentDictRolloutBuffer"
        ),
    )
    return customisation(buffer, classes) is None


def is_recurrent(buffer: RolloutBuffer) -> bool:
    return hasattr(buffer, LSTM_FIELDS[0])


def add(
    buffer: RolloutBuffer,
    observations: Any,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    action_masks: np.ndarray | None = None,
    lstm_states: None = None,
) -> None:
    """``RolloutBuffer.add`` without its spare copies, for all of a step but the policy's outputs."""
    step = buffer.pos
    # A Discrete space has a column in the buffer, but comes as a vector.
    if isinstance(observations, dict):
        for key, stored in buffer.observations.items():  # type: ignore[attr-defined]
            stored[step] = observations[key][:, None] if observations[key].ndim < stored.ndim - 1 else observations[key]
    else:
        stored = buffer.observations
        stored[step] = observations[:, None] if observations.ndim < stored.ndim - 1 else observations
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = episode_starts
    if action_masks is not None:
        buffer.action_masks[step] = action_masks  # type: ignore[attr-defined]
    buffer.pos = step + 1
    buffer.full = step + 1 == buffer.buffer_size


def add_outputs(buffer: RolloutBuffer, actions: np.ndarray, values: np.ndarray, log_probs: np.ndarray) -> None:
    """The rest of the step that ``add`` is about to end."""
    step = buffer.pos
    buffer.actions[step] = actions if actions.ndim == 2 else actions.reshape(buffer.n_envs, -1)
    buffer.values[step] = values.ravel()
    buffer.log_probs[step] = log_probs


def reset(buffer: RolloutBuffer, n_steps: int, observations: Any) -> None:
    """Empty the buffer, for a rollout of this length that begins with these observations."""
    buffer.buffer_size = n_steps
    if shape := getattr(buffer, "hidden_state_shape", None):
        buffer.hidden_state_shape = (n_steps, *shape[1:])  # type: ignore[attr-defined]
    buffer.reset()
    buffer.observations = _widened(buffer.observations, observations)
    if ActionLayout(buffer.action_space).is_continuous:
        buffer.actions = _widened(buffer.actions, np.empty(0, np.float32))


def _widened(stored: Any, incoming: Any) -> Any:
    """SB3's buffers use the spaces' dtypes, so an integer Box would truncate samples and normalised observations."""
    if isinstance(stored, dict) and isinstance(incoming, dict):
        return {key: _widened(array, incoming.get(key)) for key, array in stored.items()}
    if isinstance(stored, np.ndarray) and isinstance(incoming, np.ndarray):
        truncates = stored.dtype.kind != "f" and incoming.dtype.kind == "f"
        return stored.astype(np.float32) if truncates else stored
    return stored


class Memory(NamedTuple):
    """What a recurrent policy needs to take up a sequence at any row."""

    episode_starts: np.ndarray
    lstm_states: list[np.ndarray]  # in the order of LSTM_FIELDS, each (rows, layers, units)
    steps_per_env: int  # each env's rows follow one another, in the order of time


@dataclass(frozen=True)
class SampleTable:
    """What an update learns from, with a row for each sample."""

    observations: np.ndarray | dict[str, np.ndarray]
    actions: np.ndarray  # (rows, action dimensions)
    columns: np.ndarray  # (4, rows) in float32: old values, old log-probabilities, advantages and returns
    action_masks: np.ndarray | None = None
    memory: Memory | None = None

    def __len__(self) -> int:
        return len(self.actions)

    def in_order(self, batch_size: int) -> Iterator[np.ndarray]:
        return _in_batches(np.arange(len(self)), batch_size)

    def shuffled(self, batch_size: int, generator: np.random.Generator | None = None) -> Iterator[np.ndarray]:
        """The rows of each minibatch. Without a generator, they are those that SB3's buffer would draw."""
        if self.memory:  # the order of time is kept, and only the first row is drawn
            first = generator.integers(len(self)) if generator else np.random.randint(len(self))
            return _in_batches(np.roll(np.arange(len(self)), -first), batch_size)
        return _in_batches((generator or np.random).permutation(len(self)), batch_size)


def _in_batches(rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    rows = rows.astype(np.int64, copy=False)
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def samples_in(buffer: RolloutBuffer) -> SampleTable | RolloutBuffer:
    """A user's own buffer stays as it is, since its ``get`` may do anything."""
    if not is_stock(buffer):
        return buffer
    if not buffer.full:
        raise ValueError(
            f"The rollout buffer holds {buffer.pos} of {buffer.buffer_size} steps: collect a rollout first"
        )
    if not buffer.generator_ready:
        _flatten(buffer)
    n_rows, memory = buffer.buffer_size * buffer.n_envs, None
    if is_recurrent(buffer):
        memory = Memory(
            buffer.episode_starts[:, 0], [getattr(buffer, name) for name in LSTM_FIELDS], buffer.buffer_size
        )
    numbers = (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
    columns = np.array([column.reshape(n_rows) for column in numbers], np.float32)
    actions = buffer.actions.reshape(n_rows, -1)
    return SampleTable(buffer.observations, actions, columns, getattr(buffer, "action_masks", None), memory)


def _flatten(buffer: RolloutBuffer) -> None:
    """Leave the buffer as its first ``get`` would, with a row for each sample."""
    names = ["observations", "actions", "values", "log_probs", "advantages", "returns"]
    names += ["action_masks"] if hasattr(buffer, "action_masks") else []
    names += ["episode_starts", *LSTM_FIELDS] if is_recurrent(buffer) else []
    for name in names:
        field = getattr(buffer, name)
        if name in LSTM_FIELDS:
            field = field.swapaxes(1, 2)  # envs before layers
        if isinstance(field, dict):
            field.update({key: buffer.swap_and_flatten(array) for key, array in field.items()})
        else:
            setattr(buffer, name, buffer.swap_and_flatten(field))
    buffer.generator_ready = True
