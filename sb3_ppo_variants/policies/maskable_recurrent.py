"""sb3-contrib's LSTM policies, with action masks laid out as its maskable policies take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)
from stable_baselines3.common.distributions import Distribution

Masks = np.ndarray | th.Tensor | None
# Finite, so that its product with a zero probability is zero.
_CERTAINTY = 1e8


class MaskableRecurrentPolicy(RecurrentActorCriticPolicy):
    """Each method that yields a distribution also takes ``action_masks``."""

    _masks: Masks = None

    def forward(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().forward(*args, **kwargs)

    def evaluate_actions(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().evaluate_actions(*args, **kwargs)

    def get_distribution(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().get_distribution(*args, **kwargs)

    def predict(self, *args: Any, action_masks: Masks = None, **kwargs: Any) -> Any:
        with self._masking(action_masks):
            return super().predict(*args, **kwargs)

    @contextmanager
    def _masking(self, masks: Masks) -> Iterator[None]:
        """The parent's methods have no argument to hand masks down by. A nested call keeps the outer one's."""
        outer = self._masks
        self._masks = outer if masks is None else masks
        try:
            yield
        finally:
            self._masks = outer

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Distribution:
        if self._masks is None:
            return super()._get_action_dist_from_latent(latent_pi)
        logits = self.action_net(latent_pi)
        legal = th.as_tensor(self._masks, dtype=th.bool, device=logits.device)
        if isinstance(self.action_space, spaces.MultiBinary):
            may_be_off, may_be_on = legal.reshape(*logits.shape, 2).unbind(-1)
            logits = logits.where(may_be_off, _CERTAINTY).where(may_be_on, -_CERTAINTY)
        else:
            logits = logits.where(legal.reshape(logits.shape), -_CERTAINTY)
        return self.action_dist.proba_distribution(action_logits=logits)


class MaskableRecurrentCnnPolicy(MaskableRecurrentPolicy, RecurrentActorCriticCnnPolicy):
    """For images."""


class MaskableRecurrentMultiInputPolicy(MaskableRecurrentPolicy, RecurrentMultiInputActorCriticPolicy):
    """For Dict observations."""
