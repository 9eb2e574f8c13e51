"""The 8-bit copies and products that a trainable ragged product and an MLP are made of."""

from typing import NamedTuple

import jax
import numpy as np

from jax_ltblas._arrays.blocks import Blocked, extents_of, simplified
from jax_ltblas._core.jax_internals import CanonicalPrecision
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import Product, Terms
from jax_ltblas._ops.quantization import Layout, Quantization
from jax_ltblas._ops.quantize_op import quantized_copies
from jax_ltblas._ops.ragged.reference import Ragged
from jax_ltblas._ops.ragged.scaled import SCALED_ROWS, SCALED_SUMS
from jax_ltblas._ops.recipes.recipe import Recipe
from jax_ltblas._ops.recipes.tokens import QUANTIZE_TOKENS, Copies, Tiles, Tokens
from jax_ltblas._ops.scaled.multiply import multiply


class Products(NamedTuple):
    """Every copy has the axis that a product sums over last."""

    recipe: Recipe
    precision: CanonicalPrecision
    options: Options
    # Each weight has this many matrices, or is a single dense one if this is zero.
    groups: int = 0

    def rows(self, x: jax.Array) -> Blocked:
        layout = Layout(simplified(x.shape, (self.recipe.left_lines, self.recipe.terms)), False)
        quantization = Quantization(self.recipe.dtype, 0, 1, (layout,))
        return quantized_copies(x, quantization, self.options)[0]

    def weight(self, w: jax.Array) -> list[Blocked]:
        """Gives the copies for `x @ w` and for `dy @ w.T`. One that is not used is never made."""
        block = self.recipe.terms, self.recipe.right_lines
        layouts = tuple(
            Layout(simplified(w.shape, extents_of(each, w.ndim)), is_forward)
            for each, is_forward in ((block, True), (block[::-1], False))
        )
        return quantized_copies(
            w, Quantization(self.recipe.dtype, w.ndim - 2, 1, layouts), self.options
        )

    def transposed(self, tiles: Tiles, x: jax.Array, weights: jax.Array) -> Blocked:
        return QUANTIZE_TOKENS.on(Tokens(False), self.options, tiles, weights, x)[0].transposed

    def cotangent(self, tiles: Tiles, dy: jax.Array, weights: jax.Array) -> Copies:
        if self.recipe.terms is None:
            return Copies(self.rows(dy), self.transposed(tiles, dy, weights))
        return QUANTIZE_TOKENS.on(Tokens(True), self.options, tiles, weights, dy)[0]

    def by_weight(self, x: Blocked, w: Blocked, dtype: np.dtype, *rest: jax.Array) -> jax.Array:
        """`rest` is the sizes and any offset, or for a dense weight, any bias."""
        if self.groups:
            return SCALED_ROWS.on(
                Ragged(dtype, self.precision, self.groups), self.options, x, w, *rest
            )
        terms = Terms(bias=(1,) if rest else None)
        product = Product((0, 2), (1, 2), (0, 1), dtype, self.precision, terms=terms)
        return multiply(product, self.options, x, w, *rest)

    def over_tokens(self, tiles: Tiles, x: Blocked, dy: Blocked, dtype: np.dtype) -> jax.Array:
        """Gives a weight's gradient from two transposed copies."""
        if not self.groups:
            return self.by_weight(x, dy, dtype)
        ragged = Ragged(dtype, self.precision, self.groups)
        return SCALED_SUMS.on(ragged, self.options, x, dy, tiles.sizes)
