"""The scaled product's primitive: `(lhs, rhs, lhs_scale, rhs_scale, [bias]) -> (result,)`."""

import jax

from jax_ltblas._arrays.blocks import Blocked
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.scaled.lowering import for_mesh, locate, sharding_rule
from jax_ltblas._ops.scaled.plain import plain_scaled_product
from jax_ltblas._primitive.declare import declare_primitive, takes_plain_definition
from jax_ltblas._primitive.operation import Operation

scaled_product_p = declare_primitive(
    Operation(
        "ltblas_scaled_product",
        plain_scaled_product,
        locate,
        sharding_rule,
        for_mesh,
        factors=(0, 1),
    )
)


def scaled_product(
    product: Product, options: Options, lhs: Blocked, rhs: Blocked, *bias: jax.Array
) -> jax.Array:
    operands = lhs.values, rhs.values, lhs.scale, rhs.scale, *bias
    extents = lhs.extents, rhs.extents
    if takes_plain_definition(options, *map(jax.typeof, operands)):
        return plain_scaled_product(*operands, product=product, extents=extents)[0]
    aligned = align_varying_axes(*operands)
    return scaled_product_p.bind(*aligned, product=product, extents=extents, options=options)[0]
