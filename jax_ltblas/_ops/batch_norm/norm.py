"""The description of a normalisation that the primitives carry, and the arrays that they pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

Axes = tuple[int, ...]
Epilogue = Literal["none", "relu", "add_relu"]


class Moments(NamedTuple):
    """The mean and variance of each channel."""

    mean: jax.Array
    var: jax.Array


# Pickles and exported programs hold its name, so they get the public one.
Moments.__module__ = "jax_ltblas"
jax.export.register_namedtuple_serialization(Moments, serialized_name="jax_ltblas.Moments")


@dataclasses.dataclass(frozen=True)
class Norm:
    # The axes of x that make up the channels, in order. Per-channel arrays have just these.
    axes: Axes
    epsilon: float
    epilogue: Epilogue = "none"
    # Whether a backward pass may follow. The two passes are then one problem.
    is_differentiated: bool = False
    # Whether cuDNN's reserve space travels from the forward pass to the backward one.
    has_reserve: bool = False
    # Why no handler may run it.
    obstacle: str | None = None
    # Whether a collective may hold a part of the GPU meanwhile.
    has_peers: bool = False

    def replace(self, **changes: Any) -> "Norm":
        return dataclasses.replace(self, **changes)


class Saved(NamedTuple):
    """What derivatives need of a forward pass. As operands, those that are None are left out."""

    x: jax.Array
    scale: jax.Array
    bias: jax.Array
    mean: jax.Array
    inverse_deviation: jax.Array
    # With an activation.
    y: Any = None
    reserve: Any = None
    # The passes are lowered apart, maybe for other devices or under other tables, so the backward
    # one learns from this whether cuDNN wrote the reserve space. Mostly XLA sees a constant.
    is_written: Any = None

    @classmethod
    def of(cls, norm: Norm, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> "Saved":
        """From those of a forward pass."""
        (x, scale, bias), (y, mean, _, inverse, *reserve) = operands[:3], results
        return cls(x, scale, bias, mean, inverse, None if norm.epilogue == "none" else y, *reserve)

    @property
    def operands(self) -> list[jax.Array]:
        return [each for each in self if each is not None]


def other_axes(rank: int, axes: Axes) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def spread(by_channel: jax.Array, x: jax.Array, axes: Axes) -> jax.Array:
    """With x's rank, so that it broadcasts."""
    return jnp.expand_dims(by_channel, other_axes(x.ndim, axes))
