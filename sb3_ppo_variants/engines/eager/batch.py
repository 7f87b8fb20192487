"""What an auxiliary loss sees of a minibatch."""

from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs


@dataclass(frozen=True)
class Batch:
    """Each tensor has a row a sample. The last three come from the current weights, and carry their gradients."""

    policy: Any
    observations: PyTorchObs  # as the buffer holds them, before the policy's preprocessing
    actions: th.Tensor
    returns: th.Tensor
    advantages: th.Tensor  # normalised if the model normalises them
    values: th.Tensor
    log_probs: th.Tensor
    mode_actions: th.Tensor  # the likeliest actions: for a Gaussian, its mean
