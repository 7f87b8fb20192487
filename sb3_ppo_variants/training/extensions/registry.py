"""The extensions that ``extensions=`` can name."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sb3_ppo_variants.checks import check_choice, option_names
from sb3_ppo_variants.training.extensions.base import Extension
from sb3_ppo_variants.training.extensions.local_updates import LocalUpdates
from sb3_ppo_variants.training.extensions.noise import GradientNoise, ParameterNoise
from sb3_ppo_variants.training.extensions.q_assist import QAssist
from sb3_ppo_variants.training.extensions.trust_region import AveragedReference, KLAdaptiveRate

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


def set_up(extensions: list[Extension], model: Any) -> None:
    for extension in extensions:
        with _named(name_of(extension)):
            extension.setup(model)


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
