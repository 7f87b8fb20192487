"""Recognises the models that the fused engine computes exactly. Anything unfamiliar is left to the torch engine."""

from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import nn
from torch.nn.modules import module as torch_module

from sb3_ppo_variants.engines import buffers
from sb3_ppo_variants.engines.fused import layout as at
from sb3_ppo_variants.engines.stock import adam_customisation, customisation, optional_classes
from sb3_ppo_variants.envs.masks import group_sizes
from sb3_ppo_variants.objectives.base import FormulaObjective, Objective
from sb3_ppo_variants.objectives.formulas import POLICY_FORMULAS

#: Each activation's code and parameter.
ACTIVATIONS: dict[type, Callable[[Any], tuple[int, float]]] = {
    nn.Tanh: lambda _: (at.TANH, 0.0),
    nn.ReLU: lambda _: (at.LEAKY_RELU, 0.0),
    nn.LeakyReLU: lambda module: (at.LEAKY_RELU, module.negative_slope),
    nn.ELU: lambda module: (at.ELU, module.alpha),
    nn.GELU: lambda _: (at.GELU, 0.0),
    nn.SiLU: lambda _: (at.SILU, 0.0),
}

_DISTRIBUTIONS = {
    spaces.Box: distributions.DiagGaussianDistribution,
    spaces.Discrete: distributions.CategoricalDistribution,
    spaces.MultiDiscrete: distributions.MultiCategoricalDistribution,
    spaces.MultiBinary: distributions.BernoulliDistribution,
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def why_unsupported(policy: ActorCriticPolicy, buffer: RolloutBuffer, objective: Objective) -> str | None:
    """The first reason why the fused engine cannot serve this model, or None if it can."""
    for find_reasons in (_parts, _layers, _parameters, _optimizer):
        # Each search relies on the earlier ones, and on its own earlier checks, having passed.
        for reason in find_reasons(policy):
            return reason
    if how := customisation(buffer, buffers.flat_classes()):
        return f"the rollout buffer {how}"
    if hasattr(buffer, "action_masks") != is_maskable(policy):
        return "the rollout buffer and the policy disagree on masks"
    if not (
        isinstance(objective, FormulaObjective)
        and getattr(objective.loss, "__func__", None) is FormulaObjective.loss
        and objective.formula()[0] in POLICY_FORMULAS
    ):
        return f"the objective {type(objective).__name__} has its own loss"
    return None


def networks(policy: ActorCriticPolicy) -> dict[str, list[Any]]:
    """The actor's and the critic's modules in order: a linear layer, an activation, and so on to the output layer."""
    return {
        "actor": [*policy.mlp_extractor.policy_net, policy.action_net],
        "critic": [*policy.mlp_extractor.value_net, policy.value_net],
    }


def stock_policy_classes() -> tuple[type, ...]:
    return ActorCriticPolicy, *optional_classes("sb3_contrib.common.maskable.policies", "MaskableActorCriticPolicy")


def is_maskable(policy: ActorCriticPolicy) -> bool:
    """For a policy of a stock class."""
    return type(policy) is not ActorCriticPolicy


def action_head(policy: ActorCriticPolicy) -> tuple[int, list[int]]:
    """The distribution's code, and how many of the actor's outputs each action dimension takes."""
    space = policy.action_space
    if is_maskable(policy) or isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return at.CATEGORICAL, group_sizes(space)
    return at.GAUSSIAN if isinstance(space, spaces.Box) else at.BERNOULLI, [1] * spaces.flatdim(space)


def _unless_stock(what: str, instance: Any, *classes: type) -> Iterator[str]:
    if how := customisation(instance, classes):
        yield f"{what} {how}"


def _parts(policy: ActorCriticPolicy) -> Iterator[str]:
    yield from _unless_stock("the policy", policy, *stock_policy_classes())
    if getattr(policy, "use_sde", False):
        yield "the policy uses gSDE"
    expected: list[type] = [cls for space, cls in _DISTRIBUTIONS.items() if isinstance(policy.action_space, space)]
    if is_maskable(policy):
        expected = [*optional_classes("sb3_contrib.common.maskable.distributions", f"Maskable{expected[0].__name__}")]
    yield from _unless_stock("the action distribution", policy.action_dist, *expected)
    for extractor in {policy.features_extractor, policy.pi_features_extractor, policy.vf_features_extractor}:
        yield from _unless_stock("the features extractor", extractor, FlattenExtractor)
        yield from _unless_stock("the features extractor's layer", extractor.flatten, nn.Flatten)
    yield from _unless_stock("mlp_extractor", policy.mlp_extractor, MlpExtractor)
    for hidden_layers in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        yield from _unless_stock("a network in mlp_extractor", hidden_layers, nn.Sequential)
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _HOOKS):
        yield "torch has global module hooks"
    if th.is_autocast_enabled("cpu"):
        yield "autocast is on"
    for module in policy.modules():
        if any(map(vars(module).get, _HOOKS)) or module._compiled_call_impl:
            yield f"a {type(module).__name__} has hooks or is compiled"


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


def parameters_in_use(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    """The actor's parameters, then the critic's."""
    actor, critic = ([p for m in modules[::2] for p in (m.weight, m.bias)] for modules in networks(policy).values())
    return [*([policy.log_std] if isinstance(policy.action_space, spaces.Box) else []), *actor, *critic]


def _parameters(policy: ActorCriticPolicy) -> Iterator[str]:
    if isinstance(policy.action_space, spaces.Box) and policy.log_std.shape != (spaces.flatdim(policy.action_space),):
        yield "log_std is not one number an action dimension"
    in_use = parameters_in_use(policy)
    if sorted(map(id, in_use)) != sorted(map(id, policy.parameters())):
        yield "the policy has tied or extra parameters"
    for parameter in in_use:
        if not parameter.is_cpu:
            yield f"the policy is on {parameter.device}"
        if type(parameter) is not nn.Parameter or parameter.dtype != th.float32:
            yield "a parameter is not a plain float32 one"
        if not parameter.requires_grad:
            yield "a parameter is frozen"
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield "a parameter has gradient hooks"
        if parameter.is_shared():
            yield "a parameter is in shared memory"
    if len({parameter.data_ptr() for parameter in in_use}) < len(in_use):
        yield "two parameters share their storage"


def _optimizer(policy: ActorCriticPolicy) -> Iterator[str]:
    optimizer = policy.optimizer
    if how := adam_customisation(optimizer):
        yield f"the optimizer {how}"
    (group,) = optimizer.param_groups
    if sorted(map(id, group["params"])) != sorted(map(id, parameters_in_use(policy))):
        yield "the optimizer does not hold exactly the policy's parameters"
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in group["params"]}) > 1:
        yield "Adam has stepped some parameters more often than others"
