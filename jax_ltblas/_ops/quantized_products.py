"""Products with a `Quantized` operand, sent to the operation that suits them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.codes import Coded
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.invariance import broken_promise
from jax_ltblas._core.operands import as_operand, dispatch, with_auto_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.invariant.steadying import steadily, with_epilogue_apart
from jax_ltblas._ops.matmul.arguments import (
    Request,
    check_linear_weight,
    dot_general_outline,
    matmul_outline,
    with_epilogue,
)
from jax_ltblas._ops.matmul.product import Activation, DimensionNumbers, Product, Terms
from jax_ltblas._ops.scaled.multiply import multiply
from jax_ltblas._ops.weight_only.products import weight_only_product


def checked_operand(operation: str, name: str, x: Any) -> Any:
    if isinstance(x, Quantized):
        return x._as_operand(operation, name)
    return as_operand(operation, name, x)


def quantized_product(
    operation: str,
    operands: dict[str, Any],
    bias: jax.Array | None,
    activation: Activation | None,
    request: Request,
    options: Options,
    numbers: DimensionNumbers | None = None,
) -> jax.Array:
    """Multiplies the two `operands`, which are keyed by the names that errors give them.

    Without dimension numbers, it follows `matmul`.
    """
    checked = (checked_operand(operation, *each) for each in operands.items())
    leaves, tree = jax.tree.flatten((*checked, bias))
    static = operation, tuple(operands), tree, numbers, activation, request, options
    return dispatch(_product, *static, *leaves)


def _product(
    operation: str,
    names: tuple[str, str],
    tree: Any,
    numbers: DimensionNumbers | None,
    activation: Activation | None,
    request: Request,
    options: Options,
    *leaves: jax.Array,
) -> jax.Array:
    lhs, rhs, bias = jax.tree.unflatten(tree, leaves)
    with naming_operands(operation, **dict(zip(names, (lhs, rhs), strict=True))):
        if operation == "linear":
            check_linear_weight(rhs.shape)
        dense = next((x.dtype for x in (lhs, rhs) if not isinstance(x, Quantized)), None)
        dtype = quantized_result_dtype(dense, request.preferred_element_type)
        a, b = (stand_in(x, dtype) for x in (lhs, rhs))
        trans_a, trans_b = (isinstance(x, Quantized) and x._is_transposed for x in (lhs, rhs))
        request = request._replace(preferred_element_type=None)
        if numbers is None:
            outline = matmul_outline(a, b, request, trans_a, trans_b)
        else:
            outline = dot_general_outline(a, b, numbers, request, trans_a, trans_b)
    product, terms = with_epilogue(
        operation, outline.product, outline.result.shape, Terms(bias=bias), activation
    )

    def compute(lhs: Any, rhs: Any, *bias: jax.Array) -> jax.Array:
        lhs, rhs = map(_squeezed, (lhs, rhs), outline.broadcast_axes)
        own = product.replace(out_sharding=None)
        if not options.batch_invariant:
            return _multiply(own, options, lhs, rhs, *bias)
        return with_epilogue_apart(
            lambda bare: steadily(options, _multiply, bare, options, lhs, rhs), own, options, *bias
        )[0]

    check_row_scales(operation, options, lhs, numbers[0][0] if numbers else (lhs.ndim - 1,))
    return with_auto_axes(compute, product.out_sharding, lhs, rhs, *terms)


def check_row_scales(operation: str, options: Options, x: Any, terms: Sequence[int]) -> None:
    """Under batch_invariant=True, raises if rows share a scale. x is summed along `terms`."""
    if options.batch_invariant and isinstance(x, Quantized):
        extents = enumerate(x.block, x.ndim - len(x.block))
        if any(extent != 1 for axis, extent in extents if axis not in terms):
            raise broken_promise(
                operation,
                f"the rows of {x!r} share a scale, so each one's rounding depends on the others. "
                "Give each row its own, as block=(1, None) does",
            )


def stand_in(x: Quantized | jax.Array, dtype: np.dtype) -> Any:
    """Gives an abstract value in stored order, of which only the shape and the sharding matter."""
    return x._stand_in(dtype) if isinstance(x, Quantized) else jax.typeof(x).update(dtype=dtype)


def quantized_result_dtype(dense: np.dtype | None, preferred: Any) -> np.dtype:
    """Gives the result's type. `dense` is that of the operand that is not quantised, if any."""

    def is_wide_float(dtype: np.dtype) -> bool:
        return jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1

    if dense is not None and not is_wide_float(dense):
        raise TypeError(
            f"beside a Quantized, a dense operand must be a float of 16 bits or more, not {dense}; "
            "convert it, or give it a scale with lt.Quantized"
        )
    if preferred is None:
        return BF16 if dense is None else dense
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(preferred))
    is_complex = dense is not None and jnp.issubdtype(dense, jnp.complexfloating)
    allowed = (dense,) if is_complex else (BF16, F16, F32, *([] if dense is None else [dense]))
    if dtype not in allowed:
        names = ", ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"preferred_element_type must be one of {names}, not {dtype}")
    return dtype


def _squeezed(x: Quantized | jax.Array, axes: tuple[int, ...]) -> Coded | jax.Array:
    """Drops batch axes of length one from an operand."""
    stored = x._coded() if isinstance(x, Quantized) else x
    return jax.tree.map(lambda leaf: lax.squeeze(leaf, axes), stored)


def _multiply(
    product: Product, options: Options, lhs: Any, rhs: Any, *bias: jax.Array
) -> jax.Array:
    if isinstance(lhs, Coded) and isinstance(rhs, Coded):
        if lhs.is_plain and rhs.is_plain:
            return multiply(product, options, lhs.blocked(), rhs.blocked(), *bias)
        # No 8-bit product takes packed values or zero points.
        if rhs.is_plain:
            rhs = widened(rhs, product.dtype)
        else:
            lhs = widened(lhs, product.dtype)
    return weight_only_product(product, options, lhs, rhs, *bias)


def widened(x: Coded, result_dtype: np.dtype) -> jax.Array:
    """Dequantises to a type that loses no digit and no range that the result could hold."""
    return x.blocked().dequantized().astype(BF16 if result_dtype == BF16 else F32)
