"""Builds a policy of any kind, SB3's or sb3-contrib's, from a model's attributes."""

import copy
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_ppo_variants.engines.eager.sequences import is_recurrent_policy


def build_policy(attributes: Mapping[str, Any], lr_schedule: Schedule) -> Any:
    policy_class, space = attributes["policy_class"], attributes["observation_space"]
    # Maskable policies do not take use_sde at all.
    options = {**attributes["policy_kwargs"], **({"use_sde": True} if attributes.get("use_sde") else {})}
    sizes = []
    if is_recurrent_policy(policy_class) and "features_extractor_class" not in options:
        space = copy.deepcopy(space)
        parts = space.values() if isinstance(space, spaces.Dict) else [space]
        sizes = [(part, part.nvec) for part in parts if isinstance(part, spaces.MultiDiscrete)]
    # SB3 sums these to the LSTM's input size, and nn.LSTM refuses a NumPy integer.
    for part, nvec in sizes:
        part.nvec = nvec.astype(object)
    policy = policy_class(space, attributes["action_space"], lr_schedule, **options)
    for part, nvec in sizes:
        part.nvec = nvec
    return policy
