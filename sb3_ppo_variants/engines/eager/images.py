"""Convolutions are faster with the channels last in memory, and follow their input's layout."""

from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from sb3_ppo_variants.engines.stock import customisation, is_intercepted
from sb3_ppo_variants.envs.observations import map_arrays


def image_layout(policy: Any) -> Callable[[Any], Any]:
    """What to pass observations through. The weights keep their layout, since SB3 and users take flat views of them."""
    extractors = [getattr(policy, f"{part}_features_extractor", None) for part in ("pi", "vf")]
    # A custom extractor may take such views of its activations.
    known = not any(customisation(extractor, (NatureCNN, CombinedExtractor)) for extractor in extractors)
    parts = [part for extractor in extractors for part in extractor.modules()] if known else []  # type: ignore[union-attr]
    if not any(isinstance(part, NatureCNN) for part in parts) or not all(map(_is_shipped, parts)):
        return lambda observations: observations
    return lambda observations: map_arrays(_channels_last, observations)


def _is_shipped(module: th.nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.nn.", "stable_baselines3.")) and not is_intercepted([module])


def _channels_last(batch: th.Tensor) -> th.Tensor:
    return batch.contiguous(memory_format=th.channels_last) if batch.dim() == 4 else batch
