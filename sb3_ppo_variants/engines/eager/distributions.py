"""Exact KL between action distributions: in log space, and summed to one value a sample."""

from typing import Any, NamedTuple

import torch as th
from torch import distributions as td
from torch.nn.functional import logsigmoid

# Stands in for the minus infinity of a masked logit, whose product with a zero probability would be NaN.
_LOWEST_LOG_PROB = -1e30


class Discrete(NamedTuple):
    """Independent discrete choices. ``log_probs`` has one column for each outcome of each choice."""

    log_probs: th.Tensor

    def kl_to(self, new: "Discrete") -> th.Tensor:
        return (self.log_probs.exp() * (self.log_probs - new.log_probs)).sum(1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian. Squashing is a bijection, so it leaves the KL as it is."""

    mean: th.Tensor
    std: th.Tensor

    def kl_to(self, new: "Gaussian") -> th.Tensor:
        scale = self.std / new.std
        shift = (self.mean - new.mean) / new.std
        return (0.5 * (scale * scale + shift * shift - 1) - scale.log()).sum(1)


class Other(NamedTuple):
    """A custom policy's distributions, such as Beta, whose KL torch supplies."""

    parts: list[td.Distribution]

    def kl_to(self, new: "Other") -> th.Tensor:
        pairs = zip(self.parts, new.parts, strict=True)
        try:
            kls = [td.kl_divergence(old_part, new_part) for old_part, new_part in pairs]
        except NotImplementedError as error:
            raise ValueError(
                f"This objective needs the exact KL, which torch does not know for {type(self.parts[0]).__name__}. "
                "Supply it with torch.distributions.kl.register_kl."
            ) from error
        return th.cat([_rows(kl) for kl in kls], dim=1).sum(1)


ActionDistribution = Any  # Discrete, Gaussian or Other: the same one on both sides of a KL


def describe(distribution: Any) -> ActionDistribution:
    """Hold on to the torch distribution, or list of them, inside one of SB3's."""
    parts = list(distribution) if isinstance(distribution, list | tuple) else [distribution]
    if not all(isinstance(part, td.Distribution) for part in parts):
        raise ValueError(
            "This objective needs the exact KL, so the policy's action distribution must keep a torch distribution, "
            f"or a list of them, in its `distribution` attribute. It holds {distribution!r}."
        )
    if type(distribution) is td.Normal:
        return Gaussian(_rows(distribution.loc), _rows(distribution.scale))
    if type(distribution) is td.Bernoulli:
        logits = _rows(distribution.logits)
        log_probs = logsigmoid(th.cat([logits, -logits], dim=1))
    elif all(isinstance(part, td.Categorical) for part in parts):
        log_probs = _rows(parts[0].logits) if len(parts) == 1 else th.cat([_rows(part.logits) for part in parts], dim=1)
    else:
        return Other(parts)
    return Discrete(log_probs.clamp(min=_LOWEST_LOG_PROB))


def inner_distribution(holder: Any) -> Any:
    """sb3-contrib's maskable distributions over several dimensions use another name for it."""
    return getattr(holder, "distribution", None) or getattr(holder, "distributions", None)


def _rows(tensor: th.Tensor) -> th.Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(len(tensor), -1)
