"""Evens out the tokens that share a scale in a weight's gradient, dense or ragged."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import F32, I8, I32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.product import HIGHEST, Product, without
from jax_ltblas._ops.matmul.transformations import Binder, sum_to

# A token's bulk may be this many times the usual one before it counts as large.
_SLACK = 2
# A token's largest value may be this many times the usual largest.
_PEAK_SLACK = 16
# Sizes stay within this factor of one, so that no weighted value overflows.
_LARGEST = 2.0**40
_EXPONENT_BITS = 0x7F800000


def token_sizes(
    x: jax.Array, dtype: np.dtype, features: tuple[int, ...], token_rank: int, options: Options
) -> jax.Array:
    """Gives a power of two for each token, or zero for one that is all zeros.

    The sizes even out tokens before they share a scale of `dtype`. In `dy.T @ x`, a token may move
    a factor from x to dy. A large token with a small cotangent, as padding has, would otherwise
    round all the others to zero. Ordinary tokens keep the factor one: to divide each by its largest
    value would spread the noise of outlying features over all the rest.

    Without the axes `features`, x has its batch and then `token_rank` axes of tokens.
    """
    magnitudes = abs(x.astype(F32))
    largest = magnitudes.max(features, initial=0)
    tokens = tuple(range(largest.ndim - token_rank, largest.ndim))
    excess = largest / _usual(largest, tokens, options)
    if dtype == I8:
        # This mean is moved little by a few outlying features.
        count = jnp.asarray(math.prod(x.shape[axis] for axis in features), F32)
        bulk = (sum_over(jnp.sqrt(magnitudes), features, options) / jnp.maximum(count, 1)) ** 2
        usual = _usual(bulk, tokens, options)
        # One sparse token lowers the usual bulk, and must not be left to tower over the rest.
        sizes = jnp.maximum(jnp.minimum(bulk / (_SLACK * usual), excess), 1)
        sizes = jnp.minimum(sizes, largest / usual)
        # A token that is large in only a few features often has a cotangent, which the whole
        # factor would make swamp the others'. With the square root, x and dy share the loss.
        is_peak = largest > _PEAK_SLACK * _geometric_mean(largest, tokens, options)
        sizes = jnp.where(is_peak, jnp.maximum(sizes, jnp.sqrt(2 * excess)), sizes)
    else:
        # A float keeps its precision over a far wider range than the slack.
        sizes = jnp.maximum(excess / _PEAK_SLACK, 1)
    sizes = jnp.clip(sizes, 1 / _LARGEST, _LARGEST)
    powers = lax.bitcast_convert_type(lax.bitcast_convert_type(sizes, I32) & _EXPONENT_BITS, F32)
    return jnp.where(largest == 0, 0, jnp.where(jnp.isfinite(largest) & (sizes > 0), powers, 1))


def _geometric_mean(x: jax.Array, tokens: tuple[int, ...], options: Options) -> jax.Array:
    counts = jnp.isfinite(x) & (x > 0)
    logs = sum_over(jnp.log(jnp.where(counts, x, 1)), tokens, options)
    return jnp.expand_dims(jnp.exp(logs / counts.sum(tokens, I32).astype(F32)), tokens)


def _usual(x: jax.Array, tokens: tuple[int, ...], options: Options) -> jax.Array:
    """Averages by inverse squares, so that large tokens hardly count, even as a majority."""
    counts = jnp.isfinite(x) & (x > 0)
    # Within these bounds, the inverse square is a normal number.
    terms = sum_over(jnp.where(counts, jnp.clip(x, 1e-15, 1e15) ** -2, 0), tokens, options)
    return jnp.expand_dims(jnp.sqrt(counts.sum(tokens, I32).astype(F32) / terms), tokens)


def sum_over(x: jax.Array, axes: tuple[int, ...], options: Options) -> jax.Array:
    labels = tuple(range(x.ndim))
    bind = Binder(MATMUL, options.for_other_operations)
    return sum_to(bind, x, without(labels, axes), Product((), (), labels, F32, HIGHEST))
