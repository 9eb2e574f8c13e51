"""How each kind of layer holds its weight, and how that is seen as matrices `[K, N]`."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

Axes = tuple[int, ...]


class Layout(NamedTuple):
    """One layer's dense weight, and the part that each of its axes plays in the product."""

    shape: tuple[int, ...]
    batch: Axes
    inputs: Axes
    outputs: Axes

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        groups = *((axis,) for axis in self.batch), self.inputs, self.outputs
        return tuple(math.prod(self.shape[axis] for axis in group) for group in groups)

    def as_matrices(self, weight: jax.Array) -> jax.Array:
        """Gives `[*stack, *batch, K, N]`, where the stack is what `nnx.vmap` has put in front."""
        stack = weight.ndim - len(self.shape)
        own = (stack + axis for axis in self.batch + self.inputs + self.outputs)
        ordered = weight.transpose(*range(stack), *own)
        return ordered.reshape(*weight.shape[:stack], *self.matrix_shape)


def has_weight(layer: Any) -> bool:
    return isinstance(layer, nnx.Linear | nnx.LinearGeneral | nnx.Einsum | nnx.Embed)


def weight_name(layer: Any) -> str:
    return "embedding" if isinstance(layer, nnx.Embed) else "kernel"


def weight_of(layer: Any) -> Any:
    held = getattr(layer, weight_name(layer))
    return held.get_value() if isinstance(held, nnx.Variable) else held


def ends_in(weight: Any, shape: tuple[int, ...]) -> bool:
    return tuple(weight.shape[-len(shape) :]) == shape


def layout_of(layer: Any) -> Layout | None:
    """Gives None for an `Einsum` that is no product of matrices."""
    if isinstance(layer, nnx.Embed):
        return Layout((layer.num_embeddings, layer.features), (), (1,), (0,))
    if isinstance(layer, nnx.Einsum):
        return einsum_layout(layer.einsum_str, tuple(layer.kernel_shape))
    inputs, outputs = (np.ravel(each).tolist() for each in (layer.in_features, layer.out_features))
    axes = tuple(range(len(inputs + outputs)))
    return Layout((*inputs, *outputs), (), axes[: len(inputs)], axes[len(inputs) :])


def subscripts(equation: str) -> list[str]:
    """Gives those of the input, the kernel and the result."""
    return equation.replace(" ", "").replace("->", ",").split(",")


def einsum_layout(equation: str, shape: tuple[int, ...]) -> Layout | None:
    x, w, y = (each.replace("...", ".") for each in subscripts(equation))
    # A letter that is repeated in a term is a diagonal, and one that only a term has is a sum.
    repeats = any(len(set(each)) < len(each) for each in (x, w, y))
    sums = any((x + w + y).count(letter) < 2 for letter in x + w + y)
    if repeats or sums or "." in w or len(w) != len(shape):
        return None
    batch = tuple(axis for axis, letter in enumerate(w) if letter in x and letter in y)
    inputs = tuple(axis for axis, letter in enumerate(w) if letter not in y)
    outputs = tuple(axis for axis, letter in enumerate(w) if letter not in x)
    return Layout(shape, batch, inputs, outputs) if inputs else None
