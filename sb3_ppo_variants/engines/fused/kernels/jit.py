"""How kernels are compiled, and cached on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import intrinsic, register_jitable

from sb3_ppo_variants.engines.fused import layout
from sb3_ppo_variants.objectives import formulas, loss

Function = TypeVar("Function", bound=Callable[..., Any])

# Never "nnan" or "ninf": they would let NaNs pass unseen. The NumPy error model keeps divisions free of branches.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}

# Numba's cache misses a change to a callee in another file, so each kernel's name carries a digest of them all.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), *(Path(str(m.__file__)) for m in (layout, formulas, loss))]
_DIGEST = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:12]

_kernels: list[tuple[Any, tuple[Any, ...]]] = []


def helper(function: Function) -> Function:
    """Make a function callable from kernels."""
    return register_jitable(**_OPTIONS)(function)


def summing_helper(function: Function) -> Function:
    """A helper whose sums may be reordered, which lets them vectorise."""
    return register_jitable(**{**_OPTIONS, "fastmath": {"contract", "reassoc", "nsz"}})(function)


@intrinsic
def address(_: Any, array: Any, offset: Any) -> tuple[Any, Callable[..., Any]]:
    """A pointer into a contiguous array, for ``numba.carray``: such views skip reference counts and reshape checks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])

    return numba.types.CPointer(array.dtype)(array, numba.intp), generate


def kernel(*argument_types: Any) -> Callable[[Function], Function]:
    """Make a function callable from Python, with these argument types only."""

    def decorate(function: Function) -> Function:
        function.__qualname__ += f"_{_DIGEST}"
        dispatcher = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
        _kernels.append((dispatcher, argument_types))
        return dispatcher

    return decorate


def pending_kernels() -> list[tuple[Any, tuple[Any, ...]]]:
    """The kernels that this process has not yet loaded, each with its argument types."""
    return [(dispatcher, argument_types) for dispatcher, argument_types in _kernels if not dispatcher.signatures]
