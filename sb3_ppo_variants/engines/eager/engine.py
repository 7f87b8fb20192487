"""The torch engine's set-up around a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.engines.eager.collector import TorchCollector
from sb3_ppo_variants.engines.eager.distributions import Unvalidated
from sb3_ppo_variants.engines.eager.learner import TorchLearner
from sb3_ppo_variants.engines.stock import customisation
from sb3_ppo_variants.objectives.loss import Loss


class TorchEngine:
    def __init__(self, policy: ActorCriticPolicy) -> None:
        self._policy = policy

    @contextmanager
    def collecting(self, buffer: RolloutBuffer, watched: bool) -> Iterator[TorchCollector]:
        yield TorchCollector(self._policy, buffer, watched)

    @contextmanager
    def learning(self, buffer: RolloutBuffer, loss: Loss, batch_size: int) -> Iterator[TorchLearner]:
        with Unvalidated(), _single_kernel_adam(self._policy.optimizer):
            yield TorchLearner(self._policy, buffer, loss, batch_size)


@contextmanager
def _single_kernel_adam(optimizer: th.optim.Optimizer) -> Iterator[None]:
    """Use torch's fused Adam on the CPU, where its default is a Python loop. The saved options stay the user's."""
    groups = []
    if customisation(optimizer, (th.optim.Adam, th.optim.AdamW)) is None:
        groups = [
            group
            for group in optimizer.param_groups
            if group["fused"] is None
            and group["foreach"] is None
            and not (group["differentiable"] or group["capturable"])
            and all(p.is_cpu and p.dtype == th.float32 and p.is_contiguous() for p in group["params"])
        ]
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None
