"""A normalisation with its sizes and type, reduced to what decides how it runs."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from jax_ltblas._ops.batch_norm.norm import Norm, other_axes


@dataclasses.dataclass(frozen=True)
class Problem:
    """Axes of length one are gone, and neighbours that are both channels, or both not, are one."""

    norm: Norm
    shape: tuple[int, ...]
    dtype: np.dtype
    is_training: bool

    @classmethod
    def of(cls, norm: Norm, x: Any, is_training: bool) -> "Problem":
        long_axes = (axis for axis, size in enumerate(x.shape) if size != 1)
        runs = [
            (is_channel, math.prod(x.shape[axis] for axis in run))
            for is_channel, run in itertools.groupby(long_axes, norm.axes.__contains__)
        ]
        axes = tuple(axis for axis, (is_channel, _) in enumerate(runs) if is_channel)
        return cls(norm.replace(axes=axes), tuple(size for _, size in runs), x.dtype, is_training)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return other_axes(len(self.shape), self.norm.axes)

    @property
    def channel_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.norm.axes)

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def rows(self) -> int:
        """Values a channel."""
        return math.prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> str:
        """As in `float16[r=8,c=4]; gradient; relu`. Stored tables depend on every character."""
        norm = self.norm
        sizes = (f"{'c' if a in norm.axes else 'r'}={size}" for a, size in enumerate(self.shape))
        training = "gradient" if norm.is_differentiated else "training"
        parts = [f"{self.dtype}[{','.join(sizes)}]", training if self.is_training else "inference"]
        parts += [norm.epilogue] * (norm.epilogue != "none") + ["reserve"] * norm.has_reserve
        return "; ".join(parts + ["peers"] * norm.has_peers)

    def __str__(self) -> str:
        norm = self.norm
        roles = ",".join("C" if axis in norm.axes else "N" for axis in range(len(self.shape)))
        passes = "forward and backward" if norm.is_differentiated else "forward"
        steps = {"none": [], "relu": ["relu"], "add_relu": ["residual", "relu"]}[norm.epilogue]
        parts = (
            f"{'×'.join(map(str, self.shape or (1,)))} batch norm",
            f"{self.dtype}[{roles}]",
            passes if self.is_training else "given moments",
            *steps,
            *["beside other devices"] * norm.has_peers,
        )
        return ", ".join(parts)
