"""The description that the quantising primitive carries."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_ltblas._arrays.blocks import Extents, Shape, scale_shape


class Layout(NamedTuple):
    """One quantised copy of the input."""

    # Along the input's axes.
    extents: Extents
    # Whether the values and the scale have the columns' axes before the rows'.
    swapped: bool
    # Whether each block's largest magnitude is an operand, with its axes in the input's order.
    is_measured: bool = False
    # Whether x is first multiplied by a weight for each place along the copy's last group of axes.
    is_weighted: bool = False


@dataclasses.dataclass(frozen=True)
class Quantization:
    """`(x[*batch, *rows, *columns], *weights, *maxima) -> (values, scale)`, for each layout."""

    dtype: np.dtype
    batch_rank: int
    row_rank: int
    layouts: tuple[Layout, ...]
    # Whether no device needs another's elements: see `lowering.for_mesh`.
    is_for_mesh: bool = False

    def replace(self, **changes: Any) -> "Quantization":
        return dataclasses.replace(self, **changes)

    def groups(self, by_axis: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        """The items of the batch, of the rows and of the columns."""
        items, columns = tuple(by_axis), self.batch_rank + self.row_rank
        return items[: self.batch_rank], items[self.batch_rank : columns], items[columns:]

    def ordered(self, by_axis: Sequence[Any], swapped: bool) -> tuple[Any, ...]:
        batch, rows, columns = self.groups(by_axis)
        return batch + columns + rows if swapped else batch + rows + columns

    def weighted_axes(self, rank: int) -> dict[int, tuple[int, ...]]:
        """For each layout that has weights, by its place, the axes of x that they have."""
        batch, rows, columns = self.groups(range(rank))
        return {
            index: batch + (rows if layout.swapped else columns)
            for index, layout in enumerate(self.layouts)
            if layout.is_weighted
        }

    def result_extents(self, layout: Layout) -> Extents:
        return self.ordered(layout.extents, layout.swapped)

    def result_shapes(self, shape: Shape) -> list[Shape]:
        shapes = []
        for layout in self.layouts:
            values = self.ordered(shape, layout.swapped)
            shapes += [values, scale_shape(values, self.result_extents(layout))]
        return shapes
