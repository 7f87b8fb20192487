"""Which device ``"auto"`` means."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_ppo_variants.engines.fused.structure import stock_policy_classes


def choose_device(
    device: th.device | str, policy: Any, policy_kwargs: Any, engine: str, space: spaces.Space | None = None
) -> th.device | str:
    """``"auto"`` means the CPU for a stock MLP, which is faster there than on a GPU."""
    extractor = (policy_kwargs or {}).get("features_extractor_class", FlattenExtractor)
    only_flattens = extractor in (FlattenExtractor, CombinedExtractor) and not _has_images(space)
    stock = policy in ("MlpPolicy", "MlpTanhPolicy", *stock_policy_classes())
    return "cpu" if device == "auto" and stock and only_flattens and engine != "torch" else device


def _has_images(space: spaces.Space | None) -> bool:
    return isinstance(space, spaces.Dict) and any(len(part.shape or ()) == 3 for part in space.values())
