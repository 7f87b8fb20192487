"""The fused engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.fused import structure
from sb3_ppo_variants.engines.fused.blas import blas_threads
from sb3_ppo_variants.engines.fused.collector import FusedCollector
from sb3_ppo_variants.engines.fused.kernels.jit import KERNELS
from sb3_ppo_variants.engines.fused.learner import FusedLearner
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.fused.paired_learner import PairedLearner
from sb3_ppo_variants.engines.fused.storage import FlatStorage
from sb3_ppo_variants.objectives.loss import Loss

# Multiply-adds in the largest matrix product. Below the first, handing the critic to a thread costs about what it
# saves, and below the second, so does waking BLAS's threads.
_WORTH_A_HELPER, _WORTH_THREADS = 2**23, 2**24


class FusedEngine:
    """For a policy that ``support.why_unsupported`` has just passed."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        KERNELS.load()
        self._policy = policy
        self._storage = FlatStorage(*structure.parameters_by_part(policy))

    def serves(self, policy: ActorCriticPolicy) -> bool:
        """Whether the flat storage still fits."""
        known = list(zip(map(id, self._storage.parameters), self._storage.shapes, strict=True))
        return policy is self._policy and known == [(id(p), p.shape) for p in structure.parameters_in_use(policy)]

    def mlp(self, max_rows: int) -> FusedMlp:
        self._storage.adopt_weights()
        return FusedMlp(self._policy, self._storage, max_rows)

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[FusedCollector]:
        with blas_threads(self._threads(buffer.n_envs, _WORTH_THREADS)):
            yield FusedCollector(self.mlp(buffer.buffer_size * buffer.n_envs), buffer, watched)

    @contextmanager
    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int) -> Iterator[FusedLearner]:
        self._storage.adopt_adam_state(self._policy.optimizer)
        rows = min(batch_size, buffer.buffer_size * buffer.n_envs)
        mlp = self.mlp(rows)
        helped = self._threads(rows, _WORTH_A_HELPER) > 1
        threads = self._threads(min(rows, len(mlp.work)), _WORTH_THREADS)
        helped = helped and threads <= 2
        with blas_threads(1 if helped else threads), ThreadPoolExecutor(1) if helped else nullcontext() as helper:
            arguments = (mlp, buffer, loss, batch_size)
            learner = PairedLearner(helper, *arguments) if helper else FusedLearner(*arguments)
            yield learner
            learner.publish_gradients()

    def _threads(self, rows: int, threshold: int) -> int:
        return th.get_num_threads() if rows * self._storage.largest_size >= threshold else 1
