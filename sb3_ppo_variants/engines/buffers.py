"""Direct access to SB3's own rollout buffers, whose samples do not say which rows they came from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_ppo_variants.engines.stock import customisation, optional_classes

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
    if isinstance(observations, dict):
        for key, stored in buffer.observations.items():  # type: ignore[attr-defined]
            stored[step] = observations[key] if observations[key].ndim > 1 else observations[key][:, None]
    else:
        buffer.observations[step] = observations if observations.ndim > 1 else observations[:, None]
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


def flatten(buffer: RolloutBuffer) -> int:
    """Leave the buffer as its first ``get`` would, one row a sample, and return the number of rows."""
    if not buffer.full:
        raise ValueError(
            f"The rollout buffer holds {buffer.pos} of {buffer.buffer_size} steps: collect a rollout first"
        )
    if not buffer.generator_ready:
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
    return buffer.buffer_size * buffer.n_envs


def per_sample_columns(buffer: RolloutBuffer) -> np.ndarray:
    """Old values, old log-probabilities, advantages and returns of a flattened buffer, as ``(4, n_rows)``."""
    n_rows = buffer.buffer_size * buffer.n_envs
    columns = (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
    return np.array([column.reshape(n_rows) for column in columns], np.float32)


def in_batches(rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))


def shuffled_batches(buffer: RolloutBuffer, batch_size: int) -> Iterator[np.ndarray]:
    """The minibatches that the buffer's ``get`` would give from the same random state."""
    n_rows = buffer.buffer_size * buffer.n_envs
    # A recurrent buffer keeps the order of time, and only starts at a random row.
    rows = (
        np.roll(np.arange(n_rows), -np.random.randint(n_rows))
        if is_recurrent(buffer)
        else np.random.permutation(n_rows)
    )
    return in_batches(rows.astype(np.int64, copy=False), batch_size)
