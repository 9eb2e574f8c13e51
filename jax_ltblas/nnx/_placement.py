"""Where a frozen kernel's leaves lie: as nearly as they can where the dense kernel did."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._ops.sparse.container import Sparse


def frozen_variable(layer: Any, frozen: Quantized | Sparse) -> nnx.Variable:
    """No `Param`, so that gradients and optimisers pass it by."""
    dense = layer.kernel.get_value()
    sharding = None if isinstance(dense, jax.core.Tracer) else getattr(dense, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        names = _stored_names(layer, tuple(sharding.spec), frozen)
        frozen = jax.tree.map(lambda leaf: _placed(leaf, sharding, names), frozen)
    elif sharding is not None and isinstance(dense, jax.ShapeDtypeStruct):
        frozen = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), frozen)

    variable, metadata = nnx.Variable(frozen), layer.kernel.get_metadata()
    # Hooks and references are for an array.
    kept = {
        name: value
        for name, value in metadata.items()
        if not name.startswith("on_") and name not in variable.get_metadata()
    }
    if kept.get("out_sharding"):
        # Flax gives every leaf of a variable one spec, and a scale's short axes cannot be split.
        names = _stored_names(layer, kept["out_sharding"], frozen)
        lengths = zip(*(leaf.shape for leaf in jax.tree.leaves(frozen)), strict=False)
        pairs = zip(names, lengths, strict=True)
        kept["out_sharding"] = tuple(
            name if _splits_all(sharding, name, sizes) else None for name, sizes in pairs
        )
    for name, value in kept.items():
        variable.set_metadata(name, value)
    return variable


def _stored_names(layer: Any, dense: Sequence[Any], frozen: Quantized | Sparse) -> list[Any]:
    """From the mesh's axes along each of the dense kernel's, to those along the stored values'."""
    rank = layer.kernel.get_value().ndim
    names = [*dense, *[None] * (rank - len(dense))]
    inputs = rank - np.size(layer.out_features)
    stack = inputs - np.size(layer.in_features)
    if isinstance(frozen, Sparse) and frozen._storage.compression:
        return [*names[:stack], None, None]
    matrix = [_merged(names[stack:inputs]), _merged(names[inputs:])]
    return [*names[:stack], *(matrix if isinstance(frozen, Sparse) else matrix[::-1])]


def _splits_all(sharding: Any, name: Any, lengths: Sequence[int]) -> bool:
    """`name` may be a logical one, which no mesh knows."""
    sizes = sharding.mesh.shape if isinstance(sharding, jax.NamedSharding) else {}
    parts = math.prod(sizes.get(axis, max(lengths)) for axis in _flat(name))
    return len(set(lengths)) == 1 or all(length % parts == 0 for length in lengths)


def _flat(name: Any) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else tuple(name or ())


def _merged(names: Sequence[Any]) -> Any:
    merged = sum(map(_flat, names), ())
    return merged[0] if len(merged) == 1 else merged or None


def _placed(leaf: Any, like: jax.NamedSharding, names: Sequence[Any]) -> Any:
    def divides(length: int, name: Any) -> bool:
        return length % math.prod(like.mesh.shape[axis] for axis in _flat(name)) == 0

    pairs = zip(leaf.shape, names, strict=False)
    sharding = like.update(spec=jax.P(*(name if divides(n, name) else None for n, name in pairs)))
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(sharding=sharding)
    return jax.device_put(leaf, sharding)
