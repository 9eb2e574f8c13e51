"""The problem of a normalisation's pass, or of a step of one."""

import dataclasses
import itertools
import math
from typing import Any, Literal

import numpy as np

from jax_ltblas._ops.batch_norm.reference import Norm, other_axes

Step = Literal["inference", "forward", "backward", "both", "moments", "sums", "cotangent"]

_STEP_NAMES = {
    "inference": "result",
    "moments": "moments",
    "sums": "sums of the cotangent",
    "cotangent": "cotangent",
}


@dataclasses.dataclass(frozen=True)
class NormProblem:
    """A normalisation without axes of length one, and with adjacent axes of one kind merged."""

    norm: Norm
    shape: tuple[int, ...]
    dtype: np.dtype
    # The two passes of a gradient have one key. Only the tuner runs "both" as one problem.
    step: Step
    mask_shape: tuple[int, ...] | None = None

    @classmethod
    def of(cls, norm: Norm, x: Any, step: Step, mask: Any = None) -> "NormProblem":
        norm = norm.replace(packed_axis=0 if norm.has_bits else None)
        # A device finds its padding by the axes that are split.
        if norm.shards:
            return cls(norm, x.shape, x.dtype, step, mask and mask.shape)

        def kind(axis: int) -> tuple[bool, bool]:
            return axis in norm.axes, mask is not None and mask.shape[axis] != 1

        long_axes = (axis for axis, size in enumerate(x.shape) if size != 1)
        runs = [
            (*both, math.prod(x.shape[axis] for axis in run))
            for both, run in itertools.groupby(long_axes, kind)
        ]
        axes = tuple(axis for axis, (is_channel, _, _) in enumerate(runs) if is_channel)
        shape = tuple(size for _, _, size in runs)
        mask_shape = mask and tuple(size if varies else 1 for _, varies, size in runs)
        return cls(norm.replace(axes=axes), shape, x.dtype, step, mask_shape)

    @property
    def is_training(self) -> bool:
        return self.step != "inference"

    @property
    def is_empty(self) -> bool:
        return self.size == 0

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
        """Counts the values of each channel."""
        return math.prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> str:
        """Gives a key such as `float16[r=8,c=4]; gradient; relu`, which must never change."""
        norm = self.norm
        sizes = (f"{'c' if a in norm.axes else 'r'}={size}" for a, size in enumerate(self.shape))
        training = "gradient" if norm.is_differentiated else "training"
        parts = [f"{self.dtype}[{','.join(sizes)}]", training if self.is_training else "inference"]
        if norm.is_step:
            parts[1] = f"step {self.step}"
        if norm.epilogue != "none":
            parts.append(norm.epilogue)
        if norm.group_size > 1:
            parts.append(f"groups of {norm.group_size}")
        if self.mask_shape is not None:
            parts.append(f"mask[{','.join(map(str, self.mask_shape))}]")
        if norm.could_reserve:
            parts.append("reserve")
        if norm.has_peers:
            parts.append("peers")
        return "; ".join(parts)

    def __str__(self) -> str:
        norm = self.norm
        roles = ",".join("C" if axis in norm.axes else "N" for axis in range(len(self.shape)))
        passes = "forward and backward" if norm.is_differentiated else "forward"
        passes = passes if self.is_training else "given moments"
        kind = "batch norm" if norm.group_size == 1 else f"norm in groups of {norm.group_size}"
        parts = (
            f"{'×'.join(map(str, self.shape or (1,)))} {kind}",
            f"{self.dtype}[{roles}]",
            f"training's {_STEP_NAMES[self.step]}" if norm.is_step else passes,
            *(["mask"] if self.mask_shape is not None else []),
            *(["residual"] if norm.has_residual else []),
            *([norm.activation] if norm.epilogue != "none" else []),
            *(["beside other devices"] if norm.has_peers else []),
        )
        return ", ".join(parts)
