"""The two ragged products in plain JAX, at a cost that does not grow with the number of groups.

Each group is cut into tiles of about the mean group's size, so the tiles hold at most twice the
rows. A loop multiplies a few tiles at a time. `lax.ragged_dot` instead multiplies every row by
every group's weights.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.blocks import block_count, round_up
from jax_ltblas._core.dtypes import BF16, F32, I32, scale_dtype
from jax_ltblas._core.jax_internals import CanonicalPrecision, align_varying_axes
from jax_ltblas._ops.matmul.product import Labels, Product
from jax_ltblas._ops.matmul.reference import bf16_sums_in_f32, reference_product

_FEWEST_TILE_ROWS, _MOST_TILE_ROWS, _SYMBOLIC_TILE_ROWS = 8, 1024, 128
# One turn of the loop gathers about this many elements.
_TURN_ELEMENTS = 2**24
# Up to these sizes, a GPU multiplies all rows for every group in less time than the loop takes to
# gather the weights.
_FEW_ROWS, _MOST_REPEATED_ELEMENTS = 512, 2**27

_G, _M, _N, _K = range(4)


class Ragged(NamedTuple):
    """The static parameters of a ragged product."""

    dtype: np.dtype
    precision: CanonicalPrecision
    # The weights of ragged rows, or the results of ragged sums, hold this many groups.
    groups: int
    # This says whether the weights of ragged rows are [G, N, K], and not [G, K, N].
    transposed: bool = False
    # If this is true, no devices share a sum.
    keeps_order: bool = False

    def multiply(self, a: jax.Array, b: jax.Array, *labels: Labels) -> jax.Array:
        product = Product(labels[0], labels[1], labels[2], self.dtype, self.precision)
        if a.dtype == b.dtype == BF16 and self.dtype == F32:
            return bf16_sums_in_f32(a, b, product)
        return reference_product(a, b, product=product)[0]

    @property
    def weight_labels(self) -> Labels:
        return (_G, _N, _K) if self.transposed else (_G, _K, _N)


def reference_rows(*operands: jax.Array, ragged: Ragged) -> jax.Array:
    """Gives `y[*batch, M, N]` of `x[*batch, M, K]`, the weights, the sizes and any offset."""
    return over_batch(functools.partial(_rows, ragged), *operands)


def reference_sums(*operands: jax.Array, ragged: Ragged) -> jax.Array:
    """Gives `[*batch, G, K, N]` of `x[*batch, M, K]`, `y[*batch, M, N]`, and the grouping."""
    return over_batch(functools.partial(_sums, ragged), *operands)


def over_batch(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """All operands have the same batch axes, but one of length one is shared."""
    if operands[0].ndim == 2:
        return function(*operands)
    axes = [None if x.shape[0] == 1 else 0 for x in operands]
    squeezed = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
    inner = functools.partial(over_batch, function)
    return jax.vmap(inner, tuple(axes))(*squeezed) if 0 in axes else inner(*squeezed)[None]


def edges_of(groups: int, length: Any, sizes: jax.Array, offset: Any = 0) -> jax.Array:
    """Gives the first row of each held group, and the end of the last."""
    most = jnp.asarray(length, np.uint32)
    sizes = jnp.minimum(jnp.maximum(sizes, 0).astype(np.uint32), most)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, most), sizes).astype(I32)
    held = jnp.clip(offset, -groups, len(sizes)) + jnp.arange(groups + 1, dtype=I32)
    return jnp.pad(ends, (1, 0))[jnp.clip(held, 0, len(sizes))]


def owners_of_rows(groups: int, length: int, *grouping: jax.Array) -> jax.Array:
    """Gives each row's held group, or the nearest one if it has none."""
    inner_edges = edges_of(groups, length, *grouping)[None, 1:-1]
    return (inner_edges <= jnp.arange(length, dtype=I32)[:, None]).sum(-1)


class _Tiles(NamedTuple):
    """Each array's leading axes count the loop's turns, and the tiles of a turn."""

    # A tile that is not needed has a group beyond the last.
    group: jax.Array
    # A tile's rows beyond its group are beyond the array.
    rows: jax.Array
    ends_group: jax.Array


