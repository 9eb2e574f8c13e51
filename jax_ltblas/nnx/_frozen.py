"""Layers whose kernel has become a `Quantized` or `Sparse` matrix `[K, N]`."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jax_ltblas._arrays.codes import Block
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.operands import evenly_split, sharding_like_x, with_auto_axes
from jax_ltblas._ops.matmul.product import ACTIVATIONS, Activation
from jax_ltblas._ops.products import linear
from jax_ltblas._ops.quantize import quantize
from jax_ltblas._ops.sparse.container import Sparse, prune, sparsify
from jax_ltblas.nnx._layout import Layout, weight_of


@dataclasses.dataclass(frozen=True)
class Freezing:
    """What to do to a kernel."""

    dtype: np.dtype | None
    block: Block
    prunes: bool
    sparsifies: bool

    def apply(self, variable: nnx.Variable, layout: Layout, layer_dtype: Any) -> Any:
        def freeze(weight: jax.Array) -> Quantized | Sparse:
            return self._frozen(layout.as_matrices(weight), layer_dtype)

        if isinstance(value := variable.get_value(), jax.ShapeDtypeStruct):
            return jax.eval_shape(freeze, value)
        return freeze(variable[...])

    def _frozen(self, matrix: jax.Array, layer_dtype: Any) -> Quantized | Sparse:
        w: Any = prune(matrix) if self.prunes else matrix
        if self.dtype is not None:
            w = quantize(w, self.dtype, self.block, contracting_axis=-2)
        elif layer_dtype is not None:
            # The layer would convert it at each call, which a compressed weight does not allow.
            w = w.astype(layer_dtype)
        return sparsify(w) if self.sparsifies else w


def is_frozen(layer: Any) -> bool:
    return isinstance(weight_of(layer), Quantized | Sparse)


def refuse_if_thawed(layer: Any) -> None:
    """Raises if a frozen kernel is dense again: it would pass for quantised, and not train."""
    if getattr(layer, "_ltblas_was_frozen", False):
        raise ValueError(
            f"{type(layer).__name__}: convert made this layer's kernel quantised or sparse, but it "
            "is now dense. Load dense weights before convert, or repeat that convert."
        )


def promoted(
    layer: Any, x: jax.Array, kernel_dtype: Any, bias: Any
) -> tuple[jax.Array, Any, np.dtype]:
    """Gives x, the flat bias and the result's type, as Flax would beside a dense kernel."""
    bias = None if bias is None else bias[...].ravel()
    x, _, bias = layer.promote_dtype((x, np.zeros((), kernel_dtype), bias), dtype=layer.dtype)
    terms = [] if bias is None else [bias]
    return x, bias, jnp.result_type(layer.preferred_element_type or x, *terms)


def frozen_product(
    layer: Any,
    x: jax.Array,
    kernel: Any,
    bias: Any = None,
    activation: Activation | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Applies a frozen layer, in the type that it gave while its kernel was dense."""
    x, bias, dtype = promoted(layer, x, layer.param_dtype, bias)
    multiply = functools.partial(
        linear, w=kernel, bias=bias, precision=layer.precision, preferred_element_type=dtype
    )
    if not layer.quantizes_inputs:
        return multiply(x, activation=activation, out_sharding=out_sharding)
    # These steps are a recipe's. It activates a rounded value, which only for ReLU is the same.
    fused = activation if activation == "relu" else None
    storage = kernel._storage
    if storage.block != (None, None) or x.ndim < 3:
        block = (None, None) if storage.block == (None, None) else (1, storage.block[0])
        rounded = quantize(x, storage.dtype_name, block)
        y = multiply(rounded, activation=fused, out_sharding=out_sharding)
    else:

        def with_one_scale(x: jax.Array, w: Any, bias: Any) -> jax.Array:
            rounded = quantize(lax.collapse(x, 0, -1), storage.dtype_name)
            y = multiply(rounded, w=w, bias=bias, activation=fused)
            return y.reshape(*x.shape[:-1], y.shape[-1])

        y = with_auto_axes(with_one_scale, sharding_like_x((x, kernel)), x, kernel, bias)
        y = y if out_sharding is None else jax.reshard(y, out_sharding)
    return y if activation is None or fused else ACTIVATIONS[activation](y)


def frozen_variable(
    old: nnx.Variable, frozen: Quantized | Sparse, layout: Layout, kind: type = nnx.Variable
) -> nnx.Variable:
    """Wraps a kernel in a variable that is no `Param`, so that optimisers pass it by."""
    dense = old.get_value()
    sharding = None if isinstance(dense, jax.core.Tracer) else getattr(dense, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        names = _stored_names(layout, dense.ndim, tuple(sharding.spec), frozen)
        frozen = jax.tree.map(lambda leaf: _placed(leaf, sharding, names), frozen)
    elif sharding is not None and isinstance(dense, jax.ShapeDtypeStruct):
        frozen = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), frozen)

    variable = rewrapped(old, frozen, kind)
    if spec := old.get_metadata().get("out_sharding"):
        # Flax gives every leaf of a variable one spec, and a scale's short axes cannot be split.
        names = _stored_names(layout, dense.ndim, spec, frozen)
        lengths = zip(*(leaf.shape for leaf in jax.tree.leaves(frozen)), strict=False)
        pairs = zip(names, lengths, strict=False)
        kept = (name if _splits_all(sharding, name, sizes) else None for name, sizes in pairs)
        variable.set_metadata("out_sharding", tuple(kept))
    return variable


def rewrapped(old: Any, frozen: Quantized | Sparse, kind: type = nnx.Variable) -> nnx.Variable:
    """Gives a variable of that kind with the metadata of `old`, if that is a variable."""
    variable = kind(frozen)
    metadata = old.get_metadata() if isinstance(old, nnx.Variable) else {}
    for name, value in metadata.items():
        # Hooks and references suit only an array, so they are dropped.
        if not name.startswith("on_") and name not in variable.get_metadata():
            variable.set_metadata(name, value)
    return variable


def _stored_names(
    layout: Layout, rank: int, dense: Sequence[Any], frozen: Quantized | Sparse
) -> list[Any]:
    """Maps the mesh axes of the dense kernel's axes to those of the stored values' axes."""
    names = [*dense, *[None] * (rank - len(dense))]
    stack = rank - len(layout.shape)
    batch, inputs, outputs = ([names[stack + axis] for axis in axes] for axes in layout[1:])
    if isinstance(frozen, Sparse) and frozen._storage.compression:
        return [*names[:stack], *batch, None, None]
    matrix = [_merged(inputs), _merged(outputs)]
    return [*names[:stack], *batch, *(matrix if isinstance(frozen, Sparse) else matrix[::-1])]


def _splits_all(sharding: Any, name: Any, lengths: Sequence[int]) -> bool:
    """Says whether `name`, which may be a logical axis that no mesh knows, splits every length."""
    sizes = sharding.mesh.shape if isinstance(sharding, jax.NamedSharding) else {}
    parts = math.prod(sizes.get(axis, max(lengths)) for axis in _flat(name))
    return len(set(lengths)) == 1 or all(length % parts == 0 for length in lengths)


def _flat(name: Any) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else tuple(name or ())


def _merged(names: Sequence[Any]) -> Any:
    merged = sum(map(_flat, names), ())
    return merged[0] if len(merged) == 1 else merged or None


def _placed(leaf: Any, like: jax.NamedSharding, names: Sequence[Any]) -> Any:
    sharding = evenly_split(like, names, leaf.shape)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=sharding)
    return jax.device_put(leaf, sharding)
