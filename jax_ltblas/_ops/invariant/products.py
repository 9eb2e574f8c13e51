"""A dense product whose terms are added in one order: on our GEMM, or else in a loop."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import DotAlgorithmPreset

from jax_ltblas._core.dtypes import BF16, F16, F32, is_real_float
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.invariant.steps import PIN
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.product import DEFAULT, Labels, Product, among, positions, without

# Every tiling of our kernels gives the same bits, so a table may choose any.
ON_KERNEL = Options("kernel", "heuristic", deterministic=True)

_ALL_BITS = {
    lax.Precision.HIGHEST,
    *(DotAlgorithmPreset.F32_F32_F32, DotAlgorithmPreset.TF32_TF32_F32_X3),
    *(DotAlgorithmPreset.BF16_BF16_F32_X6, DotAlgorithmPreset.BF16_BF16_F32_X9),
}

Multiply = Callable[[Product, jax.Array, jax.Array], jax.Array]


def check_types(product: Product, *dtypes: jnp.dtype) -> None:
    for dtype in (*dtypes, product.dtype):
        if dtype.itemsize > F32.itemsize:
            raise UnsupportedError(f"our kernels have no product in {dtype}")
    if product.precision == DotAlgorithmPreset.F64_F64_F64 or not is_real_float(product.dtype):
        raise UnsupportedError(f"our kernels have no such sums into {product.dtype}")


def in_order(multiply: Multiply, product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Gives `multiply` one contracted axis, so that no layout can change the order of its terms."""
    terms, k = product.contracted, 1 + max(product.lhs + product.rhs, default=0)
    if len(terms) == 1:
        return multiply(product, lhs, rhs)

    def merged(x: jax.Array, labels: Labels) -> jax.Array:
        kept = positions(without(labels, terms), labels)
        x = x.transpose((*kept, *positions(terms, labels)))
        return x.reshape(*x.shape[: len(kept)], math.prod(x.shape[len(kept) :]))

    own = product.replace(
        lhs=(*without(product.lhs, terms), k), rhs=(*without(product.rhs, terms), k)
    )
    return multiply(own, merged(lhs, product.lhs), merged(rhs, product.rhs))


def in_loop(product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    def terms_first(x: jax.Array, labels: Labels) -> jax.Array:
        x = x.transpose(positions((*product.contracted, *among(product.out, labels)), labels))
        absent = positions(without(product.out, labels), product.out)
        return lax.expand_dims(_widened(x), [axis + 1 for axis in absent])

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + PIN.on(pair[0] * pair[1]), None

    a, b = terms_first(lhs, product.lhs), terms_first(rhs, product.rhs)
    zeros = jnp.zeros(lax.broadcast_shapes(a.shape[1:], b.shape[1:]), F32)
    return _narrowed(lax.scan(add, align_varying_axes(zeros, a, b)[0], (a, b))[0], product)


def on_gemm(product: Product, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Multiplies f32 as sums of bf16 pieces, which lie side by side along K."""
    if not lhs.dtype == rhs.dtype == F16:
        precisions = product.precision if isinstance(product.precision, tuple) else ()
        count = 3 if _ALL_BITS & {product.precision, *precisions} else 2
        (a, whole_a), (b, whole_b) = _pieces(lhs, count), _pieces(rhs, count)
        # The small products come first, as tensor cores cut off what lies far below their sum.
        pairs = sorted(itertools.product(range(len(a)), range(len(b))), key=sum, reverse=True)
        pairs = [(i, j) for i, j in pairs if 0 < i + j < count]
        [axis], [other] = product.dimension_numbers[0]
        lhs = lax.concatenate([*(a[i] for i, _ in pairs), whole_a], axis)
        rhs = lax.concatenate([*(b[j] for _, j in pairs), whole_b], other)
    dtype = lhs.dtype if product.dtype == lhs.dtype else F32
    own = product.replace(dtype=dtype, precision=DEFAULT, prefers_gemv=False, keeps_order=True)
    return _narrowed(MATMUL.bind(lhs, rhs, product=own, options=ON_KERNEL)[0], product)


def _pieces(x: jax.Array, count: int) -> tuple[list[jax.Array], jax.Array]:
    """Gives finite bf16 pieces whose sum is x, and the first again with what is not finite."""
    if x.dtype == BF16 or x.dtype.itemsize == 1:
        x = x.astype(BF16)
        return [jnp.where(jnp.isfinite(x), x, 0)], x
    x = _widened(x)
    rest = jnp.where(jnp.isfinite(x), x, 0)
    # Rounding could make the first piece infinite, so it is cut off.
    cut = lax.bitcast_convert_type(rest, jnp.int32) & -(2**16)
    pieces = [lax.bitcast_convert_type(cut, F32).astype(BF16)]
    for _ in range(1, count):
        rest -= pieces[-1].astype(F32)
        pieces.append(PIN.on(rest.astype(BF16)))
    return pieces, jnp.where(jnp.isfinite(x), pieces[0], x.astype(BF16))


def _widened(x: jax.Array) -> jax.Array:
    return (PIN.on(x) if x.dtype in (F16, BF16, F32) else x).astype(F32)


def _narrowed(sums: jax.Array, product: Product) -> jax.Array:
    if sums.dtype == product.dtype:
        return sums
    result = sums.astype(product.dtype)
    return PIN.on(result) if result.dtype in (F16, BF16) else result
