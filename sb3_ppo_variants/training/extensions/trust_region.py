"""Two ways to steer how far an update moves, under any objective."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th

from sb3_ppo_variants.checks import POSITIVE, Range, check_number
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.training.extensions.base import Extension

TAU = Range(0, 1, above=True)


class KLAdaptiveRate(Extension):
    """Before each step, steers the learning rate by that minibatch's exact KL. ``learning_rate`` is where it starts.

    :param desired_kl: The rate falls above twice this, and rises below half of it
    :param factor: What the rate is divided or multiplied by
    """

    needs_kl = True

    def __init__(
        self, desired_kl: float = 0.01, factor: float = 1.5, min_rate: float = 1e-5, max_rate: float = 1e-2
    ) -> None:
        self.desired_kl = check_number("desired_kl", desired_kl, POSITIVE)
        self.factor = check_number("factor", factor, Range(1, above=True))
        self.min_rate = check_number("min_rate", min_rate, POSITIVE)
        self.max_rate = check_number("max_rate (at least min_rate)", max_rate, Range(min_rate))

    def setup(self, model: Any) -> None:
        if callable(model.learning_rate):
            raise ValueError(
                "it sets the rate itself, so it cannot combine with a learning_rate schedule: give a number"
            )
        self.rate = self._first_rate = model.learning_rate

    def actor_rate(self, rate: float, stats: MinibatchStats) -> float:
        if stats.kl > 2 * self.desired_kl:
            self.rate /= self.factor
        elif stats.kl < self.desired_kl / 2:
            self.rate *= self.factor
        self.rate = min(max(self.rate, self.min_rate), self.max_rate)
        return self.rate

    def logs(self) -> dict[str, float]:
        return {"learning_rate": self.rate}

    def state_dict(self) -> dict[str, Any]:
        return {"rate": self.rate, "first_rate": self._first_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["first_rate"] == self._first_rate:  # a new learning_rate is a new start
            self.rate = state["rate"]


class AveragedReference(Extension):
    """Centres the trust region on a moving average of the policy (Hilton et al. 2022).

    Ratios and KLs are taken against the average, and advantages are weighted by its probability over the acting one.

    :param tau: The share of the new weights in the average, after each update. 1 is ordinary PPO
    """

    moves_reference = True

    def __init__(self, tau: float = 0.5) -> None:
        self.tau = check_number("tau", tau, TAU)

    def setup(self, model: Any) -> None:
        # Taken at the first update, since the weights may yet be loaded or copied from rank 0.
        self._average: dict[str, th.Tensor] = {}

    @contextmanager
    def reference_weights(self, policy: Any) -> Iterator[None]:
        live = _weights(policy)
        own = {name: tensor.clone() for name, tensor in live.items()}
        self._average = {name: self._average.get(name, tensor).to(tensor, copy=True) for name, tensor in own.items()}
        _assign(live, self._average)
        try:
            yield
        finally:
            _assign(live, own)

    def after_update(self, policy: Any) -> None:
        for name, tensor in _weights(policy).items():
            self._average[name].lerp_(tensor, self.tau)

    def state_dict(self) -> dict[str, Any]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._average.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = {name: th.tensor(array) for name, array in state.items()}


def _weights(policy: Any) -> dict[str, th.Tensor]:
    return {name: parameter.data for name, parameter in policy.named_parameters() if parameter.requires_grad}


def _assign(live: dict[str, th.Tensor], values: dict[str, th.Tensor]) -> None:
    for name, tensor in live.items():
        tensor.copy_(values[name])
