"""`matmul` and `linear`, where an operand is `Quantized`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.auto_axes import with_auto_axes
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.operands import as_operand, dispatch
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.arguments import with_epilogue
from jax_ltblas._ops.matmul.labelling import Request, check_linear_weight, matmul_outline
from jax_ltblas._ops.matmul.product import Activation, Terms
from jax_ltblas._ops.scaled.multiply import multiply


def quantized_matmul(
    operation: str,
    operands: dict[str, Any],
    bias: jax.Array | None,
    activation: Activation | None,
    request: Request,
    options: Options,
) -> jax.Array:
    """`operands` are the two factors, by the names that errors give them."""

    def checked(name: str, x: Any) -> Any:
        if isinstance(x, Quantized):
            return x._as_operand(operation, name)
        return as_operand(operation, name, x)

    leaves, tree = jax.tree.flatten((*map(checked, operands, operands.values()), bias))
    static = operation, tuple(operands), tree, activation, request, options
    return dispatch(_product, *static, *leaves)


def _product(
    operation: str,
    names: tuple[str, str],
    tree: Any,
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
        # Only a stand-in's shape and sharding matter.
        a, b = (jax.typeof(jax.tree.leaves(x)[0]).update(dtype=dtype) for x in (lhs, rhs))
        trans_a, trans_b = (isinstance(x, Quantized) and x._is_transposed for x in (lhs, rhs))
        request = request._replace(preferred_element_type=None)
        outline = matmul_outline(a, b, request, trans_a, trans_b)
    product, terms = with_epilogue(
        operation, outline.product, outline.result.shape, Terms(bias=bias), activation
    )

    def compute(lhs: Any, rhs: Any, *bias: jax.Array) -> jax.Array:
        lhs, rhs = map(_squeezed, (lhs, rhs), outline.broadcast_axes)
        return multiply(product.replace(out_sharding=None), options, lhs, rhs, *bias)

    return with_auto_axes(compute, product.out_sharding, lhs, rhs, *terms)


def quantized_result_dtype(dense: np.dtype | None, preferred: Any) -> np.dtype:
    """`dense` is the type of the operand that is not quantised, if there is one."""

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


def _squeezed(x: Quantized | jax.Array, axes: tuple[int, ...]) -> Blocked | jax.Array:
    """`axes` are of the batch, so the scale has them too."""
    if not isinstance(x, Quantized):
        return lax.squeeze(x, axes)
    stored = x._blocked()
    extents = tuple(extent for axis, extent in enumerate(stored.extents) if axis not in axes)
    return Blocked(lax.squeeze(stored.values, axes), lax.squeeze(stored.scale, axes), extents)
