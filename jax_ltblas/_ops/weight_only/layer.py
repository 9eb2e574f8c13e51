"""The one form of weight-only product that our kernels run, and its meaning in plain JAX.

It is `x[*batch, M, K]` by weights `[*batch, N, K]`, or by experts `[*batch, G, N, K]` with ragged
rows. x has the whole batch. The other operands have length one along axes that share them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.codes import CODES_PER_WORD, Coded, Coding
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.op import dense_product
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.matmul.reference import reference_product
from jax_ltblas._ops.ragged.op import RAGGED_ROWS
from jax_ltblas._ops.ragged.reference import Ragged, over_batch
from jax_ltblas._ops.weight_only.conversion import converted_product

# The `Product` of one item of the batch has these labels.
M, N, K = range(3)


class Operands(NamedTuple):
    """The primitive takes those that are not None, in this order."""

    x: Any
    values: Any
    scale: Any
    zero_point: Any = None
    row_scale: Any = None
    bias: Any = None
    sizes: Any = None
    offset: Any = None

    @property
    def present(self) -> list[Any]:
        return [each for each in self if each is not None]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, each in self._asdict().items() if each is not None)

    @property
    def grouping(self) -> list[Any]:
        return [each for each in (self.sizes, self.offset) if each is not None]


WEIGHT_NAMES = "values", "scale", "zero_point", "row_scale"


class Layer(NamedTuple):
    """The static description of the operands."""

    coding: Coding
    # These are the `Operands.names`.
    names: tuple[str, ...]
    # This says whether the weights are `[K, N]`, which only 8-bit ones without a row scale may be.
    is_flipped: bool = False
    # If this is true, each axis of N or K is two: its blocks, and the places in a block.
    is_split: bool = False

    def named(self, operands: Sequence[Any]) -> Operands:
        return Operands(**dict(zip(self.names, operands, strict=True)))

    @property
    def block(self) -> tuple[int | None, int | None]:
        """Gives the extents along N and K."""
        rows, columns = self.coding.block
        return (columns, rows) if self.is_flipped else (rows, columns)

    @property
    def inner_lengths(self) -> tuple[int, int]:
        """Gives the lengths of the second axes of N and K, once they are split."""
        block_n, group = self.block
        return block_n or 1, group or (CODES_PER_WORD if self.coding.is_packed else 1)

    @property
    def unsplit(self) -> "Layer":
        """Describes the `merged` operands. Splitting has padded x to whole words too."""
        if not self.is_split:
            return self
        return self._replace(coding=self.coding._replace(spare=0), is_split=False)

    def split(self, operands: Operands) -> Operands:
        """Gives blocks axes of their own, so that each axis of a scale is one of its values'."""
        n, k = self.inner_lengths
        words = k // CODES_PER_WORD if self.coding.is_packed else k
        inner = {"x": (k,), "values": (words, n) if self.is_flipped else (n, words)}

        def split(name: str, lengths: tuple[int, ...]) -> Any:
            x = getattr(operands, name)
            return blocks.split_into_blocks(x, dict(enumerate(lengths, x.ndim - len(lengths))))

        inner |= {"bias": (n,)} if operands.bias is not None else {}
        return operands._replace(**{name: split(name, each) for name, each in inner.items()})

    def merged(self, operands: Operands) -> Operands:
        if not self.is_split:
            return operands
        x, values, bias = operands.x, operands.values, operands.bias
        *batch, rows, inner_rows, columns, inner_columns = values.shape
        return operands._replace(
            x=lax.collapse(x, x.ndim - 2),
            values=values.reshape(*batch, rows * inner_rows, columns * inner_columns),
            bias=None if bias is None else lax.collapse(bias, bias.ndim - 2),
        )

    def coded(self, operands: Operands) -> Coded:
        coding = self.unsplit.coding
        return Coded(
            operands.values, operands.scale, coding, operands.zero_point, operands.row_scale
        )


def by_conversion(
    layer: Layer,
    product: Product,
    options: Options | None,
    operands: Operands,
    backward: bool = False,
) -> jax.Array:
    """Converts the weights, and multiplies by our dense operations or, with no options, by XLA.

    With `backward`, x has the result's shape, and is multiplied by the transposed weights.
    """
    rows = None if options and options.batch_invariant else math.prod(operands.x.shape[:-1])
    core = product.replace(lhs=(M, N), out=(M, K)) if backward else product

    def multiply(product: Product, *arrays: jax.Array) -> jax.Array:
        if options is None:
            return reference_product(*arrays, product=product)[0]
        return dense_product(product, options, *arrays)

    def one_item(*arrays: jax.Array) -> jax.Array:
        own = Operands(**dict(zip(operands.names, arrays, strict=True)))
        weights = layer.coded(own).blocked()
        if own.sizes is None:
            bias = [] if own.bias is None else [own.bias]
            return converted_product(multiply, rows, core, own.x, weights, *bias)
        transposed = layer.is_flipped == backward
        ragged = Ragged(product.dtype, product.precision, len(own.values), transposed)
        arrays = own.x, weights.dequantized(own.x.dtype), *own.grouping
        if options is None:
            return RAGGED_ROWS.reference(*arrays, ragged=ragged)[0]
        return RAGGED_ROWS(*arrays, ragged=ragged, options=options)[0]

    return over_batch(one_item, *operands.present)
