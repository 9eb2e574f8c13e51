"""Steps that leave a compiler no freedom: a rounding, a division, and a sum in any order."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BF16, F16, F32, F64, I32
from jax_ltblas._core.invariance import PIN_NAME
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.op import Batched, Op

PINNED_TYPES, SUMMED_TYPES = (F16, BF16, F32, F64), (F16, BF16, F32)
MOST_TERMS = 2**24

# Terms are scaled to under four, so an int32 holds sums of this many more bits.
_SUM_BITS = 28
# A sum keeps this many bits below its largest term, and one more for each doubling of its terms.
_KEPT_BITS = 20
_MANTISSA_BITS, _INFINITY = 23, 0x7F800000


class _Linear(Op):
    routines = ()

    def on(self, *operands: jax.Array, **params: Any) -> jax.Array:
        return self.bind(*operands, options=Options(), **params)[0]


class Pin(_Linear):
    """Gives its operand, rounded to its type.

    XLA would keep 16-bit values in f32 between steps, and LLVM would merge a product with a sum,
    wherever the two share a kernel. Which steps share one depends on the sizes.
    """

    name = "pin"
    primitive_name = PIN_NAME

    def reference(self, x: jax.Array) -> list[jax.Array]:
        return [jax_internals.with_weak_type(_pinned(x), x.dtype, jax.typeof(x).weak_type)]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **_: Any) -> Jvp:
        return [self.on(primals[0])], tangents

    def transpose(self, cotangents: Sequence[Any], x: Any, **_: Any) -> Sequence[Any]:
        return cotangents

    def batch(self, axis_data: Any, operands: Any, axes: Any, **_: Any) -> Batched:
        return [self.on(operands[0])], axes


def _pinned(x: jax.Array) -> jax.Array:
    """No compiler can drop this minimum, although it changes only one NaN, into another."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits = lax.min(lax.bitcast_convert_type(x, unsigned), unsigned.type(np.iinfo(unsigned).max - 1))
    return lax.bitcast_convert_type(bits, x.dtype)


class Quotient(_Linear):
    """Divides arrays of one shape.

    XLA would multiply by the reciprocal of a divisor that is constant or broadcast, and one that
    the rows share is broadcast only if there are several.
    """

    name = "quotient"

    def reference(self, x: jax.Array, divisor: jax.Array) -> list[jax.Array]:
        return [lax.div(x, jnp.where(jnp.isnan(x), x, divisor))]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **_: Any) -> Jvp:
        return [self.on(*primals)], jvp_of_reference(lambda x, y: [x / y], primals, tangents)[1]

    def transpose(self, cotangents: Sequence[Any], x: Any, divisor: Any, **_: Any) -> list[Any]:
        [cotangent] = cotangents
        return [None if isinstance(cotangent, ad.Zero) else cotangent / divisor, None]

    def batch(self, axis_data: Any, operands: Any, axes: Any, **_: Any) -> Batched:
        if all(axis is None for axis in axes):
            return [self.on(*operands)], [None]
        pairs = zip(operands, axes, strict=True)
        return [self.on(*(jax_internals.mapped_first(axis_data, *pair) for pair in pairs))], [0]


class ExactSum(_Linear):
    """Sums in fixed point, on a grid that the largest term sets. Integers add in any order."""

    name = "exact_sum"

    def reference(self, x: jax.Array, *, axes: tuple[int, ...]) -> list[jax.Array]:
        total = _pinned(_sum_in_fixed_point(_pinned(x).astype(F32), axes).astype(x.dtype))
        return [jax_internals.with_weak_type(total, x.dtype, jax.typeof(x).weak_type)]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        axes = params["axes"]
        return [self.on(primals[0], axes=axes)], [lax.reduce_sum(tangents[0], axes)]

    def transpose(self, cotangents: Sequence[Any], x: Any, **params: Any) -> list[Any]:
        [cotangent] = cotangents
        if isinstance(cotangent, ad.Zero):
            return [None]
        kept = [axis for axis in range(x.aval.ndim) if axis not in params["axes"]]
        sharding = jax_internals.explicit_sharding(x.aval)
        return [lax.broadcast_in_dim(cotangent, x.aval.shape, kept, out_sharding=sharding)]

    def batch(self, axis_data: Any, operands: Any, mapped: Any, **params: Any) -> Batched:  # type: ignore[override]
        [x], [axis], axes = operands, mapped, params["axes"]
        if axis is None:
            return [self.on(x, axes=axes)], [None]
        return [self.on(jnp.moveaxis(x, axis, 0), axes=tuple(each + 1 for each in axes))], [0]


def _sum_in_fixed_point(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    count_bits = (math.prod(x.shape[axis] for axis in axes) - 1).bit_length()
    digit_bits = _SUM_BITS - count_bits
    magnitudes = lax.bitcast_convert_type(x, I32) & 0x7FFFFFFF
    is_finite = magnitudes < _INFINITY
    # Within these exponents, both the unit and its inverse are normal numbers.
    exponent = jnp.clip(lax.reduce_max(magnitudes, axes) >> _MANTISSA_BITS, 1, 252)
    unit, inverse = (
        lax.bitcast_convert_type(each << _MANTISSA_BITS, F32)
        for each in (exponent + 1, 253 - exponent)
    )
    rest, parts = _pinned(jnp.where(is_finite, x, 0) * jnp.expand_dims(inverse, axes)), []
    for place in range(1, 1 + max(math.ceil((_KEPT_BITS + count_bits) / digit_bits), 2)):
        scaled = rest * 2.0**digit_bits
        digits = jnp.round(scaled)
        rest = scaled - digits
        sums = lax.reduce_sum(digits.astype(I32), axes)
        parts.append(sums.astype(F32) * 2.0 ** (-digit_bits * place))
    # Infinities and NaNs give the same in any order.
    others = lax.reduce_sum(jnp.where(is_finite, 0, x), axes)
    return _pinned(_pinned(sum(parts[-2::-1], parts[-1])) * unit) + others


PIN, QUOTIENT, EXACT_SUM = Pin(), Quotient(), ExactSum()
