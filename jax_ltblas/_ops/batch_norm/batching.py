"""The `vmap` rule: the mapped axis becomes more channels of the same call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_ltblas._core.jax_internals import register_rule
from jax_ltblas._ops.batch_norm.norm import Norm
from jax_ltblas._ops.batch_norm.primitives import (
    backward_p,
    bind,
    forward_p,
    inference_p,
    tangent_p,
)
from jax_ltblas._ops.batch_norm.reserve import blank_reserve


def _batch(
    primitive: Primitive,
    _: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    norm: Norm,
    **params: Any,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        results = primitive.bind(*operands, norm=norm, **params)
        return results, [None] * len(results)
    # A reserve space fits one layout of one call, so a mapped call does without.
    if norm.has_reserve and primitive is not forward_p:
        operands, axes = operands[:-2], axes[:-2]
    ranks = [x.ndim - (axis is not None) for x, axis in zip(operands, axes, strict=True)]
    # The others have one value a channel. Where every axis is a channel, the two are the same.
    is_like_x = [rank == max(ranks) for rank in ranks]
    place = next(
        (a for a, like_x in zip(axes, is_like_x, strict=True) if like_x and a is not None), 0
    )
    kept = [axis + (axis >= place) for axis in norm.axes]
    shares_channels = primitive is inference_p and all(axis is None for axis in axes[1:5])
    channel_place = None if shares_channels else sum(axis < place for axis in kept)
    batched = norm.replace(
        axes=tuple(kept if shares_channels else sorted([*kept, place])), has_reserve=False
    )

    places = [place if like_x else channel_place for like_x in is_like_x]
    if shares_channels:
        places[1:5] = [None] * 4
    moved = jax.vmap(lambda *arrays: arrays, tuple(axes), tuple(places))(*operands)
    results = bind(primitive, *moved, norm=batched, **params)
    result_places = [place if x.ndim > max(ranks) else channel_place for x in results]
    if primitive is forward_p and norm.has_reserve:
        x = moved[0]
        blank = blank_reserve(x, norm, x.shape[:place] + x.shape[place + 1 :])
        return [*results, *blank], [*result_places, None, None]
    return results, result_places


for _primitive in (inference_p, forward_p, backward_p, tangent_p):
    register_rule("vmap", _primitive, functools.partial(_batch, _primitive))
