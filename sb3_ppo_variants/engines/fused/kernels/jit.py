"""The compiler options of the fused engine's kernels, and the types of their arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from sb3_ppo_variants.compiling import Function, Kernels
from sb3_ppo_variants.engines.fused import layout
from sb3_ppo_variants.objectives import formulas, loss

# Never "nnan" or "ninf": they would let NaNs pass unseen. The NumPy error model keeps divisions free of branches.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(str(m.__file__)) for m in (layout, formulas, loss)),
]

KERNELS = Kernels(_SOURCES, **_OPTIONS)

# Contiguous arrays, in float32 unless they say otherwise.
Vector = Annotated[np.ndarray, numba.float32[::1]]
Matrix = Annotated[np.ndarray, numba.float32[:, ::1]]
Matrices = Annotated[np.ndarray, numba.float32[:, :, ::1]]
DoubleVector = Annotated[np.ndarray, numba.float64[::1]]
DoubleMatrix = Annotated[np.ndarray, numba.float64[:, ::1]]
IntegerVector = Annotated[np.ndarray, numba.int64[::1]]
IntegerMatrix = Annotated[np.ndarray, numba.int64[:, ::1]]
_SCALARS = {int: numba.int64, float: numba.float64}


def kernel(nogil: bool = False) -> Callable[[Function], Any]:
    """Make a function callable from Python, with exactly the argument types that it is annotated with."""

    def declare(function: Function) -> Any:
        hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
        return KERNELS.declare(*(_SCALARS.get(hint) or get_args(hint)[1] for hint in hints), nogil=nogil)(function)

    return declare


def formula(function: Function) -> Function:
    """Make a function of numbers callable from kernels, and leave it plain Python too."""
    return register_jitable(**_OPTIONS)(function)


def helper(function: Function) -> Function:
    """Make a function callable from kernels alone. Unlike a formula, it is compiled once for all its callers."""
    return numba.njit(**_INNER, **_OPTIONS)(function)


def summing_helper(function: Function) -> Function:
    """A helper whose sums may be reordered, which lets them vectorise."""
    return numba.njit(**_INNER, **{**_OPTIONS, "fastmath": {"contract", "reassoc", "nsz"}})(function)


@intrinsic
def address(_: Any, array: Any, offset: Any) -> tuple[Any, Callable[..., Any]]:
    """A pointer into a contiguous array, for ``numba.carray``: such views skip reference counts and reshape checks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])

    return numba.types.CPointer(array.dtype)(array, numba.intp), generate


@intrinsic
def transpose_tile(_: Any, source: Any, source_width: Any, target: Any, target_width: Any) -> tuple[Any, Any]:
    """Transpose 8 x 8 floats between two pointers, in vector registers. LLVM does not find this from a loop."""
    row_type = ir.VectorType(ir.FloatType(), 8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row_at(start: Any, width: Any, index: int) -> Any:
            return builder.bitcast(builder.gep(start, [builder.mul(width, width.type(index))]), row_type.as_pointer())

        rows = [builder.load(row_at(arguments[0], arguments[1], index), align=4) for index in range(8)]
        halves = [ir.VectorType(ir.IntType(32), 8)([i + j for i in range(k, k + 4) for j in (0, 8)]) for k in (0, 4)]
        # Three perfect shuffles of 64 items transpose them.
        for _ in range(3):
            rows = [builder.shuffle_vector(rows[i], rows[i + 4], half) for i in range(4) for half in halves]
        for index, row in enumerate(rows):
            builder.store(row, row_at(arguments[2], arguments[3], index), align=4)

    return numba.void(source, numba.intp, target, numba.intp), generate
