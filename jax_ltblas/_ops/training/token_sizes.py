"""Evens out tokens before they share a scale, in the product that sums over them.

In `dy.T @ x`, a token may move a factor from x to dy. A large token with a small cotangent, as
padding has, would otherwise round all the others to zero. Ordinary tokens keep the factor one: to
divide each by its largest value would spread the noise of outlying features over all the rest.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._core.dtypes import F32, I32
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import HIGHEST, Product, without
from jax_ltblas._ops.matmul.sums import sum_to

# A token's bulk may be this many times the usual one before it counts as large.
_SLACK = 2
# And its largest value this many times the usual largest.
_PEAK_SLACK = 16
# So that no weighted value overflows.
_LARGEST = 2.0**40
_EXPONENT_BITS = 0x7F800000


def token_sizes(
    x: jax.Array, features: tuple[int, ...], token_rank: int, options: Options
) -> jax.Array:
    """A power of two for each token, or zero for one that is all zeros.

    Without the axes `features`, x has its batch and then `token_rank` axes of tokens.
    """
    magnitudes = abs(x.astype(F32))
    largest = magnitudes.max(features, initial=0)
    # This mean is moved little by a few outlying features.
    bulk = _sum(jnp.sqrt(magnitudes), features, options) ** 2
    count = jnp.asarray(math.prod(x.shape[axis] for axis in features), F32)
    bulk /= jnp.maximum(count, 1) ** 2
    tokens = tuple(range(bulk.ndim - token_rank, bulk.ndim))
    usual = jnp.expand_dims(_usual(bulk, tokens, options), tokens)

    sizes = jnp.minimum(jnp.maximum(bulk / (_SLACK * usual), 1), largest / usual)
    sizes = jnp.maximum(sizes, _sizes_of_peaks(largest, tokens, options))
    sizes = jnp.clip(sizes, 1 / _LARGEST, _LARGEST)
    powers = lax.bitcast_convert_type(lax.bitcast_convert_type(sizes, I32) & _EXPONENT_BITS, F32)
    return jnp.where(largest == 0, 0, jnp.where(jnp.isfinite(bulk) & (bulk > 0), powers, 1))


def _sizes_of_peaks(largest: jax.Array, tokens: tuple[int, ...], options: Options) -> jax.Array:
    """For tokens that are large in only a few features; zero for the others.

    Such a token often has a cotangent, which its whole factor would make swamp the others'. With
    the square root, neither x nor dy loses more than that.
    """
    counts = jnp.isfinite(largest) & (largest > 0)
    logs = _sum(jnp.log(jnp.where(counts, largest, 1)), tokens, options)
    typical = jnp.expand_dims(jnp.exp(logs / counts.sum(tokens, I32).astype(F32)), tokens)
    usual = jnp.expand_dims(_usual(largest, tokens, options), tokens)
    return jnp.where(largest > _PEAK_SLACK * typical, jnp.sqrt(2 * largest / usual), 0)


def _usual(bulk: jax.Array, tokens: tuple[int, ...], options: Options) -> jax.Array:
    """A mean of inverse squares, which large tokens hardly move, even where they are the most."""
    counts = jnp.isfinite(bulk) & (bulk > 0)
    # Within these bounds, the inverse square is a normal number.
    terms = jnp.where(counts, jnp.clip(bulk, 1e-15, 1e15) ** -2, 0)
    return jnp.sqrt(counts.sum(tokens, I32).astype(F32) / _sum(terms, tokens, options))


def _sum(x: jax.Array, axes: tuple[int, ...], options: Options) -> jax.Array:
    labels = tuple(range(x.ndim))
    return sum_to(options, x, without(labels, axes), Product((), (), labels, F32, HIGHEST))
