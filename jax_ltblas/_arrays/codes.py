"""Quantised matrices as they lie in memory, and the packing of 4-bit codes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Shape
from jax_ltblas._core.dtypes import BF16, E2M1, E4M3, E8M0, F32, FOUR_BITS, I4, I8, I32, U8, U32

Block = tuple[int | None, int | None]

CODES_PER_WORD = 8
_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5
# Scales of these types are stored as bytes, which every checkpoint format keeps unchanged.
SCALE_BYTES = {E8M0: U8, E4M3: I8}


def _shifts(places: jax.Array) -> jax.Array:
    """A word holds its even places in its low half, so that one mask gives a kernel two terms."""
    return (places % 2 * 16 + places % CODES_PER_WORD // 2 * 4).astype(U32)


def _word_shifts(rank: int) -> jax.Array:
    return lax.broadcast_to_rank(_shifts(jnp.arange(CODES_PER_WORD)), rank)


def pack(codes: jax.Array) -> jax.Array:
    """Packs integers from 0 to 15 along the last axis, into uint32 words. Zeros fill the last."""
    words = blocks.split_into_blocks(codes.astype(U32), {codes.ndim - 1: CODES_PER_WORD})
    return (words << _word_shifts(words.ndim)).sum(-1, U32)


def unpack(words: jax.Array, length: Any) -> jax.Array:
    codes = words[..., None] >> _word_shifts(words.ndim + 1) & 15
    return lax.slice_in_dim(lax.collapse(codes.astype(U8), words.ndim - 1), 0, length, axis=-1)


def codes_of(values: jax.Array) -> jax.Array:
    """Gives the bits of 4-bit values, as uint8. JAX 0.10.2 cannot compile a bitcast of them."""
    if values.dtype == E2M1:
        return nearest_e2m1_codes(values.astype(F32))
    return (values.astype(I8) & 15).astype(U8)


def nearest_e2m1_codes(x: jax.Array) -> jax.Array:
    """Rounds with ties to the even code, and saturates."""
    codes, size = jnp.signbit(x).astype(U8) << 3, jnp.abs(x)
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += (size >= midpoint if below % 2 else size > midpoint).astype(U8)
    return codes


def values_of(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    return _numbers(codes, dtype).astype(dtype)


def _numbers(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """Gives what 4-bit codes stand for, by arithmetic that XLA can fuse."""
    if dtype != E2M1:
        # On a CPU, XLA misreads an 8-bit constant that two fused additions share, so this shifts.
        return codes.astype(I8) << 4 >> 4 if dtype == I4 else codes.astype(I8)
    size = (codes & 7).astype(I32)
    # The code 2 is one, whose f32 exponent is 127. Below it lies e2m1's only subnormal.
    normal = lax.bitcast_convert_type(size + 252 << 22, F32)
    magnitude = jnp.where(size < 2, size.astype(F32) / 2, normal)
    return jnp.where(codes < 8, magnitude, -magnitude).astype(BF16)


def scale_type(stored: np.dtype) -> np.dtype:
    return next((dtype for dtype, each in SCALE_BYTES.items() if each == stored), stored)


def wide_scale(scale: jax.Array) -> jax.Array:
    """Gives a stored scale in f32."""
    if scale.dtype != U8:
        return (lax.bitcast_convert_type(scale, E4M3) if scale.dtype == I8 else scale).astype(F32)
    is_special = (scale == 0) | (scale == 255)
    bits = scale.astype(U32) << 23 | is_special.astype(U32) << 22
    return lax.bitcast_convert_type(bits, F32)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Gives an exact f32, for an int32 exponent from -126 to 127."""
    return lax.bitcast_convert_type(exponent + 127 << 23, F32)


