"""From one use of the product primitive to its problem."""

from collections.abc import Sequence
from typing import Any

from jax.interpreters.mlir import ir

from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.matmul.task import ProductTask
from jax_ltblas._primitive.declare import Site
from jax_ltblas._primitive.values import belongs_to_caller, look_through_transposes


def locate(avals: Sequence[Any], values: Sequence[ir.Value], *, product: Product) -> Site:
    lhs, rhs = map(look_through_transposes, values[:2])
    problem = Problem.of(product, avals, (lhs.order, rhs.order))
    addend = product.terms.filled(values[2:]).addend
    addend_must_survive = addend is not None and belongs_to_caller(addend)

    def make_task() -> ProductTask | None:
        return ProductTask(problem, addend_must_survive) if problem.flops else None

    return Site(problem, [lhs.value, rhs.value, *values[2:]], make_task)
