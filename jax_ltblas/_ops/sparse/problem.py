"""A sparse product with its sizes, reduced to what decides how it runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ltblas._core.listing import sizes_text
from jax_ltblas._ops.sparse.call import Weights
from jax_ltblas._ops.sparse.layer import Layer
from jax_ltblas._ops.sparse.stamp import Stamp


class Problem(NamedTuple):
    # With one axis for the stack, and one for the tokens.
    layer: Layer
    batch: int
    tokens: int
    scales_each_token: bool

    @classmethod
    def of(cls, layer: Layer, avals: Sequence[Any]) -> "Problem":
        shape, rank = avals[0].shape, layer.stack_rank
        batch, tokens = math.prod(shape[:rank]), math.prod(shape[rank:-1])
        scales_each_token = layer.is_scaled and math.prod(avals[3].shape[rank:]) != 1
        return cls(layer._replace(stack_rank=1), batch, tokens, scales_each_token)

    @property
    def stamp(self) -> Stamp:
        assert self.layer.storage.compression
        return self.layer.storage.compression.stamp

    @property
    def weights(self) -> Weights:
        return Weights.of(self.layer.storage, self.batch, self.stamp)

    @property
    def steps(self) -> list[str]:
        layer = self.layer
        present = {
            "token scales" if self.scales_each_token else "scales": layer.is_scaled,
            "bias": layer.has_bias,
            "relu": layer.has_relu,
        }
        return [name for name, is_present in present.items() if is_present]

    @property
    def key(self) -> str:
        """As in `int8 -> bfloat16; b=1 m=8 n=64 k=32; scales, bias`. Tables depend on it."""
        storage = self.layer.storage
        sizes = f"b={self.batch} m={self.tokens} n={storage.columns} k={storage.depth}"
        parts = f"{storage.dtype} -> {self.layer.dtype}", sizes, ", ".join(self.steps)
        return "; ".join(filter(None, parts))

    def __str__(self) -> str:
        storage = self.layer.storage
        sizes = sizes_text(self.batch, self.tokens, storage.columns, storage.depth)
        sizes = f"{sizes}"
        return ", ".join(
            [f"{sizes} 2:4 product, {storage.dtype} to {self.layer.dtype}", *self.steps]
        )
