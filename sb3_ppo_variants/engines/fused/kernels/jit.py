"""The compiler options of the fused engine's kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import intrinsic, register_jitable

from sb3_ppo_variants.compiling import Function, Kernels
from sb3_ppo_variants.engines.fused import layout
from sb3_ppo_variants.objectives import formulas, loss

# Never "nnan" or "ninf": they would let NaNs pass unseen. The NumPy error model keeps divisions free of branches.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), *(Path(str(m.__file__)) for m in (layout, formulas, loss))]

KERNELS = Kernels(_SOURCES, **_OPTIONS)
kernel = KERNELS.declare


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
