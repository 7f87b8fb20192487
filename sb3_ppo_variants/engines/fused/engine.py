"""The fused engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.fused import support
from sb3_ppo_variants.engines.fused.blas import blas_threads
from sb3_ppo_variants.engines.fused.collector import FusedCollector
from sb3_ppo_variants.engines.fused.kernels.jit import KERNELS
from sb3_ppo_variants.engines.fused.learner import FusedLearner
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.fused.storage import FlatStorage
from sb3_ppo_variants.objectives.loss import Loss

# Multiply-adds in the largest matrix product. Below this, waking BLAS threads costs about what they save.
_WORTH_THREADS = 2**24


class FusedEngine:
    """For a policy that ``support.why_unsupported`` has just passed."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        KERNELS.load()
        self._policy = policy
        self._storage = FlatStorage(support.parameters_in_use(policy))

    def serves(self, policy: ActorCriticPolicy) -> bool:
        """Whether the flat storage still fits."""
        known = list(zip(map(id, self._storage.parameters), self._storage.shapes, strict=True))
        return policy is self._policy and known == [(id(p), p.shape) for p in support.parameters_in_use(policy)]

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[FusedCollector]:
        with self._mlp(buffer.n_envs) as mlp:
            yield FusedCollector(mlp, buffer)

    @contextmanager
    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> Iterator[FusedLearner]:
        self._storage.adopt_adam_state(self._policy.optimizer)
        with self._mlp(min(batch_size, buffer.buffer_size * buffer.n_envs)) as mlp:
            learner = FusedLearner(mlp, self._policy.optimizer, buffer, loss, batch_size)
            yield learner
            learner.publish_gradients()

    @contextmanager
    def _mlp(self, max_rows: int) -> Iterator[FusedMlp]:
        self._storage.adopt_weights()
        largest_product = max_rows * max(shape.numel() for shape in self._storage.shapes)
        with blas_threads(th.get_num_threads() if largest_product >= _WORTH_THREADS else 1):
            yield FusedMlp(self._policy, self._storage, max_rows)
