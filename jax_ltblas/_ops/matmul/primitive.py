"""The product primitive: `(lhs, rhs, *terms) -> (result, [pre-activation])`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import Precision

from jax_ltblas._choice.task import Computation
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.lowering import locate, multiplies_widened_fp8, sharding_rule
from jax_ltblas._ops.matmul.plain import plain_product
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._primitive.declare import declare_primitive, takes_plain_definition
from jax_ltblas._primitive.operation import Operation, Origin


def _with_long_sums(
    avals: Sequence[Any], origins: Sequence[Origin], options: Options, *, product: Product
) -> Computation | None:
    """XLA sums such operands in FP8's short accumulator, at the default precision alone."""
    wants_long_sums = product.has_default_precision and not product.allows_fast_sums
    if not wants_long_sums or not multiplies_widened_fp8(avals, origins):
        return None
    careful = product.replace(precision=(Precision.HIGH,) * 2)
    return functools.partial(product_p.bind, product=careful, options=options)


product_p = declare_primitive(
    Operation(
        "ltblas_product",
        plain_product,
        locate,
        sharding_rule,
        restated=_with_long_sums,
        factors=(0, 1),
    )
)


def bind_product(product: Product, options: Options, *operands: jax.Array) -> Sequence[jax.Array]:
    return product_p.bind(*align_varying_axes(*operands), product=product, options=options)


def dense_product(product: Product, options: Options, *operands: jax.Array) -> jax.Array:
    """For an operation that is built on the product, and has no explicit sharding."""
    if takes_plain_definition(options, *map(jax.typeof, operands)):
        return plain_product(*operands, product=product)[0]
    return bind_product(product, options, *operands)[0]
