"""Gives the benchmark's Flax models random weights, and makes operands of them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

M = TypeVar("M", bound=nnx.Module)


def normal(shape: tuple[int, ...], dtype: Any, deviation: float = 1.0, seed: int = 0) -> jax.Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jax.device_put((values * deviation).astype(dtype))


def with_random_weights(make: Callable[[], M]) -> M:
    """Models of one layout get the same weights. NumPy draws them, so nothing compiles."""
    model = nnx.eval_shape(make)
    for seed, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(model))):
        shape, dtype = variable.shape, variable.dtype
        if path[-1] == "kernel":
            layer = _at(model, path[:-1])
            fan_in = math.prod(shape) / np.prod(layer.out_features)
            variable.set_value(normal(shape, dtype, fan_in**-0.5, seed))
        else:
            variable.set_value(jax.device_put(np.full(shape, path[-1] in ("scale", "var"), dtype)))
    return model


def _at(node: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        node = node[key] if isinstance(key, int) else getattr(node, key)
    return node


def packed(tree: Any) -> Callable[[], Any]:
    """A pytree that gives `tree` when called. Flattening a model at each launch would be timed."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree_util.Partial(lambda *leaves: jax.tree.unflatten(structure, leaves), *leaves)
