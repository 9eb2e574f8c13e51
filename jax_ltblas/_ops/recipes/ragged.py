"""`quantized_ragged_dot`: a ragged product whose forward and backward passes run in FP8."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ltblas._core.dtypes import is_real_float, working_dtype
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.operands import as_int32, as_operand, dispatch
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.matmul.arguments import OutSharding, Request
from jax_ltblas._ops.matmul.product import DEFAULT
from jax_ltblas._ops.ragged.api import ROWS_BY_EXPERTS, ragged_product
from jax_ltblas._ops.ragged.reference import Ragged
from jax_ltblas._ops.recipes.products import Products
from jax_ltblas._ops.recipes.recipe import GROUPED_RECIPES, RECIPES, RecipeProduct, check_recipe
from jax_ltblas._ops.recipes.tokens import Tiles

_NAME = "quantized_ragged_dot"

# These are the types of x, of the weights and of the result.
Types = tuple[np.dtype, np.dtype, np.dtype]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _trainable(products: Products, types: Types, x: Any, w: Any, grouping: Any) -> jax.Array:
    return products.by_weight(products.rows(x), products.weight(w)[0], types[2], *grouping)


def _forward(products: Products, types: Types, x: Any, w: Any, grouping: Any) -> Any:
    rows, (forward, backward) = products.rows(x), products.weight(w)
    tiles = Tiles.of(x.shape[0], products.groups, *grouping)
    sizes = tiles.evening(rows)
    saved = products.transposed(tiles, x, 1 / sizes), backward, tiles, sizes, grouping
    return products.by_weight(rows, forward, types[2], *grouping), saved


def _backward(products: Products, types: Types, saved: Any, dy: jax.Array) -> Any:
    x, w, tiles, sizes, grouping = saved
    by_token, transposed = products.cotangent(tiles, dy, sizes)
    dx = products.by_weight(by_token, w, types[0], *grouping)
    return dx, products.over_tokens(tiles, x, transposed, types[1]), None


_trainable.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizedRaggedDot(RecipeProduct):
    def __call__(
        self,
        lhs: ArrayLike,
        rhs: ArrayLike,
        group_sizes: ArrayLike,
        precision: lax.PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        group_offset: ArrayLike | None = None,
        out_sharding: OutSharding = None,
        *,
        implementation: Implementation | None = None,
    ) -> jax.Array:
        given = {"lhs": lhs, "rhs": rhs, "group_sizes": group_sizes}
        given |= {} if group_offset is None else {"group_offset": group_offset}
        arrays = [as_operand(_NAME, *each) for each in given.items()]
        request = Request.of(precision, preferred_element_type, out_sharding)
        options = resolve_options(implementation or self._implementation)
        return dispatch(_ragged_dot, self._recipe, request, options, *arrays)

    @property
    def _public_function(self) -> Callable[..., Any]:
        return quantized_ragged_dot


def quantized_ragged_dot(
    recipe: str, *, implementation: Implementation | None = None
) -> QuantizedRaggedDot:
    """Makes a `ragged_dot` whose forward and both backward products run in FP8.

    As `quantized_dot_general`, it has no state, is picklable and equal by value, and has
    first-order gradients and no forward mode.

    Args:
        recipe: `"fp8_row"` or `"fp8_block"`. Under both, the weights' gradient has a scale for each
            feature of each 128 tokens of one group.
    """
    check_recipe(_NAME, recipe, GROUPED_RECIPES)
    resolve_options(implementation)
    return QuantizedRaggedDot(recipe, implementation)


quantized_ragged_dot.__module__ = "jax_ltblas"


def _ragged_dot(recipe: str, request: Request, options: Options, *arrays: jax.Array) -> jax.Array:
    def in_8_bits(_: Any, ragged: Ragged, options: Options, x: Any, w: Any, *grouping: Any) -> Any:
        if not all(map(is_real_float, (x.dtype, w.dtype, ragged.dtype))):
            raise TypeError(
                f"{_NAME}: lhs ({x.dtype}), rhs ({w.dtype}) and the result ({ragged.dtype}) must "
                "be real floats"
            )
        sizes, *offset = map(as_int32, grouping)
        x, w = (each.astype(working_dtype(each.dtype)) for each in (x, w))
        # Inside shard_map, this makes JAX sum a shared weight's gradient across devices.
        x, w, *aligned = align_varying_axes(x, w, sizes, *(each.reshape(()) for each in offset))
        products = Products(RECIPES[recipe], DEFAULT, options, len(w))
        return _trainable(products, (x.dtype, w.dtype, working_dtype(ragged.dtype)), x, w, aligned)

    form = in_8_bits if all(x.size for x in arrays) else None
    return ragged_product(_NAME, ROWS_BY_EXPERTS, request, options, *arrays, form=form)
