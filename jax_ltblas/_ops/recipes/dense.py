"""`quantized_dot_general`: a product whose forward and backward passes run in 8 bits."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ltblas._arrays.blocks import Blocked, Extents, Shape, simplified
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import F32, I8, is_real_float, working_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.invariance import broken_promise
from jax_ltblas._core.jax_internals import CanonicalPrecision
from jax_ltblas._core.operands import as_operand, dispatch, with_auto_axes
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.invariant.steadying import steadily
from jax_ltblas._ops.matmul.arguments import (
    OutSharding,
    Request,
    as_dimension_numbers,
    label_dot_general,
)
from jax_ltblas._ops.matmul.product import (
    DimensionNumbers,
    Labels,
    Product,
    Terms,
    among,
    positions,
)
from jax_ltblas._ops.quantization import Layout, Quantization
from jax_ltblas._ops.quantize_op import quantized_copies
from jax_ltblas._ops.recipes.evening import sum_over, token_sizes
from jax_ltblas._ops.recipes.recipe import RECIPES, Recipe, RecipeProduct, check_recipe
from jax_ltblas._ops.scaled.multiply import multiply

_NAME = "quantized_dot_general"


def along_merged(rank: int, extent: int | None) -> Extents:
    """Gives extents for axes that count as one. An extent above one must tile the last of them."""
    return (None,) * rank if extent is None else ((1,) * rank + (extent,))[1:]


class Matrices(NamedTuple):
    """The layout and type of one operand, or of the result."""

    # This names the two groups of axes after the batch: "mk" or "km", "kn" or "nk", or "mn".
    order: str
    dtype: np.dtype


class Step(NamedTuple):
    recipe: Recipe
    # The groups "b", "m", "n" and "k" have this many axes each.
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
    """Gives a weighted 8-bit copy for each group in `sums`, with that group's axes last."""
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


def _multiplied(
    step: Step, result: Matrices, summed: str, bias: Any = None, **by_group: Blocked
) -> jax.Array:
    """Multiplies two operands, each named for the group that it shares with the result."""
    rows, columns = tuple(result.order)
    labels = (
        step.labels(f"b{groups}") for groups in (rows + summed, columns + summed, result.order)
    )
    lhs, rhs, out = labels
    product = Product(lhs, rhs, out, result.dtype, step.precision)
    if bias is None:
        return multiply(product, step.options, by_group[rows], by_group[columns])
    product = product.replace(terms=Terms(bias=step.labels(columns)))
    return multiply(product, step.options, by_group[rows], by_group[columns], bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def trainable_product(step: Step, lhs: jax.Array, rhs: jax.Array, bias: Any) -> jax.Array:
    (left,), (right,) = _quantized(step, lhs, step.lhs, "k"), _quantized(step, rhs, step.rhs, "k")
    return _multiplied(step, step.out, "k", bias, m=left, n=right)


def _forward(step: Step, lhs: jax.Array, rhs: jax.Array, bias: Any) -> tuple[jax.Array, Any]:
    """Multiplies, and saves only 8-bit copies, made in the same read as those it multiplies."""
    left, saved_lhs, left_sizes = _with_lines_evened(step, lhs, step.lhs, "m")
    right, saved_rhs, right_sizes = _with_lines_evened(step, rhs, step.rhs, "n")
    saved = saved_lhs, saved_rhs, left_sizes | right_sizes, bias
    return _multiplied(step, step.out, "k", bias, m=left, n=right), saved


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
    """Says whether lines may be tokens, which `einsum` often puts on the right, features last.

    To even out a weight stored [K, N] takes a pass over it, which only int8's narrow range repays.
    """
    if lines == "m":
        return recipe.left_lines == 1
    return recipe.right_lines == 1 and (array.order == "nk" or recipe.dtype == I8)


def _backward(step: Step, saved: tuple[Any, ...], cotangent: jax.Array) -> tuple[Any, ...]:
    lhs, rhs, sizes, bias = saved
    tokens = tuple(range(cotangent.ndim - step.rank("n")))
    along_n, along_m = _quantized(step, cotangent, step.out, "nm", **sizes)
    return (
        _multiplied(step, step.lhs, "n", m=along_n, k=rhs),
        _multiplied(step, step.rhs, "m", k=lhs, n=along_m),
        None
        if bias is None
        else sum_over(cotangent.astype(F32), tokens, step.options).astype(bias.dtype),
    )


trainable_product.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedDotGeneral(RecipeProduct):
    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        dimension_numbers: lax.DotDimensionNumbers,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: OutSharding = None,
        implementation: Implementation | None = None,
    ) -> jax.Array:
        lhs, rhs = as_operand(_NAME, "lhs", lhs), as_operand(_NAME, "rhs", rhs)
        numbers = as_dimension_numbers(dimension_numbers)
        request = Request.of(precision, preferred_element_type, out_sharding)
        options = resolve_options(
            self._implementation if implementation is None else implementation
        )
        return dispatch(_dot_general, lhs, rhs, numbers, request, self._recipe, options)

    def with_bias(self, x: Any, w: Any, bias: Any, numbers: Any, request: Request) -> jax.Array:
        """Serves a layer. It quantises w as it is, where a product would first promote it to x."""
        options = resolve_options(self._implementation)
        x, numbers = as_operand(_NAME, "lhs", x), as_dimension_numbers(numbers)
        return dispatch(_layer_product, x, w, numbers, request, self._recipe, options, bias)

    @property
    def _public_function(self) -> Callable[..., Any]:
        return quantized_dot_general


