"""`moe`: a layer of experts, from the router's choices to the weighted sum."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.dtypes import I32, keeps_kind, scale_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.jax_internals import ad, align_varying_axes, explicit_sharding
from jax_ltblas._core.operands import (
    as_int32,
    as_operand,
    dispatch_trees,
    sharding_like_x,
    with_auto_axes,
)
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._op.derivatives import Jvp
from jax_ltblas._op.op import Op
from jax_ltblas._ops.invariant.steadying import steadily
from jax_ltblas._ops.matmul.product import Activation
from jax_ltblas._ops.mlp.api import check_trainable, checked, fitted, fused_mlp, layer_of
from jax_ltblas._ops.mlp.layer import WEIGHTS, Arrays, Layer
from jax_ltblas._ops.recipes.recipe import GROUPED_RECIPES


def moe(
    x: ArrayLike,
    experts: ArrayLike,
    gates: ArrayLike,
    w_up: ArrayLike | Quantized,
    w_down: ArrayLike | Quantized,
    *,
    w_gate: ArrayLike | Quantized | None = None,
    activation: Activation = "silu",
    precision: lax.PrecisionLike = None,
    recipe: str | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Gives each token the sum, over its experts, of its gate times that expert's `mlp`.

    No token is dropped, and an expert outside `[0, E)` adds nothing.

    Args:
        x: `[..., D]`.
        experts, gates: `[..., k]`: each token's experts as integers, and their weights.
        w_up, w_gate, w_down: `[E, D, F]`, `[E, D, F]` and `[E, F, N]`. Each may be `Quantized`.
        recipe: `"fp8_row"` or `"fp8_block"`, to run every product of both passes in FP8.
        activation, implementation: As for `mlp`.
    """
    layer = layer_of("moe", activation, precision)
    arrays = checked("moe", Arrays(x, w_gate, w_up, down=w_down))
    choices = as_operand("moe", "experts", experts), as_operand("moe", "gates", gates)
    check_trainable("moe", recipe, GROUPED_RECIPES, arrays)
    return dispatch_trees(_moe, (layer, recipe, resolve_options(implementation)), arrays, *choices)


