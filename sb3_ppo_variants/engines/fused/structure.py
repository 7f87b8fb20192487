"""The layers, action head and parameters of a stock MLP policy."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from torch import nn

from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.stock import optional_classes
from sb3_ppo_variants.envs.masks import group_sizes
from sb3_ppo_variants.policies.bounded import MlpTanhPolicy, MultiInputTanhPolicy

#: Each activation's code and parameter.
ACTIVATIONS: dict[type, Callable[[Any], tuple[int, float]]] = {
    nn.Tanh: lambda _: (at.TANH, 0.0),
    nn.ReLU: lambda _: (at.LEAKY_RELU, 0.0),
    nn.LeakyReLU: lambda module: (at.LEAKY_RELU, module.negative_slope),
    nn.ELU: lambda module: (at.ELU, module.alpha),
    nn.GELU: lambda _: (at.GELU, 0.0),
    nn.SiLU: lambda _: (at.SILU, 0.0),
}
_UNMASKED_POLICIES = (ActorCriticPolicy, MultiInputActorCriticPolicy, MlpTanhPolicy, MultiInputTanhPolicy)


def networks(policy: ActorCriticPolicy) -> dict[str, list[Any]]:
    """The actor's and the critic's modules in order: a linear layer, an activation, and so on to the output layer."""
    return {
        "actor": [*policy.mlp_extractor.policy_net, policy.action_net],
        "critic": [*policy.mlp_extractor.value_net, policy.value_net],
    }


def stock_policy_classes() -> tuple[type, ...]:
    return *_UNMASKED_POLICIES, *optional_classes(
        "sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy", "MaskableMultiInputActorCriticPolicy"
    )


def is_maskable(policy: ActorCriticPolicy) -> bool:
    """For a policy of a stock class."""
    return type(policy) not in _UNMASKED_POLICIES


def action_head(policy: ActorCriticPolicy) -> tuple[int, list[int]]:
    """The distribution's code, and how many of the actor's outputs each action dimension takes."""
    space = policy.action_space
    if is_maskable(policy) or isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return at.CATEGORICAL, group_sizes(space)
    return at.GAUSSIAN if isinstance(space, spaces.Box) else at.BERNOULLI, [1] * spaces.flatdim(space)


def parameters_by_part(policy: ActorCriticPolicy) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The actor's, with any ``log_std`` first, and the critic's."""
    actor, critic = ([p for m in modules[::2] for p in (m.weight, m.bias)] for modules in networks(policy).values())
    return [policy.log_std, *actor] if isinstance(policy.action_space, spaces.Box) else actor, critic


def parameters_in_use(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    return [*chain(*parameters_by_part(policy))]