def quantized_dot_general(
    recipe: str, *, implementation: Implementation | None = None
) -> QuantizedDotGeneral:
    """Makes a `lax.dot_general` whose forward and both backward products run in 8 bits.

    Scales come from the current values, so it has no state. It is picklable and equal by value, and
    fits Flax's `dot_general` arguments. It has first-order gradients, and no forward mode.

    Args:
        recipe: `"fp8_tensor"` has one scale a matrix, and cotangents in e5m2. `"fp8_row"` and
            `"int8_row"` have one for each sum's terms. `"fp8_block"` multiplies blocks of 1×128 by
            blocks of 128×128, and takes `rhs` as the weight.
    """
    check_recipe(_NAME, recipe, RECIPES)
    resolve_options(implementation)
    return QuantizedDotGeneral(recipe, implementation)


quantized_dot_general.__module__ = "jax_ltblas"


def _dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    numbers: DimensionNumbers,
    request: Request,
    recipe: str,
    options: Options,
) -> jax.Array:
    with naming_operands(_NAME, lhs=lhs, rhs=rhs):
        *_, product, result = label_dot_general(lhs, rhs, numbers, request)
        if not all(is_real_float(x.dtype) for x in (lhs, rhs, result)):
            raise TypeError(f"the operands and the result ({result.dtype}) must be real floats")
    compute = functools.partial(_by_recipe, product, recipe, options)
    value = with_auto_axes(compute, product.out_sharding, lhs, rhs)
    return jax_internals.with_weak_type(value, result.dtype, result.weak_type)


def _layer_product(
    x: jax.Array,
    w: jax.Array,
    numbers: DimensionNumbers,
    request: Request,
    recipe: str,
    options: Options,
    bias: jax.Array | None,
) -> jax.Array:
    """The bias has the elements of w's free axes."""
    with naming_operands(_NAME, lhs=x, rhs=w):
        *_, product, result = label_dot_general(x, w.astype(x.dtype), numbers, request)
        if not all(is_real_float(each.dtype) for each in (x, w, result)):
            raise TypeError(f"the operands and the result ({result.dtype}) must be real floats")
    compute = functools.partial(_by_recipe, product, recipe, options)
    return with_auto_axes(compute, product.out_sharding, x, w, bias).astype(result.dtype)


def trainable_linear(
    recipe: str, precision: Any, options: Options, x: jax.Array, w: jax.Array, bias: Any
) -> jax.Array:
    *tokens, k, n = range(x.ndim + 1)
    product = Product((*tokens, k), (k, n), (*tokens, n), x.dtype, precision)
    return _by_recipe(product, recipe, options, x, w, bias).astype(x.dtype)


def _by_recipe(product: Product, recipe: str, options: Options, *arrays: Any) -> jax.Array:
    if options.batch_invariant and RECIPES[recipe].left_lines != 1:
        raise broken_promise(f"the recipe {recipe!r}", "its tokens share a scale. Use 'fp8_row'")
    return steadily(options, _in_groups, product, RECIPES[recipe], options, *arrays)


def _in_groups(
    product: Product,
    recipe: Recipe,
    options: Options,
    lhs: jax.Array,
    rhs: jax.Array,
    bias: Any = None,
) -> jax.Array:
    """Brings each group's axes together. JAX differentiates that part itself."""
    sizes = dict(zip(product.lhs + product.rhs, lhs.shape + rhs.shape, strict=True))
    groups = {
        "b": among(product.out, product.batch),
        "m": product.lhs_free,
        "n": product.rhs_free,
        "k": product.contracted,
    }
    shapes = {name: tuple(sizes[label] for label in labels) for name, labels in groups.items()}
    if recipe.terms:
        shapes |= {name: _tiled_by(recipe.terms, shapes[name]) for name in "mnk"}

    def arranged(x: jax.Array, labels: Labels, free: str) -> tuple[jax.Array, Matrices]:
        minor = [label for label in labels if label not in groups["b"]][-1:]
        order = free + "k" if among(minor, groups["k"]) else "k" + free
        x = lax.transpose(x, positions(sum((groups[g] for g in "b" + order), ()), labels))
        x = x.reshape(sum((shapes[g] for g in "b" + order), ())).astype(working_dtype(x.dtype))
        return x, Matrices(order, x.dtype)

    (lhs, left), (rhs, right) = arranged(lhs, product.lhs, "m"), arranged(rhs, product.rhs, "n")
    ranks = tuple(len(shapes[name]) for name in "bmnk")
    out = Matrices("mn", working_dtype(product.dtype))
    step = Step(recipe, ranks, left, right, out, product.precision, options)
    # Inside shard_map, this makes JAX sum a shared weight's gradient across devices.
    terms = [] if bias is None else [bias.reshape(shapes["n"]).astype(out.dtype)]
    lhs, rhs, *terms = jax_internals.align_varying_axes(lhs, rhs, *terms)
    value = trainable_product(step, lhs, rhs, terms[0] if terms else None)
    return value.reshape([sizes[label] for label in product.out])


def _tiled_by(extent: int, shape: Shape) -> Shape:
    """Merges trailing axes until blocks tile the last. Merging more could disturb a sharding."""
    tiled = (i for i in reversed(range(len(shape))) if math.prod(shape[i:]) % extent == 0)
    start = next(tiled, 0)
    return (*shape[:start], math.prod(shape[start:])) if shape else ()
