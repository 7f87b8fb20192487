"""Direct access to SB3's own rollout buffers, whose samples do not say which rows they came from."""

from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_ppo_variants.engines.stock import customisation


def is_stock(buffer: RolloutBuffer) -> bool:
    return customisation(buffer, (RolloutBuffer, DictRolloutBuffer)) is None


def add(
    buffer: RolloutBuffer,
    observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
) -> None:
    """``RolloutBuffer.add`` for arrays, without its six spare copies."""
    step = buffer.pos
    buffer.observations[step] = observations if observations.ndim > 1 else observations[:, None]
    buffer.actions[step] = actions if actions.ndim == 2 else actions.reshape(buffer.n_envs, -1)
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = episode_starts
    buffer.values[step] = values.ravel()
    buffer.log_probs[step] = log_probs
    buffer.pos = step + 1
    buffer.full = step + 1 == buffer.buffer_size


def flatten(buffer: RolloutBuffer) -> int:
    """Leave the buffer as its first ``get`` would, one row a sample, and return the number of rows."""
    if not buffer.full:
        raise ValueError(
            f"The rollout buffer holds {buffer.pos} of {buffer.buffer_size} steps: collect a rollout first"
        )
    if not buffer.generator_ready:
        for name in ("observations", "actions", "values", "log_probs", "advantages", "returns"):
            field = getattr(buffer, name)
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


def shuffled_batches(n_rows: int, batch_size: int) -> Iterator[np.ndarray]:
    """The minibatches that the buffer's ``get`` would give from the same random state."""
    return in_batches(np.random.permutation(n_rows).astype(np.int64, copy=False), batch_size)
