"""Losses that are added to PPO's, with parameters of their own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.utils._pytree import tree_map_only

from sb3_ppo_variants.objectives.loss import Batch, Comparison, Evaluated, Term
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.settings import Settings


class AuxiliaryLoss(Extension, ABC):
    """Subclass it and write ``loss``, and ``build`` if it has parameters. It runs on the torch engine.

    The loss's gradient reaches the policy together with PPO's. ``network`` gets its own Adam and its own clipping,
    steps whenever the actor does, and is saved with the model.
    """

    #: Of ``network``. None follows the actor's.
    learning_rate: float | None = None
    #: Of ``network``. None means no clipping.
    max_grad_norm: float | None = 0.5
    #: What ``build`` returned, on the policy's device.
    network: Any = None
    optimizer: th.optim.Optimizer | None = None

    def build(self, policy: ActorCriticPolicy) -> nn.Module | None:
        """The network that holds this loss's own parameters. It must not hold the policy's."""
        return None

    @abstractmethod
    def loss(self, batch: Batch) -> th.Tensor:
        """One number, with its coefficient applied."""

    def setup(self, policy: ActorCriticPolicy, settings: Settings) -> None:
        network = self.build(policy)
        self.network = None if network is None else network.to(policy.device)
        if set(map(id, self.parameters())) & set(map(id, policy.parameters())):
            raise ValueError("build returned some of the policy's own parameters: use those through batch.policy")
        self.optimizer = th.optim.Adam(self.parameters()) if self.parameters() else None

    def parameters(self) -> list[th.Tensor]:
        return [] if self.network is None else [p for p in self.network.parameters() if p.requires_grad]

    def terms(self) -> list[Term]:
        return [_AuxiliaryTerm(self)]

    def clip_gradients(self) -> float:
        limit = np.inf if self.max_grad_norm is None else self.max_grad_norm
        return nn.utils.clip_grad_norm_(self.parameters(), limit).item() if self.optimizer else 0.0

    def step(self, actor_rate: float) -> None:
        if self.optimizer:
            self.optimizer.param_groups[0]["lr"] = actor_rate if self.learning_rate is None else self.learning_rate
            self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()["state"] if self.optimizer else {}
        state = {
            "network": {} if self.network is None else dict(self.network.state_dict()),
            "adam": {str(index): values for index, values in moments.items()},
        }
        return tree_map_only(th.Tensor, lambda tensor: tensor.cpu().numpy().copy(), state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = tree_map_only(np.ndarray, th.tensor, state)
        if self.network is not None:
            self.network.load_state_dict(state["network"])
        if self.optimizer:
            moments = {int(index): values for index, values in state["adam"].items()}
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})

    def __getstate__(self) -> dict[str, Any]:
        """These two are saved as arrays, and each model builds its own."""
        return {name: value for name, value in vars(self).items() if name not in ("network", "optimizer")}


@dataclass(frozen=True, eq=False)
class _AuxiliaryTerm(Term):
    owner: AuxiliaryLoss
    needs_mode = True

    def evaluate(self, batch: Batch, reference: Comparison) -> Evaluated:
        if self.owner.optimizer:
            self.owner.optimizer.zero_grad()
        loss = self.owner.loss(batch)
        if getattr(loss, "shape", None) != ():
            name = type(self.owner).__name__
            raise ValueError(f"{name}.loss must return a tensor of shape (), got {getattr(loss, 'shape', loss)!r}")
        return loss, {"auxiliary_loss": loss}
