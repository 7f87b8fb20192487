"""Tells library objects that behave as shipped from ones that a user has subclassed or patched."""

import sys
from collections.abc import Collection, Iterable
from functools import cache
from types import FunctionType
from typing import Any

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def customisation(instance: Any, classes: Collection[type]) -> str | None:
    """How ``instance`` departs from a plain instance of one of ``classes``, or None if it does not."""
    cls: type = type(instance)
    if cls not in classes:
        return f"is a {cls.__module__}.{cls.__qualname__}"
    for name in vars(instance).keys() & _methods(cls):
        return f"has its own {name}()"
    for name in methods_that_compute(cls):
        if not _is_library_function(getattr(cls, name)):
            return f"has a patched {cls.__name__}.{name}()"
    return None


def methods_that_compute(cls: type) -> frozenset[str]:
    return _METHODS_THAT_COMPUTE & _methods(cls)


def is_library_method(owner: object, name: str) -> bool:
    """For an instance or a class."""
    if isinstance(owner, type):
        return _is_library_function(getattr(owner, name, None))
    return name not in vars(owner) and is_library_method(type(owner), name)


def _is_library_function(method: object) -> bool:
    # functools.wraps copies a function's name and module, but not its globals.
    return type(method) is FunctionType and method.__globals__.get("__name__", "").startswith(_LIBRARIES)


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """Where torch keeps the hooks that it calls around these modules, global ones included."""
    return [getattr(torch_module, f"_global{name}") for name in _HOOKS] + [
        vars(module)[name] for module in modules for name in _HOOKS
    ]


def is_intercepted(modules: Collection[nn.Module]) -> bool:
    """Whether calling these modules would run a hook, or a compiled ``forward``."""
    return any(hook_tables(modules)) or any(module._compiled_call_impl for module in modules)


def has_gradient_hooks(parameter: th.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def optional_classes(module: str, *names: str) -> tuple[type, ...]:
    """Classes that need sb3-contrib. While their module has not been imported, nothing can be one of them."""
    return tuple(getattr(sys.modules[module], name) for name in names) if module in sys.modules else ()


def adam_customisation(optimizer: th.optim.Optimizer) -> str | None:
    """How an optimizer departs from plain Adam or AdamW with one group, or None if it does not."""
    if how := customisation(optimizer, (th.optim.Adam, th.optim.AdamW)):
        return how
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    if any(hooks) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return "has hooks"
    group, *other_groups = optimizer.param_groups
    if other_groups:
        return "has several parameter groups"
    for option in ("amsgrad", "maximize", "capturable", "differentiable"):
        if group[option]:
            return f"has {option}=True"
    return None if group["eps"] > 0 else "has eps=0"


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.", "sb3_ppo_variants.policies.")
_METHODS_THAT_COMPUTE = frozenset(
    {
        *("forward", "forward_actor", "forward_critic", "extract_features", "_get_action_dist_from_latent"),
        *("evaluate_actions", "predict_values", "get_distribution"),
        *("proba_distribution", "get_actions", "sample", "log_prob", "entropy", "apply_masking", "mode"),
        *("predict", "_predict", "obs_to_tensor", "get_std", "get_noise", "sample_weights", "reset_noise"),
        *("add", "get", "_get_samples", "to_torch", "compute_returns_and_advantage"),
        *("step", "_on_step"),
    }
)


@cache
def _methods(cls: type) -> frozenset[str]:
    return frozenset(name for name in dir(cls) if callable(getattr(cls, name, None)))
