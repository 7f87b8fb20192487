"""How Numba kernels are declared, compiled and cached on disk."""

import hashlib
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class Kernels:
    """Functions that are callable from Python and loaded together.

    :param sources: Every file whose code they use. Numba's cache misses a change to a callee in another file, so each
        kernel's name carries a digest of them all
    :param options: For ``numba.njit``
    """

    def __init__(self, sources: Iterable[Path], **options: Any) -> None:
        self._digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
        self._options = options
        self._loading = threading.Lock()
        self._pending: list[tuple[Any, tuple[Any, ...]]] = []

    def declare(self, *argument_types: Any, nogil: bool = False) -> Callable[[Function], Any]:
        """A decorator for a kernel that takes these argument types only."""

        def decorate(function: Function) -> Any:
            if numba.config.DISABLE_JIT:
                return function
            function.__qualname__ += f"_{self._digest}"
            dispatcher = numba.njit(no_cfunc_wrapper=True, nogil=nogil, **self._options)(function)
            self._pending.append((dispatcher, argument_types))
            return dispatcher

        return decorate

    def load(self) -> None:
        """Read every kernel from the cache, or else compile it."""
        with self._loading:
            while self._pending:
                dispatcher, argument_types = self._pending[-1]
                # With no writable folder at all, Numba refuses to cache, and each process compiles for itself.
                with suppress(RuntimeError):
                    dispatcher._cache = _OptionalCache(dispatcher.py_func)
                with event.install_listener("numba:compile", _NOTICE):
                    dispatcher.compile(argument_types)
                dispatcher.disable_compile()
                self._pending.pop()


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a file that cannot be read is a miss, and one that cannot be written is let go."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()  # a new index, so that the kernel can be stored again
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


class _CompileNotice(event.Listener):
    """Numba raises its compile event only after a cache miss."""

    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            self.said = True
            print("Compiling kernels (once on this machine)...", file=sys.stderr, flush=True)

    def on_end(self, _: Any) -> None:
        pass


_NOTICE = _CompileNotice()
