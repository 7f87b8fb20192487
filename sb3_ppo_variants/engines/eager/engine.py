"""The torch engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.buffers import SampleTable
from sb3_ppo_variants.engines.eager.collector import TorchCollector
from sb3_ppo_variants.engines.eager.graphs import WORTH_CAPTURING, can_capture
from sb3_ppo_variants.engines.eager.learner import GraphedLearner, TorchLearner
from sb3_ppo_variants.engines.eager.minibatches import Minibatches
from sb3_ppo_variants.objectives.loss import Loss
from sb3_ppo_variants.policies.inspection import Unvalidated


class TorchEngine:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy

    def reset_noise(self, n_envs: int) -> None:
        self._policy.reset_noise(n_envs)

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[TorchCollector]:
        yield TorchCollector(self._policy, buffer, watched)

    @contextmanager
    def learning(
        self, samples: SampleTable | RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int
    ) -> Iterator[TorchLearner]:
        graphed = (
            isinstance(samples, SampleTable)
            and n_epochs * (len(samples) // batch_size) >= WORTH_CAPTURING
            and can_capture(self._policy)
            and all(term.is_formula for term in loss.terms)
        )
        minibatches = Minibatches(samples, self._policy, batch_size)
        with Unvalidated():
            yield (GraphedLearner if graphed else TorchLearner)(self._policy, minibatches, loss)
