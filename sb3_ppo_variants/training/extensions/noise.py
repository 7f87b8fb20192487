"""Gaussian noise on gradients and on parameters."""

from typing import Any

import numpy as np
import torch as th

from sb3_ppo_variants.checks import NON_NEGATIVE, check_number
from sb3_ppo_variants.training.extensions.base import Extension, trainable


class _Noise(Extension):
    def __init__(self, std: float = 0.05) -> None:
        self.std = check_number("std", std, NON_NEGATIVE)

    def setup(self, model: Any) -> None:
        # A generator of its own, since ranks must add the same noise while they explore differently.
        seed = np.random.randint(2**31) if model.seed is None else model.seed
        self._generator = np.random.default_rng([seed, *type(self).__name__.encode()])

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]

    def _perturb(self, tensors: list[th.Tensor]) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        noise = th.from_numpy(self._generator.standard_normal(sum(sizes), np.float32)).to(tensors[0].device)
        with th.no_grad():
            parts = [part.view(tensor.shape) for part, tensor in zip(noise.split(sizes), tensors, strict=True)]
            th._foreach_add_(tensors, parts, alpha=self.std)


class GradientNoise(_Noise):
    """Adds N(0, ``std``^2) to each gradient of the policy, after clipping."""

    edits_gradients = True

    def edit_gradients(self, gradients: list[th.Tensor]) -> None:
        self._perturb(gradients)


class ParameterNoise(_Noise):
    """Adds N(0, ``std``^2) to each trainable weight of the policy before each rollout. It is not taken off again."""

    def before_rollout(self, policy: Any) -> None:
        self._perturb(trainable(policy))
