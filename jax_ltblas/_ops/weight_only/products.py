"""Puts a product by a quantised weight in our kernels' form, or else converts the weight."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.codes import Coded
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.op import dense_product
from jax_ltblas._ops.matmul.product import (
    Labels,
    Product,
    Terms,
    apply_epilogue,
    positions,
    without,
)
from jax_ltblas._ops.policies import dots_saveable
from jax_ltblas._ops.ragged.op import RAGGED_ROWS
from jax_ltblas._ops.ragged.reference import Ragged, over_batch, owners_of_rows
from jax_ltblas._ops.weight_only.conversion import converted_product
from jax_ltblas._ops.weight_only.kernels import FLIPPED_COLUMNS, GROUP_UNIT
from jax_ltblas._ops.weight_only.layer import K, Layer, M, N, Operands
from jax_ltblas._ops.weight_only.op import WEIGHT_ONLY


def weight_only_product(
    product: Product,
    options: Options,
    lhs: Coded | jax.Array,
    rhs: Coded | jax.Array,
    *bias: jax.Array,
) -> jax.Array:
    """One operand is dense. The product has no sharding, and no term but a bias."""
    sides: Any = (lhs, product.lhs), (rhs, product.rhs)
    (x, x_labels), (w, w_labels) = sides[::-1] if isinstance(lhs, Coded) else sides
    matrix, free = w_labels[-2:], without(x_labels, w_labels)
    columns = without(matrix, x_labels)
    if len(matrix) == 2 and len(columns) == 1 and product.contracted == without(matrix, columns):
        is_flipped = columns == matrix[1:]
        if _kernels_serve(x, w, is_flipped, product, options):
            return _in_kernel_form(product, options, x, x_labels, w, w_labels, *bias)
    sizes = (x.shape[axis] for axis in positions(free, x_labels))
    rows = None if options.batch_invariant else math.prod(sizes)

    def converted(lhs: Any, rhs: Any, *bias: jax.Array) -> jax.Array:
        lhs, rhs = (each.blocked() if isinstance(each, Coded) else each for each in (lhs, rhs))

        def multiply(product: Product, *arrays: jax.Array) -> jax.Array:
            return dense_product(product, options, *arrays)

        return converted_product(multiply, rows, product, lhs, rhs, *bias)

    # A backward pass converts again, to keep no wide copy.
    return jax.checkpoint(converted, policy=dots_saveable)(lhs, rhs, *bias)


def weight_only_rows(
    ragged: Ragged, options: Options, x: jax.Array, w: Coded, *grouping: jax.Array
) -> jax.Array:
    """Multiplies ragged rows by quantised experts. The operands are as `RAGGED_ROWS` takes them."""
    is_flipped = not ragged.transposed
    product = Product(
        (M, K), (K, N) if is_flipped else (N, K), (M, N), ragged.dtype, ragged.precision
    )
    if w.order is not None and not is_flipped:
        x, w = over_batch(_in_experts_order, x, w.order, *grouping), w.replace(order=None)
    if _kernels_serve(x, w, is_flipped, product, options):
        operands = Operands(x, w.values, w.scale, w.zero_point, w.row_scale, None, *grouping)
        return _bind(operands, w, is_flipped, product, options)

    def converted(x: jax.Array, w: Coded, *grouping: jax.Array) -> jax.Array:
        wide = w.blocked().dequantized(x.dtype)
        return RAGGED_ROWS(x, wide, *grouping, ragged=ragged, options=options)[0]

    return jax.checkpoint(converted, policy=dots_saveable)(x, w, *grouping)


def _in_experts_order(x: jax.Array, order: jax.Array, *grouping: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, order[owners_of_rows(len(order), len(x), *grouping), 0], -1)


def _block_of(w: Coded) -> tuple[Any, ...]:
    return blocks.simplified(w.shape[-2:], w.coding.block)


def _kernels_serve(
    x: jax.Array, w: Coded, is_flipped: bool, product: Product, options: Options
) -> bool:
    if options.implementation == "xla" or (options.implementation == "ffi" and w.is_plain):
        return False
    if not all(isinstance(size, int) and size for size in (*x.shape, *w.shape)):
        return False
    if is_flipped and (w.coding.is_packed or w.order is not None or w.shape[-1] % FLIPPED_COLUMNS):
        return False
    group = _block_of(w)[0 if is_flipped else 1]
    # A kernel may round scaled weights to x's type, which a higher precision allows only in bf16.
    is_exact_enough = group is None or x.dtype == product.dtype == BF16
    return (
        x.dtype in (F16, BF16)
        and product.dtype in (F16, BF16, F32)
        and (group or 0) % GROUP_UNIT == 0
        and (
            product.has_default_precision
            or (isinstance(product.precision, tuple) and is_exact_enough)
        )
    )


def _in_kernel_form(
    product: Product,
    options: Options,
    x: jax.Array,
    x_labels: Labels,
    w: Coded,
    w_labels: Labels,
    *bias: jax.Array,
) -> jax.Array:
    [k], [n] = product.contracted, without(w_labels[-2:], product.contracted)
    *outer, m = without(x_labels, w_labels) or (-1,)
    batch = (*w_labels[:-2], *outer)
    labels, is_flipped = (*batch, m, k), n == w_labels[-1]
    sizes = {-1: 1} | dict(zip(x_labels + w_labels, x.shape + w.shape, strict=True))
    own = [label for label in labels if label in x_labels]
    x = x.transpose(positions(own, x_labels))
    x = lax.broadcast_in_dim(x, [sizes[label] for label in labels], positions(own, labels))
    w = jax.tree.map(lambda leaf: lax.expand_dims(leaf, range(len(w_labels) - 2, len(batch))), w)
    if w.order is not None:
        x = jnp.take_along_axis(x, w.order, -1, mode="promise_in_bounds")

    # A bias lies along the result's last axis, which is not N if the weight is on the left.
    fuses = product.terms.bias in (None, (n,))
    core = Product(
        (M, K), (K, N) if is_flipped else (N, K), (M, N), product.dtype, product.precision
    )
    operands = Operands(x, w.values, w.scale, w.zero_point, w.row_scale)
    if fuses:
        core = core.replace(terms=Terms(bias=(N,) if bias else None), activation=product.activation)
    if fuses and bias:
        operands = operands._replace(bias=lax.broadcast_to_rank(bias[0], len(batch) + 1))
    y = _bind(operands, w, is_flipped, core, options)
    y_labels = without((*batch, m, n), (-1,))
    y = (y if m >= 0 else y[..., 0, :]).transpose(positions(product.out, y_labels))
    return y if fuses else apply_epilogue(y, *bias, product=product)[0]


def _bind(
    operands: Operands, w: Coded, is_flipped: bool, product: Product, options: Options
) -> jax.Array:
    layer = Layer(w.coding._replace(block=_block_of(w)), operands.names, is_flipped)
    # A table that was tuned for cuBLASLt's product of the converted weight lacks this operation.
    options = options.without_library_demands if w.is_plain else options
    return WEIGHT_ONLY.on(operands, layer, product, options)
