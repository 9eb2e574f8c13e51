"""A quantisation with its sizes, as a batch of matrices in the order of their memory."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jax_ltblas._arrays.blocks import Extents, Shape, block_count, block_counts, grain
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.listing import sizes_text
from jax_ltblas._ops.quantize.call import HELD_ROWS, TILE, WHOLE, Call, KernelLayout
from jax_ltblas._ops.quantize.quantization import Quantization

_MAX_LENGTH = 2**31 - 1 - TILE
# A shorter row leaves a warp too little to load. A longer one does not fit a block's registers.
_HELD_ROW_LENGTHS = range(512, 32768 + 1)


class Copy(NamedTuple):
    # A block's extents: a number, "all", or "uneven" if the blocks of merged axes differ in size.
    rows: int | str
    columns: int | str
    transposed: bool
    is_measured: bool
    # It changes the time too little to need a key of its own.
    is_weighted: bool = False

    def __str__(self) -> str:
        notes = " transposed" * self.transposed + " measured" * self.is_measured
        return f"{self.rows}x{self.columns}{notes}"


def _extent(shape: Shape, extents: Extents) -> int | str:
    if not all(isinstance(length, int) and length for length in shape):
        return extents[-1] or "all"
    if (merged := grain(shape, extents)) is None:
        return "all"
    is_even = math.prod(block_counts(shape, extents)) == block_count(math.prod(shape), merged)
    return merged if is_even else "uneven"


@dataclasses.dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int]
    input_dtype: np.dtype
    dtype: np.dtype
    copies: tuple[Copy, ...]

    @classmethod
    def of(cls, quantization: Quantization, x: Any, is_flipped: bool) -> "Problem":
        """`is_flipped` says that x's memory has the columns' axes first."""
        step = -1 if is_flipped else 1
        batch, *matrix = quantization.groups(x.shape)
        copies = []
        for extents, swapped, *flags in quantization.layouts:
            rows, columns = list(map(_extent, matrix, quantization.groups(extents)[1:]))[::step]
            copies.append(Copy(rows, columns, swapped != is_flipped, *flags))
        shape = tuple(map(math.prod, (batch, *matrix[::step])))
        return cls((shape[0], shape[1], shape[2]), x.dtype, quantization.dtype, tuple(copies))

    @property
    def key(self) -> str:
        """As in `bfloat16[1,256,512] -> int8; 1xall, allx1 transposed`. Tables depend on it."""
        shape, copies = ",".join(map(str, self.shape)), ", ".join(map(str, self.copies))
        return f"{self.input_dtype}[{shape}] -> {self.dtype}; {copies}"

    def __str__(self) -> str:
        blocks = " and ".join(str(copy).replace("x", "×") for copy in self.copies)
        return (
            f"{sizes_text(*self.shape)} quantisation, {self.input_dtype} to "
            f"{self.dtype}, in blocks of {blocks}"
        )

    @property
    def holds_rows(self) -> bool:
        by_row = Copy(1, "all", transposed=False, is_measured=False)
        return self.copies == (by_row,) and self.shape[2] in _HELD_ROW_LENGTHS

    def as_call(self) -> Call:
        """Raises UnsupportedError if the kernels cannot run it."""
        if max(*self.shape, math.prod(block_counts(self.shape, (1, TILE, TILE)))) > _MAX_LENGTH:
            raise UnsupportedError("our kernel's dimensions are limited to 32 bits")
        layouts = (HELD_ROWS,) if self.holds_rows else tuple(map(self._layout, self.copies))
        return Call(self.input_dtype.name, self.dtype.name, *self.shape, layouts)

    def _layout(self, copy: Copy) -> KernelLayout:
        # An axis that fits a tile needs no first pass.
        rows, columns = (
            {1: 1, TILE: TILE, "all": TILE if length <= TILE else WHOLE}.get(extent)
            for extent, length in zip(copy[:2], self.shape[1:], strict=True)
        )
        if rows is None or columns is None or rows == columns == 1:
            raise UnsupportedError(
                f"our kernel's blocks span 1, {TILE} or all rows and columns, and several elements"
            )
        # As cuBLASLt reads it: contiguous across the lines that each have a scale, else along K.
        scale_transposed = rows == 1 or (columns != 1 and copy.transposed)
        has_maxima = copy.is_measured or WHOLE in (rows, columns)
        return KernelLayout(
            rows, columns, copy.transposed, scale_transposed, has_maxima, copy.is_weighted
        )
