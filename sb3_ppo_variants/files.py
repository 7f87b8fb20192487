"""Writing files so that each is always whole, and so that no command replaces a file that is not its output.

What we wrote in a folder is recorded in that folder's hidden ``.ppo-variants``: a digest for each output, and a mark if
the folder as a whole is a run's or a study's.
"""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import BaseFileLock, FileLock

from sb3_ppo_variants.errors import ConfigError

RECORDS = ".ppo-variants"
_PARTIAL = re.compile(r"\.[0-9a-f]{12}\.partial")
# On Windows a file cannot be replaced while a reader, such as a virus scanner, has it open. These add up to 5 seconds.
_PAUSES_BEFORE_REPLACING = (0, 0.01, 0.04, 0.2, 0.75, 1, 1, 2)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of ``path`` once it is whole and on disk."""
    if _is_stream(path):
        with path.open("wb") as stream:
            yield stream
        return
    _check_writable(path)
    path = path.resolve()  # replace a link's target, not the link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def remove_partial_files(folder: Path) -> None:
    """Clear up after a writer that was killed."""
    for file in folder.iterdir():
        if _PARTIAL.fullmatch(file.name):
            file.unlink()


class Output:
    """A file that a command is going to write. Make it before the work begins, since that is when it is checked.

    An existing file is replaced only if it is empty, or is this kind of output, unchanged since we wrote it.

    :param kind: What the file is, such as ``"video"``
    :param is_unmarked_output: Knows this kind of output by its content. It is asked about files that we have no record
        of: copies, and those of version 0.1.0
    :param may_be_edited: For a file whose content the caller carries over. It is known by its content alone
    :raises ConfigError: If the path is taken by anything else
    """

    def __init__(
        self,
        path: Path,
        kind: str,
        is_unmarked_output: Callable[[Path], bool] = lambda _: False,
        may_be_edited: bool = False,
    ) -> None:
        self.path, self._kind = path, kind
        self._is_unmarked_output, self._may_be_edited = is_unmarked_output, may_be_edited
        self._file = path.resolve()
        self._record = self._file.parent / RECORDS / f"{self._file.name}.sha256"
        self._checked_stamps()

    def write(self, content: bytes) -> None:
        if _is_stream(self.path):
            write_atomically(self.path, content)
            return
        with lock_in(self._file.parent, "outputs"):
            before, stamp = self._checked_stamps(), self._stamp(content)
            if before == [stamp] and self._record.exists():
                return
            # Both stamps are recorded first, so that after a kill whichever content is there is known for ours.
            write_atomically(self._record, "\n".join([*before, stamp]).encode())
            write_atomically(self._file, content)

    def remove(self) -> None:
        """Delete what an earlier call wrote, if anything."""
        if self._checked_stamps():
            self._file.unlink(missing_ok=True)

    def _checked_stamps(self) -> list[str]:
        """The stamp of the file that is there now, if there is one."""
        check_can_be_folder(self._file.parent)
        if self._file.is_dir():
            raise ConfigError(f"{self.path} is a folder, so the {self._kind} cannot be written there")
        if _is_stream(self.path) or not self._file.exists():
            return []
        _check_writable(self._file)
        recorded = self._record.read_text("utf-8", "replace").splitlines() if self._record.exists() else []
        if self._may_be_edited and all(stamp.endswith(f" {self._kind}") for stamp in recorded):
            recorded = []
        if recorded or self._is_unmarked_output(self._file) or not self._file.stat().st_size:
            content = self._file.read_bytes()
            if not recorded or not content or self._stamp(content) in recorded:
                return [self._stamp(content)]
        edited = any(stamp.endswith(f" {self._kind}") for stamp in recorded)
        what = "has been changed since ppo-variants wrote it" if edited else f"is not a {self._kind} from ppo-variants"
        raise ConfigError(f"{self.path} {what}, so it is left as it is. Move it, or choose another place to write to")

    def _stamp(self, content: bytes) -> str:
        return f"{hashlib.sha256(content).hexdigest()} {self._kind}"


def mark_of(folder: Path) -> str | None:
    """What the folder as a whole has been claimed for."""
    mark = folder / RECORDS / "folder"
    return mark.read_text("utf-8", "replace") if mark.is_file() else None


def free_if_empty(folder: Path) -> None:
    """Deleting all of a folder's visible files leaves its mark behind."""
    if mark_of(folder) and not any(folder.glob("[!.]*")):
        (folder / RECORDS / "folder").unlink(missing_ok=True)


def mark_folder(folder: Path, purpose: str) -> None:
    """:raises ConfigError: If another command has claimed it for something else"""
    with lock_in(folder, "outputs"):
        if (present := mark_of(folder)) is None:
            write_atomically(folder / RECORDS / "folder", purpose.encode())
        elif present != purpose:
            raise ConfigError(f"{folder} is the folder of another {present.split()[0]}: choose another --run-dir")


def lock_in(folder: Path, name: str) -> BaseFileLock:
    """A lock between processes, which ends with its holder."""
    (folder / RECORDS).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / RECORDS / f"{name}.lock")


def check_can_be_folder(path: Path) -> None:
    if blocker := next((each for each in (path, *path.parents) if each.exists() and not each.is_dir()), None):
        raise ConfigError(f"{blocker} is a file, and a folder is needed there. Move it, or choose another place")


def starts_with(*beginnings: str) -> Callable[[Path], bool]:
    """A test for files that begin with one of these texts."""

    def test(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(max(map(len, beginnings))).startswith(beginnings)

    return test


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, is written to and never replaced."""
    return path.exists() and not path.is_file()


def _check_writable(path: Path) -> None:
    """Renaming over a file would get round its write protection."""
    if path.exists() and not os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
        raise PermissionError(f"{path} is write-protected")


def _move_into_place(partial: Path, path: Path) -> None:
    for pause in _PAUSES_BEFORE_REPLACING:
        time.sleep(pause)
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            refusal = error
    kept = shutil.copy(partial, path.with_name(f"{path.stem}.new{partial.stem}{path.suffix}"))
    raise PermissionError(f"{path} is held by another program ({refusal.strerror}). Its new content is in {kept}")
