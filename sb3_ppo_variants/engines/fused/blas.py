"""Finds the BLAS that the kernels call, to set its threads."""

from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController


def blas_threads(count: int) -> AbstractContextManager[Any]:
    return _kernel_blas().limit(limits=count)


@cache
def _kernel_blas() -> ThreadpoolController:
    """SciPy's BLAS. The copy inside NumPy's wheel, which environments use, keeps its threads."""
    import scipy.linalg.cython_blas  # noqa: F401

    libraries = ThreadpoolController().select(user_api="blas")
    paths = [library["filepath"] for library in libraries.info()]
    return libraries.select(filepath=[path for path in paths if Path(path).parent.name != "numpy.libs"])
