"""CUDA graphs: a small network's time on a GPU is in launching kernels, and a graph launches them all at once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions, policies, torch_layers
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.utils._pytree import tree_map

from sb3_ppo_variants.customisation import customisation, has_gradient_hooks, is_intercepted
from sb3_ppo_variants.policies import bounded

#: Calls below which capturing costs more than replaying saves.
WORTH_CAPTURING = 32

# A replay skips all Python, so it serves only code that is known to neither branch on values nor keep state.
_STATELESS = (
    *(policies.ActorCriticPolicy, policies.ActorCriticCnnPolicy, policies.MultiInputActorCriticPolicy),
    *bounded.ALIASES.values(),
    *(torch_layers.FlattenExtractor, torch_layers.NatureCNN, torch_layers.CombinedExtractor, torch_layers.MlpExtractor),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.Conv2d),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
    *(distributions.DiagGaussianDistribution, distributions.CategoricalDistribution),
    *(distributions.MultiCategoricalDistribution, distributions.BernoulliDistribution),
)


def can_capture(policy: ActorCriticPolicy) -> bool:
    return (
        policy.device.type == "cuda"
        and not th.is_autocast_enabled("cuda")
        and not any(customisation(each, _STATELESS) for each in (*policy.modules(), policy.action_dist))
        and not is_intercepted(list(policy.modules()))
        and not any(map(has_gradient_hooks, policy.parameters()))
        and _has_only_boxes(policy.observation_space)
    )


def _has_only_boxes(space: spaces.Space) -> bool:
    """One-hot encoding checks its indices on the host."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return all(isinstance(part, spaces.Box | spaces.MultiBinary) for part in parts)


class Replay:
    """Calls ``function`` on tensors shaped as ``example``. Each call overwrites the outputs of the one before."""

    def __init__(self, function: Callable[[Any], Any], example: Any, device: th.device) -> None:
        self._inputs = tree_map(lambda tensor: tensor.to(device, copy=True), example)
        self._graph = th.cuda.CUDAGraph()
        with th.cuda.device(device):
            stream = _stream_on(device)
            stream.wait_stream(th.cuda.current_stream())
            # Libraries set themselves up on first use, which cannot be captured. The run's draws stay as they were.
            with th.cuda.stream(stream), th.random.fork_rng([device]):
                function(self._inputs)
            th.cuda.current_stream().wait_stream(stream)
            with th.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = function(self._inputs)

    def __call__(self, inputs: Any) -> Any:
        tree_map(lambda held, new: held.copy_(new, non_blocking=True), self._inputs, inputs)
        self._graph.replay()
        return self._outputs


@cache
def _stream_on(device: th.device) -> th.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has met."""
    return th.cuda.Stream(device)
