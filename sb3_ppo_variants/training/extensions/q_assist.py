"""An action-value network that pulls the actor's mean action uphill."""

from collections.abc import Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ppo_variants.checks import FINITE, NON_NEGATIVE, POSITIVE, check_integer, check_number
from sb3_ppo_variants.engines.eager.batch import Batch
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss

_EPSILON = 1e-8


class QAssist(AuxiliaryLoss):
    """Fits Q(s, a) to the returns, and adds -``coef`` times the mean standardised Q(s, mean action) to the loss.

    :param net_arch: The widths of Q's hidden layers, which follow a features extractor of its own
    :param learning_rate: Q's. None follows the actor's
    :param max_grad_norm: Q's. None means no clipping
    """

    def __init__(
        self,
        coef: float = 0.5,
        net_arch: Sequence[int] = (64, 64),
        learning_rate: float | None = None,
        max_grad_norm: float | None = 0.5,
    ) -> None:
        self.coef = check_number("coef", coef, FINITE)
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of widths, got {net_arch!r}")
        self.net_arch = [check_integer("a width in net_arch", width, 1) for width in net_arch]
        self.learning_rate = (
            None if learning_rate is None else check_number("learning_rate", learning_rate, NON_NEGATIVE)
        )
        self.max_grad_norm = None if max_grad_norm is None else check_number("max_grad_norm", max_grad_norm, POSITIVE)

    def build(self, policy: Any) -> nn.Module:
        if not isinstance(policy.action_space, spaces.Box):
            raise ValueError(f"it needs continuous actions, so it cannot combine with {policy.action_space}")
        extractor = policy.make_features_extractor()
        layers = create_mlp(extractor.features_dim + spaces.flatdim(policy.action_space), 1, self.net_arch, nn.Tanh)
        return nn.ModuleDict({"features": extractor, "q": nn.Sequential(*layers)})

    def loss(self, batch: Batch) -> th.Tensor:
        policy, q = batch.policy, self.network["q"]
        features = self.network["features"](
            preprocess_obs(batch.observations, policy.observation_space, policy.normalize_images)
        )
        fit = (q(th.cat([features, batch.actions], 1)).flatten() - batch.returns).square().mean()
        if len(features) == 1:
            return fit
        # With Q's weights as constants, this term trains the actor alone.
        constants = {name: weight.detach() for name, weight in q.named_parameters()}
        values = th.func.functional_call(q, constants, th.cat([features.detach(), batch.mode_actions], 1))
        std, mean = th.std_mean(values.detach())
        return fit - self.coef * ((values - mean) / (std + _EPSILON)).mean()
