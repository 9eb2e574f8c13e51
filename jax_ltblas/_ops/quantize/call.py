"""One run of our quantising kernels, as plain data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ltblas._arrays.blocks import block_counts
from jax_ltblas._core.dtypes import F32

WHOLE, TILE = 0, 128


class KernelLayout(NamedTuple):
    # How many share a scale: 1, TILE or WHOLE.
    rows: int
    columns: int
    transposed: bool
    scale_transposed: bool
    # Whether the kernel reads each block's largest magnitude, laid out as its scale is.
    has_maxima: bool
    # Whether x is first multiplied by a weight for each place along the copy's contiguous axis.
    weighted: bool = False


# Alone, this layout has a kernel that holds whole rows, so needs no first pass.
HELD_ROWS = KernelLayout(1, WHOLE, False, True, False)


class Call(NamedTuple):
    """On a batch of row-major matrices."""

    input_type: str
    output_type: str
    batch: int
    rows: int
    columns: int
    layouts: tuple[KernelLayout, ...]

    def attributes(self) -> dict[str, Any]:
        fields = self._asdict()
        named = zip(("first", "second"), fields.pop("layouts"), strict=False)
        return fields | {name: layout._asdict() for name, layout in named}

    def values(self, layout: KernelLayout) -> jax.ShapeDtypeStruct:
        return self._matrices((self.rows, self.columns), layout.transposed, self.output_type)

    def scale(self, layout: KernelLayout) -> jax.ShapeDtypeStruct:
        extents = layout.rows or None, layout.columns or None
        counts = block_counts((self.rows, self.columns), extents)
        return self._matrices(counts, layout.scale_transposed, F32)

    def _matrices(self, shape: Any, transposed: bool, dtype: Any) -> jax.ShapeDtypeStruct:
        matrix = shape[::-1] if transposed else shape
        return jax.ShapeDtypeStruct((self.batch, *matrix), np.dtype(dtype))


def call_find_maxima(call: Call, x: jax.Array, *weights: jax.Array) -> Sequence[jax.Array]:
    """Gives them for each layout that has them."""
    types = [call.scale(layout) for layout in call.layouts if layout.has_maxima]
    return _custom_call("ltblas_find_maxima", call, [x, *weights], types)


def call_quantize(call: Call, x: jax.Array, *rest: jax.Array) -> Sequence[jax.Array]:
    """`(x, *weights, *maxima)` gives the values and the scale of each layout."""
    types = [each for layout in call.layouts for each in (call.values(layout), call.scale(layout))]
    return _custom_call("ltblas_quantize", call, [x, *rest], types)


def _custom_call(
    target: str, call: Call, operands: Sequence[jax.Array], types: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(target, types)(*operands, **call.attributes())
