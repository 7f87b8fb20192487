"""The torch engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.collector import TorchCollector
from sb3_ppo_variants.engines.eager.distributions import Unvalidated
from sb3_ppo_variants.engines.eager.graphed_learner import GraphedLearner
from sb3_ppo_variants.engines.eager.graphs import WORTH_CAPTURING, can_capture
from sb3_ppo_variants.engines.eager.learner import TorchLearner
from sb3_ppo_variants.engines.stock import customisation
from sb3_ppo_variants.objectives.base import is_formula
from sb3_ppo_variants.objectives.loss import Loss


class TorchEngine:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[TorchCollector]:
        yield TorchCollector(self._policy, buffer, watched)

    @contextmanager
    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int, n_epochs: int) -> Iterator[TorchLearner]:
        n_minibatches = n_epochs * (buffer.buffer_size * buffer.n_envs // batch_size)
        graphed = (
            n_minibatches >= WORTH_CAPTURING
            and can_capture(self._policy)
            and is_formula(loss.objective)
            and not loss.auxiliary
        )
        graphed = graphed and not customisation(buffer, (RolloutBuffer, DictRolloutBuffer))
        with Unvalidated():
            yield (GraphedLearner if graphed else TorchLearner)(self._policy, buffer, loss, batch_size)
