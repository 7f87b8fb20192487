"""Checks that a policy can take the spaces and options that it is given, chooses its device, and builds it."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule

from sb3_ppo_variants.checks import check_choice
from sb3_ppo_variants.customisation import is_library_method
from sb3_ppo_variants.engines.fused.support import stock_policy_classes
from sb3_ppo_variants.envs.actions import ActionLayout, takes_masks
from sb3_ppo_variants.envs.preprocessing import parts_of
from sb3_ppo_variants.policies.recurrence import is_recurrent_policy


def build_policy(attributes: Mapping[str, Any], lr_schedule: Schedule) -> ActorCriticPolicy:
    """From the attributes of a model of any kind, SB3's or sb3-contrib's."""
    policy_class, space = attributes["policy_class"], attributes["observation_space"]
    # Maskable policies do not take use_sde at all.
    options = {**attributes["policy_kwargs"], **({"use_sde": True} if attributes.get("use_sde") else {})}
    sizes = []
    if is_recurrent_policy(policy_class) and "features_extractor_class" not in options:
        space = copy.deepcopy(space)
        parts = parts_of(space).values()
        sizes = [(part, part.nvec) for part in parts if isinstance(part, spaces.MultiDiscrete)]
    # SB3 sums these to the LSTM's input size, and nn.LSTM refuses a NumPy integer.
    for part, nvec in sizes:
        part.nvec = nvec.astype(object)
    policy = policy_class(space, attributes["action_space"], lr_schedule, **options)
    for part, nvec in sizes:
        part.nvec = nvec
    return policy


def choose_device(
    device: th.device | str,
    policy: str | type,
    policy_kwargs: Mapping[str, Any] | None,
    engine: str,
    space: spaces.Space | None = None,
) -> th.device | str:
    """``"auto"`` means the CPU for a stock MLP, which is faster there than on a GPU."""
    extractor = (policy_kwargs or {}).get("features_extractor_class", FlattenExtractor)
    only_flattens = extractor in (FlattenExtractor, CombinedExtractor) and not _has_images(space)
    stock = policy in ("MlpPolicy", "MlpTanhPolicy", *stock_policy_classes())
    return "cpu" if device == "auto" and stock and only_flattens and engine != "torch" else device


def _has_images(space: spaces.Space | None) -> bool:
    return isinstance(space, spaces.Dict) and any(len(part.shape or ()) == 3 for part in space.values())


def check_policy_kind(policy_class: type, kind: str) -> None:
    recurrent = is_recurrent_policy(policy_class)
    actual = " ".join(["maskable"] * takes_masks(policy_class) + ["recurrent"] * recurrent) or "plain"
    if actual != kind:
        algorithm = f"{actual.removeprefix('plain').title().replace(' ', '')}PPOVariant"
        raise ValueError(f"{policy_class.__name__} is a {actual} policy, not a {kind} one: use {algorithm} with it")


def check_action_space(space: spaces.Space) -> None:
    layout = ActionLayout(space)  # which refuses the kinds that it does not know
    if np.any(getattr(space, "start", 0)):
        raise ValueError(
            f"The action space {space} does not start at 0, but SB3's policies number their actions from 0. "
            "Shift it with gymnasium.wrappers.TransformAction."
        )
    if 0 in layout.shape or (not layout.is_continuous and len(layout.shape) > 1):
        raise ValueError(
            f"The action space {space} has the shape {layout.shape}, but SB3's policies need a vector. "
            "Reshape it with gymnasium.wrappers.TransformAction."
        )


def check_observation_kind(space: spaces.Space) -> None:
    for part in parts_of(space).values():
        if not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise _unfit(part, "is not a Box, Discrete, MultiDiscrete or MultiBinary")


def check_observation_space(space: spaces.Space, policy_class: type, policy_kwargs: Mapping[str, Any]) -> None:
    """A policy that preprocesses observations in a way of its own may take any."""
    if not _reads_observations_as_sb3(policy_class):
        return
    check_observation_kind(space)
    if not spaces.flatdim(space):
        raise _unfit(space, "is empty")
    for part in parts_of(space).values():
        if np.any(getattr(part, "start", 0)):
            raise _unfit(part, "does not start at 0")
        if isinstance(part, spaces.MultiDiscrete) and len(part.shape) != 1:
            raise _unfit(part, "is not a vector")
    default = getattr(inspect.signature(policy_class).parameters.get("features_extractor_class"), "default", None)
    is_dict = isinstance(space, spaces.Dict)
    if policy_kwargs.get("features_extractor_class", default) is (FlattenExtractor if is_dict else CombinedExtractor):
        raise ValueError(
            f"{policy_class.__name__} cannot take the observation space {space}: "
            "the MultiInput policies are for Dict spaces, and the Mlp ones for all others"
        )


def check_torch_can_flatten(policy: ActorCriticPolicy) -> None:
    """The fused engine takes a Box without an axis, but SB3's own extractors do not."""
    if _reads_observations_as_sb3(type(policy)) and type(policy.features_extractor) in (
        FlattenExtractor,
        CombinedExtractor,
    ):
        for part in parts_of(policy.observation_space).values():
            if isinstance(part, spaces.Box) and not part.shape:
                raise _unfit(part, "has no axis")


def _reads_observations_as_sb3(policy_class: type) -> bool:
    methods = ("forward", "extract_features", "make_features_extractor")
    return all(is_library_method(policy_class, name) for name in methods)


def _unfit(space: spaces.Space, fault: str) -> ValueError:
    return ValueError(
        f"The observation space {space} {fault}, so SB3's policies cannot take it. "
        "Convert it with gymnasium.wrappers.FlattenObservation or TransformObservation."
    )


def check_net_arch(net_arch: object, policy_class: type) -> None:
    """SB3 drops what it does not read: with ``qf`` written for ``vf``, the critic has no hidden layer."""
    if not all(is_library_method(policy_class, name) for name in ("_build", "_build_mlp_extractor")):
        return
    if isinstance(net_arch, list | tuple) and any(isinstance(layer, Mapping) for layer in net_arch):
        if len(net_arch) > 1:
            raise ValueError(
                f"net_arch must be a list of widths, or a dict with such lists under 'pi' and 'vf', got {net_arch!r}. "
                "Layers that the actor and the critic share belong in a features extractor."
            )
        (net_arch,) = net_arch
    for key in net_arch if isinstance(net_arch, Mapping) else ():
        check_choice("net_arch key", key, ("pi", "vf"))
