"""Recognises the models that the fused engine computes exactly, and reads their layers, action head and parameters.

Anything unfamiliar is left to the torch engine.
"""

import os
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_ppo_variants.customisation import (
    adam_customisation,
    customisation,
    has_gradient_hooks,
    is_intercepted,
    optional_classes,
)
from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.objectives.base import Objective, is_formula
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
_HEADS = {"gaussian": at.GAUSSIAN, "categorical": at.CATEGORICAL, "bernoulli": at.BERNOULLI}
_DISTRIBUTIONS = {
    spaces.Box: distributions.DiagGaussianDistribution,
    spaces.Discrete: distributions.CategoricalDistribution,
    spaces.MultiDiscrete: distributions.MultiCategoricalDistribution,
    spaces.MultiBinary: distributions.BernoulliDistribution,
}
_GAUSSIANS = (distributions.DiagGaussianDistribution, distributions.StateDependentNoiseDistribution)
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
    layout = ActionLayout(policy.action_space)
    if is_maskable(policy):  # for which even a Bernoulli choice is a categorical one
        return at.CATEGORICAL, layout.mask_sizes
    ((kind, sizes),) = layout.segments
    return _HEADS[kind], list(sizes)


def parameters_by_part(policy: ActorCriticPolicy) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The actor's, with any ``log_std`` first, and the critic's."""
    actor, critic = ([p for m in modules[::2] for p in (m.weight, m.bias)] for modules in networks(policy).values())
    return [policy.log_std, *actor] if _is_gaussian(policy) else actor, critic


def parameters_in_use(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    return [*chain(*parameters_by_part(policy))]


def _is_gaussian(policy: ActorCriticPolicy) -> bool:
    return isinstance(policy.action_dist, _GAUSSIANS)


def why_not_acting(policy: ActorCriticPolicy) -> str | None:
    """The first reason why the kernels cannot compute this policy's outputs, or None if they can."""
    if os.environ.get("NUMBA_DISABLE_JIT", "") not in ("", "0"):
        return "NUMBA_DISABLE_JIT is set"
    # Each search relies on the earlier ones, and on its own earlier checks, having passed.
    return next(chain(_parts(policy), _layers(policy), _parameters(policy)), None)


def why_unsupported(policy: ActorCriticPolicy, buffer: RolloutBuffer, objective: Objective) -> str | None:
    """The first reason why the fused engine cannot train this model, or None if it can."""
    if reason := why_not_acting(policy) or next(_training(policy), None):
        return reason
    if how := customisation(buffer, buffers.feed_forward_classes()):
        return f"the rollout buffer {how}"
    if hasattr(buffer, "action_masks") != is_maskable(policy):
        return "the rollout buffer and the policy disagree on masks"
    if not is_formula(objective):
        return f"the objective {type(objective).__name__} has its own loss"
    return None


def _unless_stock(what: str, instance: Any, *classes: type) -> Iterator[str]:
    if how := customisation(instance, classes):
        yield f"{what} {how}"


def _parts(policy: ActorCriticPolicy) -> Iterator[str]:
    yield from _unless_stock("the policy", policy, *stock_policy_classes())
    expected: list[type] = [cls for space, cls in _DISTRIBUTIONS.items() if isinstance(policy.action_space, space)]
    if is_maskable(policy):
        expected = [*optional_classes("sb3_contrib.common.maskable.distributions", f"Maskable{expected[0].__name__}")]
    uses_sde = getattr(policy, "use_sde", False)
    expected = [distributions.StateDependentNoiseDistribution] if uses_sde else expected
    yield from _unless_stock("the action distribution", policy.action_dist, *expected)
    if policy.squash_output or getattr(policy.action_dist, "bijector", None):
        yield "the policy squashes its actions"
    if uses_sde and (policy.action_dist.learn_features or policy.action_dist.epsilon != at.SDE_EPSILON):  # type: ignore[attr-defined]
        yield "gSDE learns its features, or has its own epsilon"
    for extractor in {policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor}:
        yield from _flattens(extractor, policy.observation_space)
    yield from _unless_stock("mlp_extractor", policy.mlp_extractor, MlpExtractor)
    for hidden_layers in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        yield from _unless_stock("a network in mlp_extractor", hidden_layers, nn.Sequential)
    if th.is_autocast_enabled("cpu"):
        yield "autocast is on"
    if is_intercepted(list(policy.modules())):
        yield "a module has hooks or is compiled, or torch has global module hooks"