def _moe(
    layer: Layer,
    recipe: str | None,
    options: Options,
    arrays: Arrays,
    experts: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    arrays = fitted("moe", arrays, experts=True)
    with naming_operands("moe", x=arrays.x, experts=experts, gates=gates):
        if not jnp.issubdtype(experts.dtype, jnp.integer):
            raise TypeError("experts must be integers")
        if not keeps_kind(gates.dtype, arrays.x.dtype):
            raise TypeError("gates must be real")
        tokens = arrays.x.shape[:-1]
        if experts.ndim != arrays.x.ndim or not gates.shape == experts.shape == (
            *tokens,
            gates.shape[-1],
        ):
            raise ValueError("experts and gates must both be [..., k], with x's leading axes")
    compute = functools.partial(steadily, options, _on_one_device, layer, recipe, options)
    choices = as_int32(experts), gates.astype(scale_dtype(arrays.x.dtype))
    if (sharding := sharding_like_x((arrays, choices))) is not None:
        compute = functools.partial(_on_each_device, compute, sharding)
    return steadily(options, jnp.astype, compute(arrays, *choices), arrays.x.dtype)


def _on_one_device(
    layer: Layer,
    recipe: str | None,
    options: Options,
    arrays: Arrays,
    experts: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """Gives the weighted sums, which are not yet rounded."""
    x, count, n = arrays.x, arrays.up.shape[0], arrays.down.shape[-1]
    is_held = (experts >= 0) & (experts < count)
    # Choices of no expert come last, where the ragged products give zeros.
    owners = jnp.where(is_held, experts, count).ravel()
    order = jnp.argsort(owners).astype(I32)
    places = jnp.argsort(order).astype(I32)
    # Inside `shard_map`, JAX 0.11.2 takes argsort's result for the same on every device.
    x, order, places, _ = align_varying_axes(x, order, places, owners)
    sizes = (owners[None] == jnp.arange(count, dtype=I32)[:, None]).sum(1, I32)
    # The copies are made wide, so that their cotangents are summed before they are rounded.
    copies = jnp.broadcast_to(x.astype(gates.dtype)[..., None, :], (*experts.shape, x.shape[-1]))
    copies = copies.astype(x.dtype).reshape(experts.size, x.shape[-1])
    [rows] = PERMUTE(copies, order, places, options=options)
    results = fused_mlp(layer, recipe, options, arrays._replace(x=rows, sizes=sizes))
    [results] = PERMUTE(results, places, order, options=options)
    return _weighted_sum(jnp.where(is_held, gates, 0), results.reshape(*experts.shape, n))


# The checkpoint makes a gradient save the results as they are, and not widened.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _weighted_sum(gates: jax.Array, results: jax.Array) -> jax.Array:
    return (gates[..., None] * results.astype(gates.dtype)).sum(-2)


def _on_each_device(compute: Any, sharding: Any, arrays: Arrays, *choices: jax.Array) -> jax.Array:
    """Keeps the weights' split of the experts and of F, and each device sorts its own tokens."""
    up = arrays.up
    is_dense = all(isinstance(each, jax.Array) for each in arrays.present)
    own = explicit_sharding(jax.typeof(jax.tree.leaves(up)[0]))
    by_expert, *_, by_hidden = own.spec.partitions if own else (None, None)
    by_hidden = by_hidden if is_dense else None
    summed = (*_names(by_expert), *_names(by_hidden))
    # A device needs every token that may choose one of its experts.
    kept = [tuple(a for a in _names(each) if a not in summed) for each in sharding.spec.partitions]
    if not summed and not any(kept):
        return with_auto_axes(compute, sharding, arrays, *choices)
    tokens = jax.P(*(each or None for each in kept))
    first = jax.P(by_expert, None, by_hidden) if is_dense else jax.P(by_expert)
    weights = {"gate": first, "up": first, "down": jax.P(by_expert, by_hidden)}
    specs = Arrays(tokens, **{name: weights[name] for name in WEIGHTS if name in arrays.names})

    def own_part(arrays: Arrays, experts: jax.Array, gates: jax.Array) -> jax.Array:
        if by_expert:
            experts -= lax.axis_index(by_expert) * arrays.up.shape[0]
        return lax.psum(compute(arrays, experts, gates), summed)

    def placed(spec: Any, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.reshard(x, sharding.update(spec=spec)), tree)

    in_specs, mesh = (specs, tokens, tokens), sharding.mesh
    # With none named, it takes all the axes but any that `vmap` has.
    names = frozenset(() if mesh.are_all_axes_explicit else mesh.explicit_axes)
    everywhere = jax.shard_map(
        own_part, mesh=mesh, in_specs=in_specs, out_specs=tokens, axis_names=names
    )
    return jax.reshard(everywhere(*jax.tree.map(placed, in_specs, (arrays, *choices))), sharding)


def _names(axes: Any) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


class Permute(Op):
    """Gathers rows in an order. It knows the inverse order, so its transpose needs no scatter."""

    name = "permute"
    signature = "(m,d),(m),(m)->(m,d)"
    routines = ()

    def __call__(self, *operands: jax.Array, options: Options, **params: Any) -> list[jax.Array]:
        return super().__call__(*operands, options=options._replace(implementation="auto"))

    def reference(self, x: jax.Array, order: jax.Array, inverse: jax.Array) -> list[jax.Array]:
        if x.ndim > 2:
            return jax.vmap(self.reference)(x, order, inverse)
        return [
            x.at[order].get(mode="clip", unique_indices=True, wrap_negative_indices=False)
            if x.size
            else x
        ]

    def jvp(self, primals: Sequence[jax.Array], dots: Sequence[Any], *, options: Options) -> Jvp:
        return self(*primals, options=options), self(dots[0], *primals[1:], options=options)

    def transpose(self, cotangents: Sequence[Any], *operands: Any, options: Options) -> list[Any]:
        [cotangent], (_, order, inverse) = cotangents, operands
        if isinstance(cotangent, ad.Zero):
            return [None] * 3
        return [*self(cotangent, inverse, order, options=options), None, None]


PERMUTE = Permute()
