"""The points at which the trainer and the loops call an extension."""

from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ppo_variants.checks import option_names
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.objectives.loss import Reference, Term
from sb3_ppo_variants.training.settings import Settings


class Extension:
    """Each hook does nothing unless it is overridden, and they stand in the order of their calls.

    A model works on a shallow copy of the object.
    """

    #: Whether ``actor_rate`` reads the exact KL.
    needs_kl = False
    #: Whether ``edit_gradients`` does anything.
    edits_gradients = False

    @property
    def weight_share(self) -> float | None:
        """If it is a number, ranks step alone, and after each update move this far towards their average weights."""
        return None

    def setup(self, policy: ActorCriticPolicy, settings: Settings) -> None:
        """Start afresh on a policy.

        :raises ValueError: If this cannot work with it
        """

    def parameters(self) -> list[th.Tensor]:
        """Trainable parameters of its own, which ranks keep alike as they do the policy's."""
        return []

    def before_rollout(self, policy: ActorCriticPolicy) -> None:
        """Called after the callbacks' ``on_rollout_start``."""

    def terms(self) -> list[Term]:
        """To add to the loss. With any, the model runs on the torch engine."""
        return []

    def reference(self, policy: ActorCriticPolicy) -> Reference | None:
        """What the coming update's objective measures against, in place of the old policy."""
        return None

    def actor_rate(self, rate: float, stats: MinibatchStats | None) -> float:
        """The learning rate for the step on this minibatch. ``stats`` is None if only the critic steps."""
        return rate

    def clip_gradients(self) -> float:
        """Clip the gradients of ``parameters``, and return their norm before that. Called when the actor steps."""
        return 0.0

    def step(self, actor_rate: float) -> None:
        """Step ``parameters``. Called when the actor steps."""

    def edit_gradients(self, gradients: list[th.Tensor]) -> None:
        """Called with the policy's gradients, between their clipping and its step."""

    def after_update(self, policy: ActorCriticPolicy) -> None:
        pass

    def logs(self) -> dict[str, float]:
        """Values to record under ``train/``, read after each update."""
        return {}

    def options(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name: getattr(self, name) for name in option_names(type(self))}

    def state_dict(self) -> dict[str, Any]:
        """What has changed since ``setup``, as numbers and NumPy arrays."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def trainable(policy: ActorCriticPolicy) -> dict[str, th.Tensor]:
    """By name. They share the parameters' memory, but take no part in autograd."""
    return {name: parameter.data for name, parameter in policy.named_parameters() if parameter.requires_grad}
