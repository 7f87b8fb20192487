"""Finds the BLAS that the kernels call, to set its threads and to know its strengths."""

from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

_AVX512_OPENBLAS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


def blas_threads(count: int) -> AbstractContextManager[Any]:
    return _kernel_blas().limit(limits=count)


@cache
def small_product() -> int:
    """Multiply-adds up to which the BLAS multiplies without repacking, at the core's full speed. 0 if it never does."""
    cores = {library.get("architecture") for library in _kernel_blas().info()}
    return 1_000_000 if cores and cores <= _AVX512_OPENBLAS else 0


@cache
def _kernel_blas() -> ThreadpoolController:
    """SciPy's BLAS. The copies inside other wheels, which environments use, keep their threads."""
    import scipy.linalg.cython_blas  # noqa: F401

    libraries = ThreadpoolController().select(user_api="blas")
    paths = [library["filepath"] for library in libraries.info()]
    folders = {path: Path(path).parent.name for path in paths}
    return libraries.select(
        filepath=[path for path, name in folders.items() if name == "scipy.libs" or not name.endswith(".libs")]
    )