class Coding(NamedTuple):
    dtype: np.dtype
    # This many of the stored rows and columns share a scale. None stands for all.
    block: Block
    # The last word of each row of 4-bit codes has this many to spare.
    spare: int = 0

    @property
    def is_packed(self) -> bool:
        return self.dtype in FOUR_BITS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """Matrices `[*batch, rows, columns]` that mean `(values - zero_point) * scale * row_scale`.

    All the arrays have one rank. A vector has no axis of rows.
    """

    # These are 8-bit values, or words of 4-bit codes.
    values: jax.Array
    scale: jax.Array
    coding: Coding = dataclasses.field(metadata={"static": True})
    zero_point: jax.Array | None = None
    # This is `[*batch, rows, 1]`, and needs a block of one row.
    row_scale: jax.Array | None = None
    # This is `[*batch, 1, columns]`, and gives each stored column's place in the matrix.
    order: jax.Array | None = None

    def replace(self, **changes: Any) -> "Coded":
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> Shape:
        *rest, length = self.values.shape
        return (
            *rest,
            length * CODES_PER_WORD - self.coding.spare if self.coding.is_packed else length,
        )

    @property
    def is_plain(self) -> bool:
        """Says whether these are 8-bit values and scales alone, as tensor cores can take them."""
        return not self.coding.is_packed and len(jax.tree.leaves(self)) == 2

    def codes(self) -> jax.Array:
        """Gives an element for each value, in the matrix's own order."""
        return self._in_order(self._unpacked())

    def blocked(self) -> Blocked:
        """Gives values that any 16-bit float holds exactly, and f32 scales."""
        values = self._unpacked()
        if self.coding.is_packed:
            values = _numbers(values, self.coding.dtype)
        if self.zero_point is not None:
            values = values.astype(np.int16) - self._spread(self.zero_point).astype(np.int16)
        extents = blocks.simplified(self.shape, self._extents)
        if self.order is not None:
            extents = (1,) * len(extents)
        shared = [axis for axis, extent in enumerate(extents) if extent is None]
        return Blocked(self._in_order(values), jnp.squeeze(self.whole_scale(), shared), extents)

    def whole_scale(self) -> jax.Array:
        scale = wide_scale(self.scale)
        return self.by_block(scale if self.row_scale is None else scale * self.row_scale)

    def by_block(self, term: jax.Array) -> jax.Array:
        """Where the columns have an order, their blocks are scattered, so each element is one."""
        if self.order is None:
            return term
        return self._in_order(jnp.broadcast_to(self._spread(term), self.shape))

    def lines(self, axis: int, indices: jax.Array) -> jax.Array:
        """Dequantises some rows or some columns of one matrix, and reads no others."""
        is_in_words = axis == 1 and self.coding.is_packed
        if axis == 1 and self.order is not None:
            indices = jnp.argsort(self.order[0])[indices]
        extent = self.coding.block[axis]
        block = (1, self.coding.block[1]) if axis == 0 else (self.coding.block[0], 1)

        def taken(x: Any, extent: int | None) -> Any:
            places = indices // extent if extent else jnp.zeros_like(indices)
            return None if x is None else jnp.take(x, places, axis, mode="clip")

        values = taken(self.values, CODES_PER_WORD if is_in_words else 1)
        coding = self.coding._replace(block=block)
        if is_in_words:
            values = _numbers((values >> _shifts(indices)[None] & 15).astype(U8), coding.dtype)
            coding = Coding(values.dtype, block)
        lines = Coded(
            values,
            taken(self.scale, extent),
            coding,
            taken(self.zero_point, extent),
            taken(self.row_scale, 1) if axis == 0 else self.row_scale,
            self.order if axis == 0 else None,
        )
        return lines.blocked().dequantized()

    @property
    def _extents(self) -> blocks.Extents:
        return blocks.extents_of(self.coding.block, self.values.ndim)

    def _unpacked(self) -> jax.Array:
        return unpack(self.values, self.shape[-1]) if self.coding.is_packed else self.values

    def _spread(self, term: jax.Array) -> jax.Array:
        return blocks.spread(term, self.shape, self._extents)

    def _in_order(self, x: jax.Array) -> jax.Array:
        return x if self.order is None else jnp.take_along_axis(x, jnp.argsort(self.order), -1)
