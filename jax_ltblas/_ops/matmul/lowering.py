"""From one use of the product primitive to its problem, and to its rule for sharding."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.lax import Precision

from jax_ltblas._core.dtypes import I8
from jax_ltblas._ops.matmul.epilogue import apply_epilogue
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.matmul.symbolic import candidate_for_any_size
from jax_ltblas._ops.matmul.task import ProductTask
from jax_ltblas._primitive.operation import Origin, PartialSum, ShardingRule, Site


def locate(avals: Sequence[Any], origins: Sequence[Origin], *, product: Product) -> Site:
    problem = Problem.of(product, avals, [origin.order for origin in origins[:2]])
    addend = product.terms.filled(origins[2:]).addend
    addend_must_survive = addend is not None and addend.belongs_to_caller

    def make_task() -> ProductTask | None:
        return ProductTask(problem, addend_must_survive) if problem.flops else None

    for_any_size = functools.partial(candidate_for_any_size, problem, addend_must_survive)
    is_narrow = multiplies_widened_fp8(avals, origins)
    hopeless = "XLA multiplies the FP8 arrays that both operands were made from"
    return Site(problem, make_task, (0, 1), for_any_size, hopeless if is_narrow else None)


def multiplies_widened_fp8(avals: Sequence[Any], origins: Sequence[Origin]) -> bool:
    is_wide = any(aval.dtype.itemsize > 1 for aval in avals[:2])
    return is_wide and all(origin.is_widened_fp8 for origin in origins[:2])


def sharding_rule(avals: Sequence[Any], *, product: Product) -> ShardingRule:
    local = product.replace(out_sharding=None)
    bare = local.without_epilogue()
    return ShardingRule(
        operands=[product.lhs, product.rhs, *product.terms.array_labels],
        results=[product.out] * (1 + product.keeps_preactivation),
        params={"product": local},
        partial_sum=PartialSum(
            operand_count=2,
            params={"product": bare},
            finish=functools.partial(apply_epilogue, product=local),
            portable_params={"product": bare.replace(precision=(Precision.DEFAULT,) * 2)},
        ),
        precedence=(1, 0) if product.rhs_first else (),
        # Only a device's shapes show whether it risks XLA's faulty int8 kernel.
        needs_own_shapes=avals[0].dtype == I8,
    )
