"""Predictions in one kernel call."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.fused import support
from sb3_ppo_variants.engines.fused.collector import NO_MATRICES, Sampler
from sb3_ppo_variants.engines.fused.kernels import passes
from sb3_ppo_variants.engines.fused.kernels.jit import KERNELS
from sb3_ppo_variants.engines.fused.mlp import FusedMlp, floats
from sb3_ppo_variants.engines.fused.storage import WeightsInPlace

_MAX_ROWS = 256
_NUMPY = (np.ndarray, np.generic)


class FusedPredictor:
    """Serves while the policy's structure stays as it is. Threads may share it, since the kernel holds the GIL."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        KERNELS.load()
        self._mlp = FusedMlp(policy, WeightsInPlace(support.parameters_in_use(policy)), _MAX_ROWS)
        self._sampler = Sampler(self._mlp)
        space = policy.observation_space
        self._shape: Any = (
            {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
        )
        self._action_shape = policy.action_space.shape or ()

    def predict(self, observation: Any, deterministic: bool, masks: np.ndarray | None) -> np.ndarray | None:
        """None unless the observation is plainly one, or a batch, of the space's, with a finite distribution."""
        mlp, sampler = self._mlp, self._sampler
        if (batch := _batch_shape(observation, self._shape)) is None or not (n_rows := batch[0] if batch else 1):
            return None
        features = mlp.encode(observation, n_rows)
        legal = at.NO_ROWS if masks is None else floats(masks, (n_rows, sum(mlp.group_sizes)))
        matrices = NO_MATRICES if deterministic else sampler.policys_matrices(n_rows)
        arguments, _, _, actions = sampler.tables(n_rows, deterministic)
        if not passes.act(*arguments, features, legal, matrices, 0):
            return None
        if sampler.convert:
            actions = sampler.convert(actions.reshape(n_rows, *self._action_shape))
        return actions.reshape(batch + self._action_shape)


def _batch_shape(observation: Any, shape: Any) -> tuple[int, ...] | None:
    """``()`` for one observation, and ``(n,)`` for a batch."""
    if isinstance(shape, dict):
        if not isinstance(observation, dict) or observation.keys() != shape.keys():
            return None
        shapes = {_batch_shape(observation[key], part) for key, part in shape.items()}
        return shapes.pop() if len(shapes) == 1 else None
    if type(observation) is int:
        observation = np.int64(observation)
    if not isinstance(observation, _NUMPY) or observation.dtype.kind not in "fiub":
        return None
    return () if observation.shape == shape else observation.shape[:1] if observation.shape[1:] == shape else None