def _flattens(extractor: Any, space: spaces.Space) -> Iterator[str]:
    is_dict = isinstance(space, spaces.Dict)
    yield from _unless_stock("the features extractor", extractor, CombinedExtractor if is_dict else FlattenExtractor)
    if is_dict and list(extractor.extractors) != list(space.keys()):  # type: ignore[attr-defined]
        yield "the features extractor has other keys than the observations"
    for layer in extractor.extractors.values() if is_dict else [extractor.flatten]:
        yield from _unless_stock("a layer of the features extractor", layer, nn.Flatten)


def _layers(policy: ActorCriticPolicy) -> Iterator[str]:
    n_outputs = {"actor": sum(action_head(policy)[1]), "critic": 1}
    for name, modules in networks(policy).items():
        if len(modules) % 2 == 0:
            yield f"the {name}'s layers do not alternate with activations"
        width = get_flattened_obs_dim(policy.observation_space)
        for linear in modules[::2]:
            yield from _unless_stock(f"a layer of the {name}", linear, nn.Linear)
            if linear.bias is None or linear.weight.shape != (len(linear.bias), width) or not linear.weight.numel():
                yield f"a layer of the {name} has no bias, or does not fit the one before"
            width = len(linear.bias)
        if width != n_outputs[name]:
            yield f"the {name} has {width} outputs, not {n_outputs[name]}"
        for activation in modules[1::2]:
            yield from _unless_stock(f"an activation of the {name}", activation, *ACTIVATIONS)
            if getattr(activation, "approximate", "none") != "none":
                yield f"the {name} uses an approximate GELU"


def _parameters(policy: ActorCriticPolicy) -> Iterator[str]:
    if _is_gaussian(policy):
        n_actions, n_features = policy.action_net.weight.shape  # type: ignore[misc]
        if policy.log_std.shape not in (
            [(n_features, n_actions), (n_features, 1)] if policy.use_sde else [(n_actions,)]
        ):
            yield "log_std does not fit the actions"
    in_use = parameters_in_use(policy)
    if sorted(map(id, in_use)) != sorted(map(id, policy.parameters())):
        yield "the policy has tied or extra parameters"
    for parameter in in_use:
        if not parameter.is_cpu:
            yield f"the policy is on {parameter.device}"
        if type(parameter) is not nn.Parameter or parameter.dtype != th.float32:
            yield "a parameter is not a plain float32 one"
        if parameter.is_shared():
            yield "a parameter is in shared memory"
    if len({parameter.data_ptr() for parameter in in_use}) < len(in_use):
        yield "two parameters share their storage"


def _training(policy: ActorCriticPolicy) -> Iterator[str]:
    actors, critics = parameters_by_part(policy)
    for parameter in actors + critics:
        if not parameter.requires_grad and parameter is not policy._parameters.get("log_std"):
            yield "a parameter is frozen"
        if has_gradient_hooks(parameter):
            yield "a parameter has gradient hooks"
    optimizer = policy.optimizer
    if how := adam_customisation(optimizer):
        yield f"the optimizer {how}"
    (group,) = optimizer.param_groups
    if sorted(map(id, group["params"])) != sorted(map(id, actors + critics)):
        yield "the optimizer does not hold exactly the policy's parameters"
    for part in (actors, critics):
        if len({float(optimizer.state.get(p, {}).get("step", 0)) for p in part if p.requires_grad}) > 1:
            yield "Adam has stepped some parameters more often than others"
