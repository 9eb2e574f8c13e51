"""An MLP, dense or of experts, whose forward and backward products run in 8 bits."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._core.dtypes import F32, working_dtype
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.operands import is_spread_over_devices
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import Activation
from jax_ltblas._ops.mlp.layer import Arrays, Layer
from jax_ltblas._ops.recipes.dense import trainable_linear
from jax_ltblas._ops.recipes.hidden import SCALED_HIDDEN
from jax_ltblas._ops.recipes.products import Products
from jax_ltblas._ops.recipes.recipe import GROUPED_RECIPES, RECIPES
from jax_ltblas._ops.recipes.tokens import QUANTIZE_TOKENS, Tiles, Tokens


def mlp_in_8_bits(recipe: str, layer: Layer, options: Options, arrays: Arrays) -> jax.Array:
    """Takes arrays that are not empty, and all of one type but for the sizes."""
    x, is_dense = arrays.x, arrays.sizes is None
    fuses = recipe in GROUPED_RECIPES and isinstance(x.size, int)
    # Each product on its own knows how to split among devices.
    if is_dense and (not fuses or any(map(is_spread_over_devices, arrays.present))):
        linear = functools.partial(trainable_linear, recipe, layer.precision, options)
        pairs = (arrays.gate, None), (arrays.up, arrays.bias)
        hidden = layer.activated(*(linear(x, w, bias) for w, bias in pairs if w is not None))
        return linear(hidden, arrays.down, arrays.down_bias)
    flat = arrays._replace(x=x.reshape(-1, x.shape[-1]))
    working = [a if a is flat.sizes else a.astype(working_dtype(x.dtype)) for a in flat.present]
    # Inside shard_map, this makes JAX sum a shared weight's gradient across devices.
    aligned = Arrays(**dict(zip(flat.names, align_varying_axes(*working), strict=True)))
    products = Products(
        RECIPES[recipe], layer.precision, options, 0 if is_dense else len(arrays.up)
    )
    y = _trainable(products, layer.activation, aligned)
    return y.reshape(*x.shape[:-1], y.shape[-1]).astype(x.dtype)


def _present(*arrays: Any) -> list[Any]:
    return [each for each in arrays if each is not None]


def _forward(products: Products, activation: Activation, arrays: Arrays, keeps: bool = True) -> Any:
    """Saves the pre-activations, and otherwise only 8-bit copies."""
    x, dtype = products.rows(arrays.x), arrays.x.dtype
    *first, down = map(products.weight, _present(arrays.gate, arrays.up, arrays.down))
    factors, rest = [x, *(w[0] for w in first)], _present(arrays.bias, arrays.sizes)
    hidden, before = SCALED_HIDDEN.on(products, activation, dtype, keeps, factors, *rest)
    y = products.by_weight(hidden, down[0], dtype, *_present(arrays.down_bias, arrays.sizes))
    if not keeps:
        return y, None
    tiles = Tiles.of(y.shape[0], products.groups, *_present(arrays.sizes))
    evenings = tiles.evening(x), tiles.evening(hidden)
    transposed = products.transposed(tiles, arrays.x, 1 / evenings[0])
    small = Arrays(bias=arrays.bias, down_bias=arrays.down_bias, sizes=arrays.sizes)
    return y, (transposed, before, [w[1] for w in (*first, down)], tiles, evenings, small)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _trainable(products: Products, activation: Activation, arrays: Arrays) -> jax.Array:
    return _forward(products, activation, arrays, keeps=False)[0]


def _backward(products: Products, activation: Activation, saved: Any, dy: Any) -> tuple[Arrays]:
    x, before, (*first, down), tiles, (x_sizes, hidden_sizes), small = saved
    dtype, sizes, tokens = dy.dtype, _present(small.sizes), Tokens(False, len(before), activation)
    cotangent = products.cotangent(tiles, dy, hidden_sizes)
    given = products.by_weight(cotangent.by_token, down, dtype, *sizes)
    hidden, *slopes = QUANTIZE_TOKENS.on(
        tokens, products.options, tiles, 1 / hidden_sizes, given, x_sizes, *before
    )
    pairs = zip(slopes, first, strict=True)
    dx = (products.by_weight(each.by_token, w, dtype, *sizes) for each, w in pairs)
    *gate, up = (products.over_tokens(tiles, x, each.transposed, dtype) for each in slopes)

    def summed(bias: Any, rows: jax.Array) -> Any:
        return None if bias is None else jnp.sum(rows, 0, F32).astype(dtype)

    gradients = Arrays(
        functools.reduce(operator.add, dx),
        gate[0] if gate else None,
        up,
        summed(small.bias, tokens.made(given, *before)[-1]),
        products.over_tokens(tiles, hidden.transposed, cotangent.transposed, dtype),
        summed(small.down_bias, dy),
    )
    return (gradients,)


_trainable.defvjp(_forward, _backward)
