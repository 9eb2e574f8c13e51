"""A product whose forward pass and both backward products run in 8 bits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import Blocked, simplified
from jax_ltblas._core.dtypes import I8
from jax_ltblas._core.jax_internals import CanonicalPrecision
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import Labels, Product, positions
from jax_ltblas._ops.quantize.primitive import quantized_copies
from jax_ltblas._ops.quantize.quantization import Layout, Quantization
from jax_ltblas._ops.scaled.multiply import multiply
from jax_ltblas._ops.training.recipes import Recipe, along_merged
from jax_ltblas._ops.training.token_sizes import token_sizes


class Matrices(NamedTuple):
    """One of the three arrays."""

    # Its two groups of axes after the batch, in order: "mk" or "km", "kn" or "nk", and "mn".
    order: str
    dtype: np.dtype


class Step(NamedTuple):
    recipe: Recipe
    # How many axes each of the groups "b", "m", "n" and "k" has.
    ranks: tuple[int, ...]
    lhs: Matrices
    rhs: Matrices
    out: Matrices
    precision: CanonicalPrecision
    options: Options

    def rank(self, group: str) -> int:
        return self.ranks["bmnk".index(group)]

    def labels(self, groups: str) -> Labels:
        starts = {group: sum(self.ranks[:index]) for index, group in enumerate("bmnk")}
        return tuple(starts[g] + axis for g in groups for axis in range(self.rank(g)))


def _quantized(
    step: Step, x: jax.Array, array: Matrices, sums: str, **weights: jax.Array
) -> list[Blocked]:
    """For a sum over each of these groups, a copy that has that group last, and any weights."""
    recipe, (rows, _) = step.recipe, tuple(array.order)
    is_cotangent, layouts = "k" not in array.order, []
    for summed in sums:
        is_left = is_cotangent or (summed == "k" and "m" in array.order)
        lines = recipe.left_lines if is_left else recipe.right_lines
        extents = along_merged(step.rank("b"), 1)
        for group in array.order:
            extents += along_merged(step.rank(group), recipe.terms if group == summed else lines)
        layouts.append(
            Layout(simplified(x.shape, extents), summed == rows, False, summed in weights)
        )
    dtype = recipe.cotangent_dtype if is_cotangent else recipe.dtype
    quantization = Quantization(dtype, step.rank("b"), step.rank(rows), tuple(layouts))
    in_order = (weights[summed] for summed in sums if summed in weights)
    return quantized_copies(x, quantization, step.options, *in_order)


def _multiplied(step: Step, result: Matrices, summed: str, **by_group: Blocked) -> jax.Array:
    """Each operand is named for the group that it shares with the result."""
    rows, columns = tuple(result.order)
    labels = (
        step.labels(f"b{groups}") for groups in (rows + summed, columns + summed, result.order)
    )
    lhs, rhs, out = labels
    product = Product(lhs, rhs, out, result.dtype, step.precision)
    return multiply(product, step.options, by_group[rows], by_group[columns])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def trainable_product(step: Step, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    (left,), (right,) = _quantized(step, lhs, step.lhs, "k"), _quantized(step, rhs, step.rhs, "k")
    return _multiplied(step, step.out, "k", m=left, n=right)


def _forward(step: Step, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, tuple[Any, ...]]:
    """It saves only 8-bit copies, which come from the same read as those that it multiplies."""
    left, saved_lhs, left_sizes = _with_lines_evened(step, lhs, step.lhs, "m")
    right, saved_rhs, right_sizes = _with_lines_evened(step, rhs, step.rhs, "n")
    saved = saved_lhs, saved_rhs, left_sizes | right_sizes
    return _multiplied(step, step.out, "k", m=left, n=right), saved


def _with_lines_evened(
    step: Step, x: jax.Array, array: Matrices, lines: str
) -> tuple[Blocked, Blocked, dict[str, jax.Array]]:
    sizes = {}
    if _may_be_tokens(step.recipe, array, lines) and step.rank(lines):
        features = positions(step.labels("k"), step.labels("b" + array.order))
        sizes[lines] = token_sizes(x, step.recipe.dtype, features, step.rank(lines), step.options)
    weights = {group: 1 / jnp.where(each == 0, 1, each) for group, each in sizes.items()}
    multiplied, saved = _quantized(step, x, array, "k" + lines, **weights)
    return multiplied, saved, sizes


def _may_be_tokens(recipe: Recipe, array: Matrices, lines: str) -> bool:
    """`einsum` often puts activations on the right, with their features last.

    To even out a weight stored [K, N] takes a pass over it, which only int8's narrow range repays.
    """
    if lines == "m":
        return recipe.left_lines == 1
    return recipe.right_lines == 1 and (array.order == "nk" or recipe.dtype == I8)


def _backward(step: Step, saved: tuple[Any, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    lhs, rhs, sizes = saved
    along_n, along_m = _quantized(step, cotangent, step.out, "nm", **sizes)
    return (
        _multiplied(step, step.lhs, "n", m=along_n, k=rhs),
        _multiplied(step, step.rhs, "m", k=lhs, n=along_m),
    )


trainable_product.defvjp(_forward, _backward)
