"""Names the axes of the grid of devices on which XLA has laid out some arrays.

A mesh's own axes would not do: XLA can split one between two dimensions, as after a reshape.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

# Axes of the grid, from major to minor.
Axes = tuple[int, ...]
# Those that split each dimension of an array.
Tiling = tuple[Axes, ...]


def tiling_of(factors: Iterable[int], axes_by_factor: Mapping[int, Axes]) -> Tiling:
    return tuple(axes_by_factor.get(factor, ()) for factor in factors)


def prime_factors(number: int) -> list[int]:
    smallest = next((p for p in range(2, number + 1) if number % p == 0), None)
    return [smallest, *prime_factors(number // smallest)] if smallest else []


def common_grid(tile_indices: Sequence[np.ndarray]) -> tuple[tuple[int, ...], list[Tiling]]:
    """The sizes of a grid of primes, and each array's tiling on it.

    `tile_indices[array][device, dimension]` is the tile that a device holds. A dimension whose
    tiles follow no axes of the grid counts as whole.
    """

    def on(grid: tuple[int, ...]) -> list[Tiling]:
        return [tuple(_axes(each.reshape(grid)) for each in array.T) for array in tile_indices]

    def named_tiles(grid: tuple[int, ...]) -> int:
        return math.prod(grid[axis] for tiling in on(grid) for axes in tiling for axis in axes)

    grid = max(_orderings(prime_factors(len(tile_indices[0]))), key=named_tiles)
    return grid, on(grid)


def _orderings(sizes: list[int]) -> Iterator[tuple[int, ...]]:
    if not sizes:
        yield ()
    for size in dict.fromkeys(sizes):
        rest = list(sizes)
        rest.remove(size)
        yield from ((size, *others) for others in _orderings(rest))


def _axes(tiles: np.ndarray) -> Axes:
    steps = [tiles[tuple(unit)] for unit in np.eye(tiles.ndim, dtype=int)]
    axes = sorted(np.flatnonzero(steps).tolist(), key=steps.__getitem__, reverse=True)
    expected, coordinates = 0, np.indices(tiles.shape)
    for axis in axes:
        expected = expected * tiles.shape[axis] + coordinates[axis]
    return tuple(axes) if (tiles == expected).all() else ()
