"""Keeps training away from a quantised weight that it was not asked to learn.

A zero gradient would not do, as weight decay would still change the weight.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jax_ltblas._primitive.derivatives import Jvp, with_jvp

HOW_TO_FREEZE = (
    "Leave it out of what is differentiated and optimised. In Equinox, split it off with "
    "eqx.partition(model, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, lt.Quantized | "
    "lt.Sparse)). In Flax NNX, hold it in a plain nnx.Variable."
)


def guarded_scale(values: jax.Array, scale: jax.Array, learns_scale: bool) -> jax.Array:
    """The scale, such that differentiating what must stay as it is raises."""
    if not any(isinstance(x, jax.core.Tracer) for x in (values, scale)):
        return scale
    return with_jvp(_scale_alone, _jvp, [values, scale], learns_scale=learns_scale)[0]


def _scale_alone(values: jax.Array, scale: jax.Array, *, learns_scale: bool) -> list[jax.Array]:
    return [scale]


def _jvp(primals: Sequence[jax.Array], dots: Sequence[Any], *, learns_scale: bool) -> Jvp:
    if dots[0] is None and learns_scale:
        return [guarded_scale(primals[0], primals[1], learns_scale)], dots[1:]
    if dots[0] is None:
        raise TypeError(
            "a Quantized is frozen, and training would wreck its scales. "
            f"{HOW_TO_FREEZE} To learn the scales, hold them as an array of their own, and make "
            "lt.Quantized(values, scale, block) where you multiply by it."
        )
    raise TypeError(
        f"a Quantized is frozen, and its {primals[0].dtype} values have no derivative: in 8 bits, "
        f"one would overflow or vanish. {HOW_TO_FREEZE} To train in 8 bits, keep the weight dense "
        "and use lt.quantized_dot_general."
    )
