"""The primitive for a product with a weight in cuSPARSELt's format, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_ltblas._arrays.blocks import block_count
from jax_ltblas._choice.task import Computation
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BF16, F32, FP8, I32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.primitive import dense_product
from jax_ltblas._ops.sparse import long_sums
from jax_ltblas._ops.sparse.layer import Layer
from jax_ltblas._ops.sparse.lowering import locate, sharding_rule
from jax_ltblas._ops.sparse.stamp import REMEDY
from jax_ltblas._ops.sparse.storage import Storage
from jax_ltblas._primitive.declare import declare_primitive
from jax_ltblas._primitive.derivatives import Jvp, define_jvp, jvp_of_plain
from jax_ltblas._primitive.operation import Operation

# Within these bounds, one product takes as much of the identity as is no larger than the weight.
_IDENTITY_ROWS = range(256, 4096)


def _types(x: jax.Array, *_: jax.Array, layer: Layer) -> list[jax.Array]:
    unknown = (x[..., :1].astype(F32) * np.nan).astype(layer.dtype)
    return [jnp.broadcast_to(unknown, (*x.shape[:-1], layer.storage.columns))]


def _with_long_sums(
    avals: Sequence[Any], _: Any, options: Options, *, layer: Layer
) -> Computation | None:
    """Restates an FP8 product whose sums are too long for the library's accumulator."""
    storage = layer.storage
    if layer.allows_fast_sums or storage.dtype not in FP8 or storage.depth <= long_sums.PIECE:
        return None
    bare = Layer(storage, layer.stack_rank, F32)

    def restated(x: jax.Array, compressed: jax.Array, *extras: jax.Array) -> list[jax.Array]:
        if long_sums.has_few_tokens(x, layer):
            sums = sparse_product(bare, options, long_sums.in_pieces(x), compressed).sum(-2)
            return [layer.finish(sums, *extras)]
        w = decompress(compressed, storage, options)
        return [long_sums.by_dense_weight(layer, options, x, w, *extras)]

    return restated


sparse_p = declare_primitive(
    Operation(
        "ltblas_sparse_product",
        _types,
        locate,
        sharding_rule,
        remedy=REMEDY,
        restated=_with_long_sums,
    )
)


def sparse_product(layer: Layer, options: Options, *operands: jax.Array) -> jax.Array:
    operands = tuple(jax_internals.align_varying_axes(*operands))
    return sparse_p.bind(*operands, layer=layer, options=options)[0]


def decompress(compressed: jax.Array, storage: Storage, options: Options) -> jax.Array:
    """`w[*stack, K, N]` without its scale. bf16 holds 8-bit values exactly."""
    stack, depth = compressed.shape[:-2], storage.depth
    layer = Layer(storage, len(stack), BF16 if storage.dtype.itemsize == 1 else storage.dtype)
    most = min(max(storage.columns, _IDENTITY_ROWS.start), _IDENTITY_ROWS.stop)
    count = block_count(depth, most)
    rows = block_count(depth, count)

    def rows_from(start: Any) -> jax.Array:
        row, column = (lax.broadcasted_iota(I32, (rows, depth), axis) for axis in (0, 1))
        identity = lax.broadcast((row + start == column).astype(storage.dtype), stack)
        return sparse_product(layer, options, identity, compressed)

    if count == 1:
        return rows_from(0)
    parts = jnp.moveaxis(lax.map(rows_from, rows * jnp.arange(count, dtype=I32)), 0, -3)
    return parts.reshape(*stack, count * rows, storage.columns)[..., :depth, :]


def _jvp(
    primals: Sequence[jax.Array], dots: Sequence[Any], *, layer: Layer, options: Options
) -> Jvp:
    y = sparse_product(layer, options, *primals)
    tangent = _linear_tangent(layer._replace(has_relu=False), options, primals, dots)
    return [y], [lax.select(y > 0, tangent, jnp.zeros_like(tangent)) if layer.has_relu else tangent]


# The weight's transpose is not 2:4, so a gradient needs it dense. The checkpoint makes that anew in
# the backward pass, and so saves only the compressed weight.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=(0, 1))
def _linear_tangent(
    layer: Layer, options: Options, primals: Sequence[jax.Array], dots: Sequence[Any]
) -> jax.Array:
    return jvp_of_plain(functools.partial(_on_dense_weight, layer, options), primals, dots)[1][0]


def _on_dense_weight(
    layer: Layer, options: Options, x: jax.Array, compressed: jax.Array, *extras: jax.Array
) -> list[jax.Array]:
    w = decompress(compressed, layer.storage, options)
    product = layer.dense_product(x.ndim, F32 if layer.is_scaled else layer.dtype)
    return [layer.finish(dense_product(product, options, x.astype(w.dtype), w), *extras)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, layer: Layer, options: Options
) -> list[jax.Array | None]:
    """For a caller's own linear function. `_jvp` binds nothing that needs it."""
    if layer.has_relu:
        raise TypeError("a product with an activation is not linear; use jax.vjp")
    linear = {i: x for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(given: dict[int, jax.Array]) -> list[jax.Array]:
        return _on_dense_weight(layer, options, *(given.get(i, x) for i, x in enumerate(operands)))

    zeros = {i: ad.zeros_like_aval(x.aval) for i, x in linear.items()}
    (results,) = jax.vjp(of_linear, zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return [results.get(i) for i in range(len(operands))]


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    layer: Layer,
    options: Options,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return [sparse_product(layer, options, *operands)], [None]

    def mapped(index: int) -> jax.Array:
        return jax_internals.mapped_first(axis_data, operands[index], axes[index])

    rank, by_token = layer.stack_rank, (0, 3) if layer.is_scaled else (0,)
    if any(axis is not None for index, axis in enumerate(axes) if index not in by_token):
        stacked = layer._replace(stack_rank=rank + 1)
        return [sparse_product(stacked, options, *map(mapped, range(len(operands))))], [0]

    # The mapped axis is one more of tokens, and shares the weight.
    shared = [jnp.moveaxis(mapped(0), 0, rank), *operands[1:]]
    if layer.is_scaled and (axes[3] is not None or operands[3].ndim > rank):
        scale = jnp.moveaxis(mapped(3), 0, rank)
        shared[3] = lax.broadcast_in_dim(scale, shared[0].shape[:-1], range(scale.ndim))
    return [sparse_product(layer, options, *shared)], [rank]


define_jvp(sparse_p, _jvp)
jax_internals.register_rule("transpose", sparse_p, _transpose)
jax_internals.register_rule("vmap", sparse_p, _batch)
