"""Ways to put a sparse product on cuSPARSELt: how many tokens a call takes, and what it fuses."""

from typing import NamedTuple

import numpy as np

from jax_ltblas._arrays.blocks import block_count, round_up
from jax_ltblas._choice.costs import pass_microseconds
from jax_ltblas._core.dtypes import BF16, F32, I8, I32
from jax_ltblas._ops.sparse.call import SparseCall
from jax_ltblas._ops.sparse.problem import Problem

# Within the library's limit. More take several calls.
_MOST_TOKENS = 2**20
# Its 16-bit kernels are slow on a tile that the tokens do not fill.
_TILES = 128, 256
_FEW_TOKENS = 1024
# Elsewhere it takes an int8 product's bias in another type, or has not been tried.
INT8_BIAS_ARCHITECTURE = 90


class Strategy(NamedTuple):
    problem: Problem
    # Of each call, padding included.
    tokens: int
    # Whether the library takes every step after the product, or none.
    is_fused: bool

    @property
    def call_count(self) -> int:
        return block_count(self.problem.tokens, self.tokens)

    @property
    def call(self) -> SparseCall:
        layer, weights = self.problem.layer, self.problem.weights
        if not self.is_fused:
            return SparseCall(weights, self.tokens, _sum_type(self.problem).name)
        flags = layer.is_scaled, layer.has_bias, layer.has_relu
        return SparseCall(weights, self.tokens, layer.dtype.name, *flags)

    @property
    def padding_microseconds(self) -> float:
        """An estimate, for the passes in which strategies of one fusion differ."""
        if self.tokens == self.problem.tokens:
            return 0
        weights, batch = self.problem.weights, self.problem.batch
        x_bytes = self.tokens * weights.depth * self.problem.layer.storage.dtype.itemsize
        y_bytes = self.problem.tokens * weights.columns * self.problem.layer.dtype.itemsize
        # An unfused epilogue slices the result for nothing.
        return pass_microseconds(batch * x_bytes) + self.is_fused * pass_microseconds(
            batch * y_bytes
        )

    def __str__(self) -> str:
        notes = [f"M padded to {self.tokens}"] * (self.tokens > self.problem.tokens)
        if steps := self.problem.steps:
            notes.append(f"{' and '.join(steps)} {'fused' if self.is_fused else 'left to XLA'}")
        return ", ".join(notes) or "no copies"


def _sum_type(problem: Problem) -> np.dtype:
    """Unscaled sums could overflow f16. bf16 would lose digits that a bias or f32 can show."""
    layer = problem.layer
    if not layer.is_scaled or (layer.dtype == BF16 and not layer.has_bias):
        return layer.dtype
    return I32 if layer.storage.dtype == I8 else F32


def strategies_for(problem: Problem) -> list[list[Strategy]]:
    """For each fusion, the deeper first, its paddings, the least first."""
    share = block_count(problem.tokens, block_count(problem.tokens, _MOST_TOKENS))
    multiples = [
        16 // problem.layer.storage.dtype.itemsize,
        *(_TILES if share < _FEW_TOKENS else ()),
    ]
    paddings = list(dict.fromkeys(round_up(share, multiple) for multiple in multiples))
    fusions = [True] * _can_fuse(problem) + [False] * bool(problem.steps)
    return [[Strategy(problem, tokens, is_fused) for tokens in paddings] for is_fused in fusions]


def _can_fuse(problem: Problem) -> bool:
    """The library has one vector of scales, along N. It refuses that for FP8 on an H100."""
    layer = problem.layer
    if not layer.is_scaled:
        return True
    if problem.scales_each_token or layer.storage.dtype != I8 or layer.dtype == F32:
        return False
    return not layer.has_bias or problem.stamp.architecture == INT8_BIAS_ARCHITECTURE
