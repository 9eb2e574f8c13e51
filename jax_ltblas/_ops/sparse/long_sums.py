"""Accurate FP8 products by a compressed weight, whose library loses the low bits of long sums.

The weight cannot be cut along K. So a few tokens are each dealt out over several rows, which are
zero outside one piece of K. Many tokens are multiplied by the weight made dense.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays.blocks import Blocked, block_count
from jax_ltblas._core.dtypes import F32, I32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import Terms
from jax_ltblas._ops.scaled.multiply import multiply
from jax_ltblas._ops.sparse.layer import Layer

# Terms of one sign lose about 0.2% of a sum this long, on an H100.
PIECE = 256
# Decompressing multiplies K rows, so it pays before the pieces have as many.
_FEW_TOKENS = PIECE // 2


def has_few_tokens(x: jax.Array, layer: Layer) -> bool:
    tokens = math.prod(x.shape[layer.stack_rank : -1])
    return isinstance(tokens, int) and tokens <= _FEW_TOKENS


def in_pieces(x: jax.Array) -> jax.Array:
    """From `[..., K]` to `[..., pieces, K]`, which sum to it."""
    shape = (*x.shape[:-1], block_count(x.shape[-1], PIECE), x.shape[-1])
    piece, place = (lax.broadcasted_iota(I32, shape, axis) for axis in (x.ndim - 1, x.ndim))
    copies = jnp.broadcast_to(x[..., None, :], shape)
    return lax.select(place // PIECE == piece, copies, jnp.zeros_like(copies))


def by_dense_weight(
    layer: Layer, options: Options, x: jax.Array, w: jax.Array, *extras: jax.Array
) -> jax.Array:
    """`w` has the values alone, in any type, and `extras` are as `Layer.finish` takes them."""
    (column_scale, token_scale, *bias), stack = extras, (1,) * layer.stack_rank
    product = layer.dense_product(x.ndim, layer.dtype)
    # cuBLASLt lacks some products that cuSPARSELt has, such as that of two e5m2 operands.
    options = options._replace(implementation="auto")
    lhs = Blocked(x, token_scale, (1,) * token_scale.ndim + (None,) * (x.ndim - token_scale.ndim))
    if column_scale.shape[-1] == 1:
        rhs = Blocked(w.astype(x.dtype), column_scale[..., 0], (*stack, None, None))
    else:
        rhs = Blocked(w.astype(x.dtype), column_scale, (*stack, None, 1))
    # The library's FP8 products have no batch of biases.
    if layer.stack_rank and bias:
        sums = multiply(product.replace(dtype=F32), options, lhs, rhs)
        return layer._replace(is_scaled=False).finish(sums, *bias)
    terms = Terms(bias=product.out[-1:] if bias else None)
    product = product.replace(terms=terms, activation="relu" if layer.has_relu else None)
    return multiply(product, options, lhs, rhs, *bias)
