"""Optimizer steps with less Python around them, which for a small network is most of their cost."""

import torch as th
from torch.optim.adam import adam

from sb3_ppo_variants.engines.stock import adam_customisation


class Stepper:
    """Serves one update. Plain Adam on the CPU runs as torch's fused kernel; any other optimizer runs as it is."""

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._group = optimizer.param_groups[0]
        self._parameters: list[th.Tensor] = self._group["params"]
        self._plain = adam_customisation(optimizer) is None and all(
            p.is_cpu and p.dtype == th.float32 and p.is_contiguous() for p in self._parameters
        )
        self._state: list[list[th.Tensor]] | None = None

    def zero_grad(self) -> None:
        if not self._plain:
            return self._optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if not (self._plain and len(gradients) == len(self._parameters) and self._find_state()):
            self._optimizer.step()
            return
        assert self._state is not None
        means, squares, step_counts = self._state
        group = self._group
        with th.no_grad():
            adam(
                self._parameters,
                gradients,
                means,
                squares,
                [],
                step_counts,
                fused=True,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{key: group[key] for key in _OPTIONS},
            )

    def _find_state(self) -> bool:
        """False until the optimizer's own first step has made it."""
        if self._state is None:
            states = [self._optimizer.state.get(parameter) for parameter in self._parameters]
            if all(state and state["exp_avg"].is_contiguous() for state in states):
                self._state = [[state[key] for state in states if state] for key in ("exp_avg", "exp_avg_sq", "step")]
        return self._state is not None


_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
