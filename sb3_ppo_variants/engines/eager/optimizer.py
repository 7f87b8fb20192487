"""Optimizer steps with less Python around them, which for a small network is most of their cost."""

from typing import Any

import torch as th
from torch.optim.adam import adam

from sb3_ppo_variants.customisation import adam_customisation


class Stepper:
    """Serves one update. Plain Adam on the CPU runs as torch's fused kernel; any other optimizer runs as it is."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._group = optimizer.param_groups[0]
        self._parameters: list[th.Tensor] = self._group["params"]
        self._plain = adam_customisation(optimizer) is None and all(
            p.is_cpu and p.dtype == th.float32 and _is_dense(p) for p in self._parameters
        )
        self._moments: dict[int, tuple[th.Tensor, th.Tensor, th.Tensor]] = {}

    def zero_grad(self) -> None:
        if not self._plain:
            return self._optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None

    def step_part(self, others: list[Any], rate: float | None) -> None:
        """Step all but ``others``. A gradient of zero would not stop Adam, but having none does."""
        groups = self._optimizer.param_groups
        gradients, rates = [parameter.grad for parameter in others], [group["lr"] for group in groups]
        for parameter in others:
            parameter.grad = None
        for group in groups if rate is not None else ():
            group["lr"] = rate
        try:
            self.step()
        finally:
            for parameter, gradient in zip(others, gradients, strict=True):
                parameter.grad = gradient
            for group, own_rate in zip(groups, rates, strict=True):
                group["lr"] = own_rate

    def step(self) -> None:
        parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
        if not (self._plain and parameters and all(map(self._has_moments, parameters))):
            self._optimizer.step()
            return
        means, squares, step_counts = map(list, zip(*(self._moments[id(p)] for p in parameters), strict=True))
        group = self._group
        with th.no_grad():
            adam(
                parameters,
                [parameter.grad for parameter in parameters],  # type: ignore[misc]
                means,
                squares,
                [],
                step_counts,
                fused=True,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in _OPTIONS},
            )

    def _has_moments(self, parameter: th.Tensor) -> bool:
        """False until the optimizer's own first step has made them, in the parameter's own memory layout."""
        if id(parameter) not in self._moments:
            state = self._optimizer.state.get(parameter)
            if not state or any(state[key].stride() != parameter.stride() for key in ("exp_avg", "exp_avg_sq")):
                return False
            self._moments[id(parameter)] = state["exp_avg"], state["exp_avg_sq"], state["step"]
        return True


def _is_dense(tensor: th.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=th.channels_last)


_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
