"""sb3-contrib's LSTM policies: their states, and how to run them without a Python loop over time.

They step through time whenever an episode starts in the batch. A minibatch is already cut at those starts, so clearing
the first state and making one call is the same thing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_ppo_variants.customisation import customisation, is_intercepted, is_library_method, optional_classes

State = tuple[th.Tensor, th.Tensor]
LstmStates = Any  # sb3-contrib's RNNStates, which is an optional import. None for a policy without an LSTM


class Sequences(NamedTuple):
    """How a minibatch's rows form sequences. Padding repeats a sequence's last row, and is dropped from all outputs."""

    lstm_states: LstmStates  # at each sequence's first row, cleared where an episode starts there
    padded: th.Tensor  # (n_sequences, longest): the row at each place
    real: th.Tensor  # the places, flattened, that are not padding

    def run(self, features: th.Tensor, state: State, _: Any, lstm: nn.LSTM) -> tuple[th.Tensor, State]:
        """In place of ``_process_sequence``, for rows without padding."""
        outputs, state = lstm(features[self.padded.T], state)
        return outputs.transpose(0, 1).flatten(0, 1)[self.real], state


def is_recurrent_policy(policy: object) -> bool:
    """For a policy or its class."""
    classes = optional_classes("sb3_contrib.common.recurrent.policies", "RecurrentActorCriticPolicy")
    return issubclass(policy if isinstance(policy, type) else type(policy), classes)


def state_shape(policy: BasePolicy, n_envs: int) -> tuple[int, int, int]:
    lstm = cast(nn.LSTM, policy.lstm_actor)
    return lstm.num_layers, n_envs, lstm.hidden_size


def zero_states(policy: BasePolicy, n_envs: int) -> LstmStates:
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    return RNNStates(*map(tuple, th.zeros(2, 2, *state_shape(policy, n_envs), device=policy.device)))


def padding_for(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``Sequences.padded`` and ``Sequences.real``."""
    steps, firsts = np.arange(lengths.max()), np.cumsum(lengths) - lengths
    return firsts[:, None] + np.minimum(steps, lengths[:, None] - 1), np.flatnonzero(steps < lengths[:, None])


def has_stock_sequence_code(policy: BasePolicy, *methods: str) -> bool:
    return all(is_library_method(policy, name) for name in ("_process_sequence", *methods))


@contextmanager
def processing_with(policy: BasePolicy, process: Callable[..., tuple[th.Tensor, State]]) -> Iterator[None]:
    vars(policy)["_process_sequence"] = process
    try:
        yield
    finally:
        del policy._process_sequence


def can_step_by_cells(policy: BasePolicy) -> bool:
    lstms = [module for module in policy.modules() if isinstance(module, nn.LSTM)]
    return has_stock_sequence_code(policy, "forward") and all(
        customisation(lstm, (nn.LSTM,)) is None
        and not (lstm.bidirectional or lstm.proj_size or lstm.batch_first)
        and not is_intercepted([lstm])
        for lstm in lstms
    )


def step_by_cells(
    features: th.Tensor, state: State, episode_starts: th.Tensor, lstm: nn.LSTM
) -> tuple[th.Tensor, State]:
    """In place of ``_process_sequence``, for one step while acting: ``nn.LSTM`` would repack its weights each time."""
    goes_on = (1 - episode_starts)[:, None]
    hidden, cells = [], []
    for layer, weights in enumerate(lstm.all_weights):
        features, cell = th.lstm_cell(features, (goes_on * state[0][layer], goes_on * state[1][layer]), *weights)
        hidden.append(features)
        cells.append(cell)
    return features, (th.stack(hidden), th.stack(cells))
