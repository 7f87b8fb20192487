"""The extensions that ``extensions=`` can name, and how a list of extensions is made, saved and restored."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ppo_variants.checks import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    check_choice,
    check_integer,
    check_number,
    option_names,
)
from sb3_ppo_variants.engines.interface import MinibatchStats
from sb3_ppo_variants.envs.actions import ActionLayout
from sb3_ppo_variants.objectives.loss import Batch, Reference
from sb3_ppo_variants.training.extensions.auxiliary import AuxiliaryLoss
from sb3_ppo_variants.training.extensions.base import Extension, trainable
from sb3_ppo_variants.training.settings import Settings

TAU = Range(0, 1, above=True)
_EPSILON = 1e-8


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

    def setup(self, policy: ActorCriticPolicy, settings: Settings) -> None:
        if callable(settings.learning_rate):
            raise ValueError(
                "it sets the rate itself, so it cannot combine with a learning_rate schedule: give a number"
            )
        self.rate = self._first_rate = settings.learning_rate

    def actor_rate(self, rate: float, stats: MinibatchStats | None) -> float:
        if rate != self._first_rate:  # a new learning_rate is a new start
            self.rate = self._first_rate = rate
        if stats is None:
            return self.rate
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
        if state["first_rate"] == self._first_rate:
            self.rate = state["rate"]


class AveragedReference(Extension):
    """Centres the trust region on a moving average of the policy (Hilton et al. 2022).

    Ratios and KLs are taken against the average, and advantages are weighted by its probability over the acting one.

    :param tau: The share of the new weights in the average, after each update. 1 is ordinary PPO
    """

    def __init__(self, tau: float = 0.5) -> None:
        self.tau = check_number("tau", tau, TAU)

    def setup(self, policy: ActorCriticPolicy, settings: Settings) -> None:
        # Taken at the first update, since the weights may yet be loaded or copied from rank 0.
        self._average: dict[str, th.Tensor] = {}

    def reference(self, policy: ActorCriticPolicy) -> Reference:
        weights = trainable(policy)
        self._average = {name: self._average.get(name, own).to(own, copy=True) for name, own in weights.items()}
        return Reference(self._average)

    def after_update(self, policy: ActorCriticPolicy) -> None:
        for name, tensor in trainable(policy).items():
            self._average[name].lerp_(tensor, self.tau)

    def state_dict(self) -> dict[str, Any]:
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._average.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = {name: th.tensor(array) for name, array in state.items()}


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

    def build(self, policy: ActorCriticPolicy) -> nn.Module:
        actions = ActionLayout(policy.action_space)
        if not actions.is_continuous:
            raise ValueError(f"it needs continuous actions, so it cannot combine with {policy.action_space}")
        extractor = policy.make_features_extractor()
        layers = create_mlp(extractor.features_dim + actions.n_dimensions, 1, self.net_arch, nn.Tanh)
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


class _Noise(Extension):
    def __init__(self, std: float = 0.05) -> None:
        self.std = check_number("std", std, NON_NEGATIVE)

    def setup(self, policy: ActorCriticPolicy, settings: Settings) -> None:
        # A generator of its own, since ranks must add the same noise while they explore differently.
        seed = np.random.randint(2**31) if settings.seed is None else settings.seed
        self._generator = np.random.default_rng([seed, *type(self).__name__.encode()])

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]

    def _perturb(self, tensors: list[th.Tensor]) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        noise = th.from_numpy(self._generator.standard_normal(sum(sizes), np.float32)).to(tensors[0].device)
        with th.no_grad():
            parts = [part.view(tensor.shape) for part, tensor in zip(noise.split(sizes), tensors, strict=True)]
            th._foreach_add_(tensors, parts, alpha=self.std)


class GradientNoise(_Noise):
    """Adds N(0, ``std``^2) to each gradient of the policy, after clipping."""

    edits_gradients = True

    def edit_gradients(self, gradients: list[th.Tensor]) -> None:
        self._perturb(gradients)


class ParameterNoise(_Noise):
    """Adds N(0, ``std``^2) to each trainable weight of the policy before each rollout. It is not taken off again."""

    def before_rollout(self, policy: ActorCriticPolicy) -> None:
        self._perturb([*trainable(policy).values()])


class LocalUpdates(Extension):
    """Ranks step alone, and blend towards their average weights after each update. One process is not affected.

    :param tau: The share of the average. 1 leaves all ranks with the same weights
    """

    def __init__(self, tau: float = 1.0) -> None:
        self.tau = check_number("tau", tau, TAU)

    @property
    def weight_share(self) -> float:
        return self.tau


EXTENSIONS: dict[str, type[Extension]] = {
    "averaged_reference": AveragedReference,
    "kl_adaptive_lr": KLAdaptiveRate,
    "q_assist": QAssist,
    "gradient_noise": GradientNoise,
    "parameter_noise": ParameterNoise,
    "local_updates": LocalUpdates,
}

Named = str | Extension | Mapping[str, Mapping[str, Any] | None]
ExtensionsArgument = Named | Sequence[Named] | None


def make_extensions(argument: ExtensionsArgument) -> list[Extension]:
    """From a name, an object, a mapping from names to options, or a list of those."""
    extensions = [
        copy.copy(item) if isinstance(item, Extension) else make_named(item, options)
        for item, options in items_of(argument)
    ]
    names = [name for name in map(builtin_name, extensions) if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"extensions has {repeated[0]!r} twice")
    return extensions


def items_of(argument: Any) -> list[tuple[Any, Any]]:
    """Each name or object, with its options."""
    listed = [] if argument is None else argument if isinstance(argument, list | tuple) else [argument]
    return [pair for item in listed for pair in (item.items() if isinstance(item, Mapping) else [(item, None)])]


def make_named(name: Any, options: Any) -> Extension:
    if not isinstance(name, str):
        raise ValueError(f"An extension is a name or an instance of an AuxiliaryLoss subclass, got {name!r}")
    cls = EXTENSIONS[check_choice("extension", name, EXTENSIONS)]
    with _named(name):
        if options is not None and not isinstance(options, Mapping):
            raise ValueError(f"its options must be a dict or None, got {options!r}")
        return cls(**{check_choice("option", key, option_names(cls)): x for key, x in (options or {}).items()})


def builtin_name(extension: Extension) -> str | None:
    return next((name for name, cls in EXTENSIONS.items() if type(extension) is cls), None)


def name_of(extension: Extension) -> str:
    return builtin_name(extension) or type(extension).__qualname__


def set_up(extensions: list[Extension], policy: ActorCriticPolicy, settings: Settings) -> None:
    for extension in extensions:
        with _named(name_of(extension)):
            extension.setup(policy, settings)


def pack_extensions(extensions: list[Extension]) -> list[Named]:
    """An argument for ``make_extensions``, in which the built-in ones are plain data."""
    return [{name: each.options()} if (name := builtin_name(each)) else each for each in extensions]


def states_of(extensions: list[Extension]) -> list[dict[str, Any]]:
    return [{"name": name_of(extension), "state": extension.state_dict()} for extension in extensions]


def load_states(extensions: list[Extension], states: list[dict[str, Any]]) -> None:
    """Each extension takes the first unused state of its name, if there is one."""
    unused = list(states)
    for extension in extensions:
        names = [entry["name"] for entry in unused]
        if (name := name_of(extension)) in names:
            with _named(name):
                extension.load_state_dict(unused.pop(names.index(name))["state"])


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"The extension {name}: {error}") from error
