"""The fused engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.engines.fused import support
from sb3_ppo_variants.engines.fused.blas import blas_threads
from sb3_ppo_variants.engines.fused.collector import FusedCollector, reset_sde_noise
from sb3_ppo_variants.engines.fused.kernels.jit import KERNELS
from sb3_ppo_variants.engines.fused.learner import FusedLearner, PairedLearner
from sb3_ppo_variants.engines.fused.mlp import FusedMlp
from sb3_ppo_variants.engines.fused.storage import FlatStorage
from sb3_ppo_variants.objectives.loss import Loss

# Multiply-adds in the largest matrix product. Below the first, handing the critic to a thread costs about what it
# saves, and below the second, so does waking BLAS's threads.
_WORTH_A_HELPER, _WORTH_THREADS = 2**23, 2**24


class FusedEngine:
    """For a policy that ``support.why_unsupported`` has just passed.

    :param previous: Its flat storage is kept, if that still fits
    """

    def __init__(
        self, policy: ActorCriticPolicy, generator: np.random.Generator, previous: "FusedEngine | None"
    ) -> None:
        KERNELS.load()
        self._policy, self._generator = policy, generator
        actors, critics = support.parameters_by_part(policy)
        fits = previous and previous._storage.holds(actors + critics)
        self._storage: FlatStorage = previous._storage if previous and fits else FlatStorage(actors, critics)

    def reset_noise(self, n_envs: int) -> None:
        reset_sde_noise(self._policy, n_envs, self._generator)

    def mlp(self, max_rows: int) -> FusedMlp:
        self._storage.adopt_weights()
        return FusedMlp(self._policy, self._storage, max_rows)

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[FusedCollector]:
        with blas_threads(self._threads(buffer.n_envs, _WORTH_THREADS)):
            yield FusedCollector(self.mlp(buffer.buffer_size * buffer.n_envs), buffer, watched, self._generator)

    @contextmanager
    def learning(
        self, samples: SampleTable | RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int
    ) -> Iterator[FusedLearner]:
        assert isinstance(samples, SampleTable)
        self._storage.adopt_adam_state(self._policy.optimizer)
        rows = min(batch_size, len(samples))
        mlp = self.mlp(rows)
        helped = self._threads(rows, _WORTH_A_HELPER) > 1
        threads = self._threads(min(rows, len(mlp.work)), _WORTH_THREADS)
        helped = helped and threads <= 2
        with blas_threads(1 if helped else threads), ThreadPoolExecutor(1) if helped else nullcontext() as helper:
            arguments = (mlp, samples, loss, batch_size, self._generator)
            learner = PairedLearner(helper, *arguments) if helper else FusedLearner(*arguments)
            yield learner
            learner.publish_gradients()

    def _threads(self, rows: int, threshold: int) -> int:
        return th.get_num_threads() if rows * self._storage.largest_size >= threshold else 1
