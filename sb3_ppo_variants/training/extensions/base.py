"""The points at which the loops call an extension."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch as th

from sb3_ppo_variants.checks import option_names
from sb3_ppo_variants.engines.interface import MinibatchStats


class Extension:
    """Each hook does nothing unless it is overridden. A model works on a shallow copy of the object."""

    #: Whether ``actor_rate`` reads the exact KL.
    needs_kl = False
    #: Whether ``reference_weights`` changes the weights.
    moves_reference = False
    #: Whether ``edit_gradients`` does anything.
    edits_gradients = False

    def setup(self, model: Any) -> None:
        """Start afresh on a model whose policy has just been built.

        :raises ValueError: If this cannot work with it
        """

    def before_rollout(self, policy: Any) -> None:
        """Called after the callbacks' ``on_rollout_start``."""

    def reference_weights(self, policy: Any) -> AbstractContextManager[None]:
        """Within this, the policy holds the weights that the update's trust region is centred on."""
        return nullcontext()

    def actor_rate(self, rate: float, stats: MinibatchStats) -> float:
        """The learning rate for the step on this minibatch."""
        return rate

    def edit_gradients(self, gradients: list[th.Tensor]) -> None:
        """Called between clipping and the step."""

    def after_update(self, policy: Any) -> None:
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


def trainable(policy: Any) -> list[th.Tensor]:
    return [parameter for parameter in policy.parameters() if parameter.requires_grad]
