"""A product of two quantised operands: its reference, and its sizes as one batch of matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents, grain
from jax_ltblas._core.dtypes import BF16, F32
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._ops.matmul.product import (
    HIGHEST,
    Activation,
    Labels,
    Product,
    Terms,
    among,
    apply_epilogue,
    positions,
)
from jax_ltblas._ops.matmul.reference import long_fp8_sums, reference_product
from jax_ltblas._ops.quantization import widened

BothExtents = tuple[Extents, Extents]


def unfused(product: Product) -> Product:
    """Gives the product in f32, with no epilogue."""
    return product.replace(dtype=F32, terms=Terms(), activation=None)


def has_one_scale_along_k(extents: Extents, labels: Labels, product: Product) -> bool:
    return all(extents[axis] is None for axis in positions(product.contracted, labels))


def _for_each_sum(operand: Blocked, labels: Labels, product: Product, shape: Any) -> jax.Array:
    scale = blocks.spread(operand.scale, operand.values.shape, operand.extents)
    scale = lax.squeeze(scale, positions(product.contracted, labels))
    kept, wanted = among(labels, product.out), among(product.out, labels)
    scale = lax.transpose(scale, positions(wanted, kept))
    return lax.broadcast_in_dim(scale, shape, positions(wanted, product.out))


def rescaled(sums: jax.Array, product: Product, *operands: tuple[Blocked, Labels]) -> jax.Array:
    """Applies to the product of the values one or two scales that do not vary along K."""
    scales = [_for_each_sum(*operand, product, sums.shape) for operand in operands]
    return times_both(sums, *scales) if len(scales) == 2 else sums * scales[0]


def times_both(sums: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Applies two scales, the smaller first, so that only a result that is too large overflows."""
    is_smaller = abs(a) < abs(b)
    return sums * jnp.where(is_smaller, a, b) * jnp.where(is_smaller, b, a)


def reference_scaled_product(
    *operands: jax.Array, product: Product, extents: BothExtents
) -> list[jax.Array]:
    """Computes `(lhs, rhs, lhs_scale, rhs_scale, [bias]) -> (result,)`."""
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
    pairs = (lhs, product.lhs), (rhs, product.rhs)
    if not all(has_one_scale_along_k(x.extents, labels, product) for x, labels in pairs):
        # f16 would not hold the operands' range.
        dtype = BF16 if product.dtype == BF16 and product.precision != HIGHEST else F32
        dense = (x.dequantized().astype(dtype) for x in (lhs, rhs))
        return reference_product(*dense, *operands[4:], product=product)
    sums = rescaled(long_fp8_sums(lhs.values, rhs.values, unfused(product)), product, *pairs)
    return apply_epilogue(sums, *map(widened, operands[4:]), product=product)


class Side(NamedTuple):
    """An operand, as lines of K elements: the rows of lhs, or the columns of rhs."""

    dtype: np.dtype
    # This many lines, and terms of each, share a scale. None stands for all.
    lines: int | None
    terms: int | None
    is_k_contiguous: bool

    def as_stored(self, line_name: str) -> tuple[str, tuple[str, ...]]:
        """Gives the names of the operand's axes, and its block, in stored order."""
        step = 1 if self.is_k_contiguous else -1
        block = tuple(str(extent or "all") for extent in (self.lines, self.terms))
        return ",".join((line_name, "k")[::step]), block[::step]

    def key(self, line_name: str) -> str:
        axes, block = self.as_stored(line_name)
        return f"{self.dtype}[{axes}]/{'x'.join(block)}"

    def describe(self, line_name: str) -> str:
        axes, block = self.as_stored(line_name)
        return f"{self.dtype}[{axes.upper()}] in blocks of {'×'.join(block)}"


def groups_of(product: Product, labels: Labels) -> tuple[Labels, Labels, Labels]:
    """Gives an operand's batch, lines and terms, each in the order in which its axes merge."""
    batch = among(product.out, product.batch)
    lines = tuple(label for label in among(product.out, labels) if label not in batch)
    return batch, lines, product.contracted


def _side(
    product: Product, labels: Labels, aval: Any, extents: Extents, order: Sequence[int]
) -> tuple[Side, list[Any]]:
    """Describes one operand, and gives the lengths of its groups."""
    groups = [positions(group, labels) for group in groups_of(product, labels)]
    shapes = [tuple(aval.shape[axis] for axis in axes) for axes in groups]
    is_concrete = all(isinstance(length, int) for length in aval.shape)
    lines, terms = (
        grain(shape, tuple(extents[axis] for axis in axes)) if is_concrete else 1
        for shape, axes in zip(shapes[1:], groups[1:], strict=True)
    )
    is_k_contiguous = among(sum(groups, ()), order) == tuple(order)
    return Side(aval.dtype, lines, terms, is_k_contiguous), list(map(math.prod, shapes))


@dataclasses.dataclass(frozen=True)
class ScaledProblem:
    batch: int
    m: int
    n: int
    k: int
    lhs: Side
    rhs: Side
    dtype: np.dtype
    has_bias: bool
    activation: Activation | None
    has_fast_sums: bool
    # These say how the operands' own axes merge into the sizes above.
    product: Product
    extents: BothExtents

    @classmethod
    def of(
        cls,
        product: Product,
        extents: BothExtents,
        avals: Sequence[Any],
        orders: Sequence[Sequence[int]],
    ) -> "ScaledProblem":
        """Merges axes into sizes. `orders` lists each operand's long axes from major to minor."""
        lhs, (batch, m, k) = _side(product, product.lhs, avals[0], extents[0], orders[0])
        rhs, (_, n, _) = _side(product, product.rhs, avals[1], extents[1], orders[1])
        has_bias = product.terms.bias is not None
        # Scales that vary along K are applied as the sums move into f32.
        is_fast = product.allows_fast_sums and lhs.terms is None and rhs.terms is None
        epilogue = has_bias, product.activation
        return cls(batch, m, n, k, lhs, rhs, product.dtype, *epilogue, is_fast, product, extents)

    @property
    def is_empty(self) -> bool:
        return self.flops == 0

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def has_one_scale_along_k(self) -> bool:
        return self.lhs.terms is None and self.rhs.terms is None

    @property
    def epilogue_steps(self) -> list[str]:
        return (["bias"] if self.has_bias else []) + ([self.activation] if self.activation else [])

    @property
    def key(self) -> str:
        """Names the problem in tables, which depend on every character."""
        parts = (
            f"{self.lhs.key('m')} @ {self.rhs.key('n')} -> {self.dtype}",
            f"b={self.batch} m={self.m} n={self.n} k={self.k}",
            " ".join(self.epilogue_steps),
            "fast sums" if self.has_fast_sums else "",
        )
        return "; ".join(filter(None, parts))

    def __str__(self) -> str:
        operands = f"{self.lhs.describe('m')} by {self.rhs.describe('n')}"
        size = sizes_text(self.batch, self.m, self.n, self.k)
        notes = self.epilogue_steps + (["fast sums"] if self.has_fast_sums else [])
        return ", ".join([f"{size} product, {operands} to {self.dtype}", *notes])
