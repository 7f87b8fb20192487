"""Our members of a model's zip, beside Stable-Baselines3's.

``ppo_variant.json`` holds plain data. In it, ``{":array:": name}`` points into ``ppo_variant.npz``, SB3's constant and
linear schedules are written out as numbers, and only what cannot be plain (a user's code, a space) is ``":pickle:"``.
"""

import base64
import io
import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_ppo_variants.checks import check_format
from sb3_ppo_variants.files import write_atomically

FORMAT_VERSION = 1
_JSON, _ARRAYS = "ppo_variant.json", "ppo_variant.npz"
# Where 0.1.0 had the extensions, which a pickle of a user's subclass names.
_MOVED_MODULES = dict.fromkeys(
    (f"sb3_ppo_variants.training.extensions.{name}" for name in ("local_updates", "noise", "q_assist", "trust_region")),
    "sb3_ppo_variants.training.extensions.builtin",
)
_SCHEDULES = {cls.__name__: cls for cls in (ConstantSchedule, FloatSchedule, LinearSchedule)}

Location = str | os.PathLike[str] | io.BufferedIOBase


def add_state(archive: io.BytesIO, state: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            name = f"array_{len(arrays)}"
            arrays[name] = value
            return {":array:": name}
        if type(value) in _SCHEDULES.values():
            return {":schedule:": type(value).__name__, **vars(value)}
        return {":pickle:": base64.b64encode(cloudpickle.dumps(value)).decode(), "type": type(value).__qualname__}

    with zipfile.ZipFile(archive, "a") as members:
        members.writestr(_JSON, json.dumps({"format_version": FORMAT_VERSION, **state}, default=encode, indent=2))
        with members.open(_ARRAYS, "w", force_zip64=True) as member:
            np.savez(member, **arrays)


def read_state(archive: io.BytesIO, name: str, skip: Collection[str]) -> dict[str, Any]:
    """Our state, less the keys in ``skip``, which are not unpickled. Empty for a zip that SB3 wrote."""
    with _opened(archive, name) as members:
        if _JSON not in members.namelist():
            return {}
        state = json.loads(members.read(_JSON))
        check_format(name, state.pop("format_version"), FORMAT_VERSION)
        arrays = np.load(io.BytesIO(members.read(_ARRAYS)))

    def decode(entry: dict[str, Any]) -> Any:
        if ":array:" in entry:
            return arrays[entry[":array:"]]
        if ":schedule:" in entry:
            return _SCHEDULES[entry.pop(":schedule:")](**entry)
        return _Unpickler(io.BytesIO(base64.b64decode(entry[":pickle:"]))).load() if ":pickle:" in entry else entry

    decoded = {}
    for key in state.keys() - set(skip):
        try:
            decoded[key] = json.loads(json.dumps(state[key]), object_hook=decode)
        except Exception as error:
            instead = "..." if key in ("objective", "ent_coef") else "None"  # all else can be done without
            raise ValueError(
                f"Could not restore {key!r} from {name}: {error!r}. "
                f"Make its code importable, or replace it with PPOVariant.load(..., {key}={instead})."
            ) from error
    return decoded


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)


@contextmanager
def _opened(archive: io.BytesIO, name: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(archive) as members:
            if not {"data", "policy.pth"} <= set(members.namelist()):
                raise ValueError(f"{name} is a zip file, but not a saved model: it has no 'data' or 'policy.pth'")
            yield members
    except (zipfile.BadZipFile, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{name} is damaged, or is not a saved model: {error}") from error


def read_attributes(archive: io.BytesIO, name: str) -> dict[str, Any]:
    """What SB3 saved of the model, with nothing unpickled."""
    with _opened(archive, name) as members:
        return json.loads(members.read("data"))


def read_undecoded(archive: io.BytesIO) -> dict[str, Any]:
    """Our JSON as it stands, with nothing unpickled."""
    with zipfile.ZipFile(archive) as members:
        return json.loads(members.read(_JSON)) if _JSON in members.namelist() else {}


def read(location: Location) -> io.BytesIO:
    """The whole file at once, so that a save by another process cannot come between two reads of it."""
    if isinstance(location, str | os.PathLike):
        with open_path(Path(location), "r", suffix="zip") as file:
            return io.BytesIO(file.read())
    location.seek(0)  # as zipfile does: a buffer that has just been saved to stands at its end
    return io.BytesIO(location.read())


def write(location: Location, archive: io.BytesIO) -> None:
    """Write under SB3's naming rules. Any earlier file stays whole until the new one is on disk."""
    if not isinstance(location, str | os.PathLike):
        location.write(archive.getbuffer())
        return
    path = Path(location)
    path = path if path.suffix else Path(f"{path}.zip")
    while path.is_dir():
        warnings.warn(f"'{path}' is a folder, so the model is saved to '{path}_2'", stacklevel=3)
        path = Path(f"{path}_2")
    write_atomically(path, archive.getbuffer())
