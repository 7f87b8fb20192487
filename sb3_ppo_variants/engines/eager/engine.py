"""The torch engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.collector import TorchCollector
from sb3_ppo_variants.engines.eager.distributions import Unvalidated
from sb3_ppo_variants.engines.eager.learner import TorchLearner
from sb3_ppo_variants.objectives.loss import Loss


class TorchEngine:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[TorchCollector]:
        yield TorchCollector(self._policy, buffer, watched)

    @contextmanager
    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> Iterator[TorchLearner]:
        with Unvalidated():
            yield TorchLearner(self._policy, buffer, loss, batch_size)
