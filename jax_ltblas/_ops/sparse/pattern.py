"""Groups of four along K of `w[..., K, N]`, and the portable form of a 2:4 weight.

Magnitudes are compared by their bits, as some platforms take a subnormal number for zero.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import Shape, block_count, split_into_blocks
from jax_ltblas._core.dtypes import is_real_float

GROUP, KEPT = 4, 2


def dealt(x: jax.Array, count: int = GROUP) -> list[jax.Array]:
    """Gives the first row of each group, then the second, and so on. Zeros fill the last group."""
    grouped = split_into_blocks(x, {x.ndim - 2: count})
    return [grouped[..., place, :] for place in range(count)]


def interleaved(parts: Sequence[jax.Array], rows: int) -> jax.Array:
    """Undoes `dealt`."""
    *batch, groups, columns = parts[0].shape
    return jnp.stack(parts, -2).reshape(*batch, groups * len(parts), columns)[..., :rows, :]


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def magnitudes(x: jax.Array) -> jax.Array:
    """Gives unsigned integers in the order of the magnitudes, with NaN above infinity."""
    if not is_real_float(x.dtype):
        return bits_of(jnp.abs(x))
    bits = bits_of(x)
    return bits & bits.dtype.type(np.iinfo(bits.dtype).max >> 1)


def _count(conditions: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, (each.astype(np.uint8) for each in conditions))


def pruned(w: jax.Array) -> jax.Array:
    sizes = dealt(magnitudes(lax.stop_gradient(w)))
    kept = [
        _count([*(s >= size for s in sizes[:place]), *(s > size for s in sizes[place + 1 :])])
        < KEPT
        for place, size in enumerate(sizes)
    ]
    return lax.select(interleaved(kept, w.shape[-2]), w, jnp.zeros_like(w))


def non_zeros(w: jax.Array) -> jax.Array:
    """Counts the non-zeros of each group."""
    return _count([size != 0 for size in dealt(magnitudes(w))])


def with_groups_replaced(w: jax.Array, replaced: jax.Array, fill: float) -> jax.Array:
    """Replaces each marked group by `fill` followed by zeros."""
    parts = [
        lax.select(replaced, jnp.full_like(part, 0 if place else fill), part)
        for place, part in enumerate(dealt(w))
    ]
    return interleaved(parts, w.shape[-2])


def portable_shapes(depth: int, columns: int) -> list[Shape]:
    groups = block_count(depth, GROUP)
    return [(KEPT * groups, columns), (block_count(groups, 2), columns)]


def encode_portable(w: jax.Array) -> list[jax.Array]:
    """Encodes a 2:4 weight as the values and indices that checkpoints hold.

    `values[..., 2 * groups, N]` has two rows for each group. `indices[..., ceil(groups / 2), N]`
    has a byte for each two groups, the first in its low half. Each half has the two values' places
    in their group, the first in its low two bits. If both have one place, the second is zero.
    """
    parts, is_set = dealt(bits_of(w)), [size != 0 for size in dealt(magnitudes(w))]

    def last_set(places: range) -> tuple[jax.Array, jax.Array]:
        value, index = jnp.zeros_like(parts[0]), jnp.zeros_like(parts[0], np.uint8)
        for place in places:
            value = jnp.where(is_set[place], parts[place], value)
            index = jnp.where(is_set[place], np.uint8(place), index)
        return value, index

    (first, first_place), (last, last_place) = map(last_set, (range(GROUP)[::-1], range(GROUP)))
    last = jnp.where(first_place == last_place, jnp.zeros_like(last), last)
    values = interleaved([first, last], KEPT * first.shape[-2])
    low, high = dealt(first_place | last_place << 2, 2)
    return [lax.bitcast_convert_type(values, w.dtype), low | high << 4]


def decode_portable(values: jax.Array, indices: jax.Array, depth: int) -> jax.Array:
    first, last = dealt(bits_of(values), KEPT)
    places = interleaved([indices & 15, indices >> 4], first.shape[-2])
    zeros = jnp.zeros_like(first)
    parts = [
        jnp.where(places & 3 == place, first, zeros) | jnp.where(places >> 2 == place, last, zeros)
        for place in range(GROUP)
    ]
    return lax.bitcast_convert_type(interleaved(parts, depth), values.dtype)
