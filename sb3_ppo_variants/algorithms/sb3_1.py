"""Reads what Stable-Baselines3 1.x wrote, in the days of OpenAI Gym, as today's objects. Gym is not needed."""

import io
import pickle
from typing import Any

import torch as th
from gymnasium import spaces

Weights = dict[str, th.Tensor]


def unpickle(content: bytes) -> Any:
    """As ``pickle.loads``, with Gymnasium's spaces in the place of Gym's."""
    return _GymUnpickler(io.BytesIO(content)).load()


class _GymUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("gym.spaces."):
            return _stand_in_for(getattr(spaces, name))
        return _DroppedGenerator if module == "gym.utils.seeding" else super().find_class(module, name)


def _stand_in_for(space_class: type[spaces.Space]) -> type:
    def become_gymnasiums(space: spaces.Space, state: dict[str, Any]) -> None:
        state.pop("np_random", None)  # Gymnasium cannot draw from Gym's generator, and makes a new one
        space.__class__ = space_class
        space.__setstate__({"_shape": state.get("shape"), **state, "_np_random": None})

    return type(space_class.__name__, (space_class,), {"__setstate__": become_gymnasiums})


class _DroppedGenerator:
    """Takes the arguments and the state of a random generator of Gym's."""

    def __init__(self, *_: object) -> None:
        pass


def upgrade_policy_kwargs(options: dict[str, Any]) -> dict[str, Any]:
    """For today's policy. A ``net_arch`` such as ``[64, dict(pi=[32], vf=[16])]`` begins with shared layers."""
    if options.get("sde_net_arch") is not None:
        raise ValueError("the policy has an sde_net_arch, which Stable-Baselines3 no longer has: train a new model")
    options = {key: value for key, value in options.items() if key not in ("device", "sde_net_arch")}
    match options.get("net_arch"):
        case [*shared, dict() as own]:
            options["net_arch"] = {network: [*shared, *own.get(network, ())] for network in ("pi", "vf")}
    return options


def upgrade_weights(weights: Weights) -> Weights:
    """With which today's policy computes what the saved one did."""
    upgraded = _unshared(weights)
    if "value_net.weight" in weights:
        # Since 1.7, an actor-critic policy also lists its features extractor under the actor's name and the critic's.
        extractor = {name: tensor for name, tensor in weights.items() if name.startswith("features_extractor.")}
        upgraded = {f"{net}_{name}": tensor for name, tensor in extractor.items() for net in ("pi", "vf")} | upgraded
    return upgraded


def _unshared(weights: Weights) -> Weights:
    """Before 1.8, the actor and the critic shared the layers that ``net_arch`` listed first. Each now gets a copy."""
    # A layer is two tensors, and two modules: a linear one and its activation.
    n_shared_modules = sum(name.startswith("mlp_extractor.shared_net.") for name in weights)
    upgraded: Weights = {}
    for name, tensor in weights.items():
        match name.split("."):
            case ["mlp_extractor", "shared_net", index, kind]:
                upgraded |= {f"mlp_extractor.{net}.{index}.{kind}": tensor for net in ("policy_net", "value_net")}
            case ["mlp_extractor", net, index, kind] if n_shared_modules:
                upgraded[f"mlp_extractor.{net}.{int(index) + n_shared_modules}.{kind}"] = tensor
            case _:
                upgraded[name] = tensor
    return upgraded
