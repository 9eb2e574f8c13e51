"""The primitives. Their operands and results are those of the plain definitions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.batch_norm import execute
from jax_ltblas._ops.batch_norm.lowering import elementwise_rule, locate, with_peers
from jax_ltblas._ops.batch_norm.norm import Norm, Saved
from jax_ltblas._ops.batch_norm.plain import plain_backward, plain_forward, plain_inference
from jax_ltblas._ops.batch_norm.tangents import training_tangent
from jax_ltblas._primitive.declare import declare_plain_primitive, declare_primitive
from jax_ltblas._primitive.operation import Operation


def plain_tangent(*operands: jax.Array, norm: Norm, moving: tuple[bool, ...]) -> list[jax.Array]:
    """From the tangents that `moving` says are not zero, and then a `Saved`."""
    supply = iter(operands)
    dots = [next(supply) if is_moving else None for is_moving in moving]
    return [training_tangent(norm, Saved(*supply), dots)]


inference_p = declare_primitive(
    Operation(
        "ltblas_batch_norm_inference",
        plain_inference,
        functools.partial(locate, False, execute.inference),
        elementwise_rule,
    )
)
# These two state no sharding rule: XLA's own sums span a sharded batch, and gather nothing.
forward_p = declare_primitive(
    Operation(
        "ltblas_batch_norm",
        plain_forward,
        functools.partial(locate, True, execute.forward),
        with_peers=with_peers,
    )
)
backward_p = declare_primitive(
    Operation(
        "ltblas_batch_norm_backward",
        plain_backward,
        functools.partial(locate, True, execute.backward),
        with_peers=with_peers,
    )
)
# Linear in the tangents. It exists so that its transpose can be the backward primitive.
tangent_p = declare_plain_primitive("ltblas_batch_norm_tangent", plain_tangent)


def bind(
    primitive: Primitive, *operands: jax.Array, norm: Norm, options: Options, **params: Any
) -> Sequence[jax.Array]:
    return primitive.bind(*align_varying_axes(*operands), norm=norm, options=options, **params)