def _tiles(edges: jax.Array, length: Any, k: Any, n: Any) -> _Tiles:
    groups = len(edges) - 1
    if all(isinstance(size, int) for size in (length, k, n)):
        height = min(round_up(block_count(length, groups), _FEWEST_TILE_ROWS), _MOST_TILE_ROWS)
        count = min(length // height + groups, length)
        turns = block_count(count, max(_TURN_ELEMENTS // (k * n + height * (k + n)), 1))
        width = block_count(count, turns)
    else:
        height, width = _SYMBOLIC_TILE_ROWS, 1
        turns = length // height + groups
    counts = (jnp.diff(edges) + height - 1) // height
    tile_ends = jnp.cumsum(counts, dtype=I32)
    number = jnp.arange(turns * width, dtype=I32).reshape(turns, width)
    # Before JAX 0.12.2, searchsorted fails inside a shard_map over only some mesh axes.
    group = (tile_ends[None, None] <= number[..., None]).sum(-1, dtype=I32)
    own = jnp.minimum(group, groups - 1)
    first = edges[own] + (number - (tile_ends - counts)[own]) * height
    rows = first[..., None] + jnp.arange(height, dtype=I32)[None, None]
    is_inside = (group < groups)[..., None] & (rows < edges[own + 1][..., None])
    return _Tiles(group, jnp.where(is_inside, rows, length), number + 1 == tile_ends[own])


def _gathered(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)


def _zeros(shape: tuple[Any, ...], dtype: np.dtype, *like: jax.Array) -> jax.Array:
    """Inside `shard_map`, a loop's first carry must vary over the axes that its later ones do."""
    return align_varying_axes(jnp.zeros(shape, dtype), *like)[0]


def _by_platform(repeated: Any, tiled: Any, ragged: Ragged, n: Any, *arrays: jax.Array) -> Any:
    m, k = arrays[0].shape
    repeated, tiled = (functools.partial(each, ragged) for each in (repeated, tiled))
    is_concrete = all(isinstance(size, int) for size in (m, k, n))
    if is_concrete and m <= _FEW_ROWS and ragged.groups * m * max(k, n) <= _MOST_REPEATED_ELEMENTS:
        return lax.platform_dependent(*arrays, cuda=repeated, default=tiled)
    return tiled(*arrays)


def _rows(ragged: Ragged, x: jax.Array, w: jax.Array, *grouping: jax.Array) -> jax.Array:
    n = w.shape[ragged.weight_labels.index(_N)]
    if 0 in (*x.shape, *w.shape, len(grouping[0])):
        return _zeros((x.shape[0], n), ragged.dtype, x, w, *grouping)
    edges = edges_of(ragged.groups, x.shape[0], *grouping)
    return _by_platform(_repeated_rows, _tiled_rows, ragged, n, *align_varying_axes(x, w, edges))


def _tiled_rows(ragged: Ragged, x: jax.Array, w: jax.Array, edges: jax.Array) -> jax.Array:
    def turn(y: jax.Array, tiles: _Tiles) -> tuple[jax.Array, None]:
        pieces, weights = _gathered(x, tiles.rows), w.at[tiles.group].get(mode="clip")
        labels = (_G, _M, _K), ragged.weight_labels, (_G, _M, _N)
        return y.at[tiles.rows].set(ragged.multiply(pieces, weights, *labels), mode="drop"), None

    (m, k), n = x.shape, w.shape[ragged.weight_labels.index(_N)]
    return lax.scan(turn, _zeros((m, n), ragged.dtype, x), _tiles(edges, m, k, n))[0]


def _repeated_rows(ragged: Ragged, x: jax.Array, w: jax.Array, edges: jax.Array) -> jax.Array:
    every = ragged.multiply(x, w, (_M, _K), ragged.weight_labels, (_G, _M, _N))
    is_member = _membership(edges, len(x))
    own = every[is_member.argmax(0), jnp.arange(len(x))]
    return jnp.where(is_member.any(0)[:, None], own, jnp.zeros_like(own))


def _membership(edges: jax.Array, length: int) -> jax.Array:
    """Says for each group and row whether the row is the group's."""
    rows = jnp.arange(length, dtype=I32)[None]
    return (edges[:-1, None] <= rows) & (rows < edges[1:, None])


def _sums(ragged: Ragged, x: jax.Array, y: jax.Array, *grouping: jax.Array) -> jax.Array:
    if 0 in (*x.shape, *y.shape, len(grouping[0]), ragged.groups):
        return _zeros((ragged.groups, x.shape[1], y.shape[1]), ragged.dtype, x, y, *grouping)
    arrays = align_varying_axes(x, y, edges_of(ragged.groups, x.shape[0], *grouping))
    return _by_platform(_repeated_sums, _tiled_sums, ragged, y.shape[1], *arrays)


def _tiled_sums(ragged: Ragged, x: jax.Array, y: jax.Array, edges: jax.Array) -> jax.Array:
    """Adds a group's tiles in a fixed order, which a scatter that adds would not do on a GPU."""
    wide = ragged._replace(dtype=scale_dtype(ragged.dtype))

    def add_within_group(earlier: Any, later: Any) -> Any:
        is_same = (earlier[0] == later[0])[:, None, None]
        return later[0], jnp.where(is_same, earlier[1] + later[1], later[1])

    def turn(carry: Any, tiles: _Tiles) -> tuple[Any, None]:
        result, unfinished = carry
        pieces = _gathered(x, tiles.rows), _gathered(y, tiles.rows)
        own = tiles.group, wide.multiply(*pieces, (_G, _M, _K), (_G, _M, _N), (_G, _K, _N))
        _, sums = add_within_group(unfinished, lax.associative_scan(add_within_group, own))
        places = jnp.where(tiles.ends_group, tiles.group, ragged.groups)
        result = result.at[places].set(sums.astype(ragged.dtype), mode="drop")
        return (result, (tiles.group[-1:], sums[-1:])), None

    (m, k), n = x.shape, y.shape[1]
    nothing = _zeros((1,), I32, x), _zeros((1, k, n), wide.dtype, x)
    start = _zeros((ragged.groups, k, n), ragged.dtype, x), nothing
    return lax.scan(turn, start, _tiles(edges, m, k, n))[0][0]


def _repeated_sums(ragged: Ragged, x: jax.Array, y: jax.Array, edges: jax.Array) -> jax.Array:
    is_member = _membership(edges, len(x))[..., None]
    x, y = (jnp.where(is_member, each[None], jnp.zeros((), each.dtype)) for each in (x, y))
    return ragged.multiply(x, y, (_G, _M, _K), (_G, _M, _N), (_G, _K, _N))
