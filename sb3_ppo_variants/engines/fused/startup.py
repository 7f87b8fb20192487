"""Readies a process for the kernels: loads or compiles them, and finds the BLAS that they call."""

import sys
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import event
from threadpoolctl import ThreadpoolController

from sb3_ppo_variants.engines.fused.kernels.jit import pending_kernels


class _CompileNotice(event.Listener):
    """Numba raises its compile event only after a cache miss."""

    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            self.said = True
            print("Compiling the fused engine's kernels (once on this machine)...", file=sys.stderr, flush=True)

    def on_end(self, _: Any) -> None:
        pass


def load_kernels() -> None:
    with event.install_listener("numba:compile", _CompileNotice()):
        for dispatcher, argument_types in pending_kernels():
            # With no writable folder at all, Numba refuses to cache, and each process compiles for itself.
            with suppress(RuntimeError):
                dispatcher.enable_caching()
            dispatcher.compile(argument_types)
            dispatcher.disable_compile()


def blas_threads(count: int) -> AbstractContextManager[Any]:
    return _kernel_blas().limit(limits=count)


@cache
def _kernel_blas() -> ThreadpoolController:
    """SciPy's BLAS. The copy inside NumPy's wheel, which environments use, keeps its threads."""
    import scipy.linalg.cython_blas  # noqa: F401

    libraries = ThreadpoolController().select(user_api="blas")
    paths = [library["filepath"] for library in libraries.info()]
    return libraries.select(filepath=[path for path in paths if Path(path).parent.name != "numpy.libs"])
