"""Finds by autograd which parameters the actor and the critic use, whatever the policy calls its layers."""

import copy
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import distributions as td
from torch import nn

from sb3_ppo_variants.policies.recurrence import is_recurrent_policy, zero_states


class Unvalidated:
    """Turns off torch's argument checks, each a host sync, where other checks of finiteness stand in."""

    def __enter__(self) -> None:
        self._was_on = td.Distribution._validate_args
        td.Distribution.set_default_validate_args(False)

    def __exit__(self, *_: object) -> None:
        td.Distribution.set_default_validate_args(self._was_on)


def split_parameters(policy: ActorCriticPolicy) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters of the actor, which takes any that neither uses, and of the critic.

    :raises ValueError: If they share one
    """
    named = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    space = copy.deepcopy(policy.observation_space)
    space.seed(0)
    sample = space.sample()
    observation, _ = policy.obs_to_tensor(sample if isinstance(sample, dict) else np.asarray(sample))
    memory = (zero_states(policy, 1), th.zeros(1, device=policy.device)) if is_recurrent_policy(policy) else ()
    was_training = policy.training
    policy.set_training_mode(False)
    with Unvalidated():
        with th.enable_grad():
            _, values, log_probs, *_ = policy(observation, *memory, deterministic=True)
        actors, critics = _used_by(log_probs), _used_by(values)
        with th.no_grad():
            policy(observation, *memory, deterministic=True)  # a policy that holds a graph cannot be copied
    policy.set_training_mode(was_training)
    if shared := [name for name, parameter in named.items() if id(parameter) in actors & critics]:
        raise ValueError(f"the actor and the critic share the trainable {shared[0]}")
    return [p for p in named.values() if id(p) not in critics], [p for p in named.values() if id(p) in critics]


def _used_by(output: th.Tensor) -> set[int]:
    """The ids of the graph's leaves. A backward pass would run the user's hooks, and cuDNN refuses one in this mode."""
    seen: set[Any] = set()
    pending = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
