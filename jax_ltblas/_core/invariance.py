"""Which primitives can make a row's bits depend on its batch, and which cannot."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jaxprs import Graph
from jax_ltblas._core.rewriting import steps_of

# These round once, and alike in any type that is wide enough and on any processor.
ARITHMETIC = frozenset({"add", "add_any", "sub", "mul", "convert_element_type"})
FUNCTIONS = frozenset(
    {
        *("div", "rem", "sqrt", "rsqrt", "cbrt", "square", "integer_pow", "pow"),
        *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    }
)
PIN_NAME = "ltblas_pin"
_EXACT = frozenset(
    {
        *("reshape", "transpose", "broadcast_in_dim", "squeeze", "concatenate", "pad", "rev"),
        *("slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter", "split", "tile"),
        *("stack", "unstack", "copy", "iota", "empty", "empty2", "name", "stop_gradient"),
        *("select_n", "max", "min", "clamp", "neg", "abs", "sign", "floor", "ceil", "round"),
        *("reduce_max", "reduce_min", "cummax", "cummin", "sort", "top_k", "reduce_precision"),
        *("bitcast_convert_type", "optimization_barrier", "device_put", "sharding_constraint"),
        *("reshard", "mesh_cast", "pvary", "all_gather", "all_to_all", "ppermute", "pmax", "pmin"),
        *(PIN_NAME, "ltblas_quotient", "ltblas_exact_sum", "ltblas_permute"),
    }
)

# Under batch_invariant=True, a primitive is lowered as the computation that its form gives. A form
# takes the lowering's context, the options and the primitive's other parameters.
FORMS: dict[Primitive, Callable[..., Any]] = {}


def broken_promise(what: str, cause: object) -> UnsupportedError:
    return UnsupportedError(f"batch_invariant=True cannot hold for {what}: {cause}")


def is_inexact(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, np.inexact))


def widens(equation: JaxprEqn) -> bool:
    """Says whether an equation only converts to a type that holds every value."""
    if equation.primitive.name != "convert_element_type":
        return False
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return bool(before == after or before.itemsize < after.itemsize)


def is_asked_for(program: Jaxpr) -> bool:
    return any(_is_invariant(equation) for equation, _ in steps_of(program))


def doubts(program: Jaxpr) -> Iterator[tuple[str, str]]:
    """Yields the steps whose bits may depend on the batch, by kind, and why."""
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for equation, graph in steps_of(program):
        if cause := _doubt(equation, graph):
            counts[cause][equation.primitive.name] += 1
    for cause, names in counts.items():
        steps = ", ".join(f"{name} ({count})" for name, count in names.items())
        yield steps, f"batch_invariant=True cannot vouch for this: {cause}"


def _is_invariant(equation: JaxprEqn) -> bool:
    return bool(getattr(equation.params.get("options"), "batch_invariant", False))


def _doubt(equation: JaxprEqn, graph: Graph) -> str | None:
    name = equation.primitive.name
    if name in _EXACT or not any(map(is_inexact, equation.outvars)) or widens(equation):
        return None
    if equation.primitive in FORMS and _is_invariant(equation):
        return None
    if name in ARITHMETIC | FUNCTIONS:
        user = graph.only_user(equation.outvars[0])
        if user and user.primitive.name == PIN_NAME:
            return None
        return (
            "XLA may skip or merge these roundings, unless lt.accelerate has them in 16 to 64 bits"
        )
    if name.startswith("dot_product_attention"):
        return "cuDNN's attention orders its sums by the sizes; write attention with einsum"
    if name in ("dot_general", "ragged_dot_general", "reduce_sum"):
        return "XLA orders these sums by the sizes, unless lt.accelerate has them in 16 or 32 bits"
    return "its implementation, and the order of any sum in it, may depend on the sizes"
