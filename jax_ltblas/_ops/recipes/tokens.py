"""Quantises tokens for a weight's gradient, whose sums run over them.

Each group is cut into tiles of up to 128 tokens, and each tile gets 128 places of a transposed
copy. A scale serves one feature of one tile, so two groups never share one.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import Blocked, block_count
from jax_ltblas._autotune.candidates import Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Operand, Samples
from jax_ltblas._core.dtypes import BF16, E4M3, F32, I32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._op.fused import Fused
from jax_ltblas._op.origins import Origin
from jax_ltblas._ops.matmul.product import ACTIVATIONS, Activation
from jax_ltblas._ops.quantization import Layout, Quantization, reference_quantize
from jax_ltblas._ops.ragged.op import uneven_sizes
from jax_ltblas._ops.ragged.reference import edges_of
from jax_ltblas._ops.recipes.evening import token_sizes
from jax_ltblas._runtime.launch import Kernel, Out
from jax_ltblas._runtime.target import Target

TOKENS_KERNEL = Kernel("quantize_tokens.cu", "ltblas_quantize_tokens", capability=(8, 9))

BLOCK = 128
IN_BLOCKS = Quantization(E4M3, 0, 1, (Layout((1, BLOCK), False),))
# A tie may round either way.
TOLERANCE = 0.08
# These initialise the two `Layout`s of quantize_tiles.cuh.
_LAYOUTS = "{1, 128, false, true, false, false}, {128, 1, true, false, false, true}"


class Tiles(NamedTuple):
    """Tiles cover all the rows. Those of held groups come first, and unused ones are empty."""

    starts: jax.Array
    ends: jax.Array
    # These are the places that each held group's tiles take, if there are groups.
    sizes: jax.Array | None = None

    @classmethod
    def of(cls, rows: int, groups: int, *grouping: jax.Array) -> "Tiles":
        if not grouping:
            starts = jnp.arange(block_count(rows, BLOCK), dtype=I32) * BLOCK
            return cls(starts, jnp.minimum(starts + BLOCK, rows))
        edges = edges_of(groups, rows, *grouping)
        # The rows before and after the held groups count as two more groups.
        firsts = jnp.concatenate([edges[:-1], 0 * edges[:1], edges[-1:]])
        lasts = jnp.concatenate([edges[1:], edges[:1], 0 * edges[:1] + rows])
        counts = (lasts - firsts + BLOCK - 1) // BLOCK
        tile_ends = jnp.cumsum(counts, dtype=I32)
        number = jnp.arange(rows // BLOCK + groups + 2, dtype=I32)
        own = (tile_ends[None, :-1] <= number[:, None]).sum(1, dtype=I32)
        starts = jnp.minimum(firsts[own] + (number - (tile_ends - counts)[own]) * BLOCK, lasts[own])
        return cls(starts, jnp.minimum(starts + BLOCK, lasts[own]), counts[:groups] * BLOCK)

    def gathered(self, x: jax.Array) -> jax.Array:
        """Gives `[tiles, 128, ...]`, with zeros in the places that have no row."""
        rows = self.starts[:, None] + jnp.arange(BLOCK, dtype=I32)[None]
        rows = jnp.where(rows < self.ends[:, None], rows, x.shape[0])
        return x.at[rows].get(mode="fill", fill_value=0)

    def evening(self, x: Blocked) -> jax.Array:
        """Gives `token_sizes` for each place. A token's scales tell how large it is."""
        scale = x.scale.reshape(x.values.shape[0], -1)
        # A block of zeros has the scale one.
        largest = self.gathered(jnp.where(scale == 1, 0, scale).max(1, keepdims=True))
        sizes = token_sizes(largest, E4M3, (2,), 1, Options("xla"))
        return jnp.where(sizes == 0, 1, sizes)


class Copies(NamedTuple):
    """One array in 8 bits: in blocks along each token if asked for, and transposed."""

    by_token: Any
    transposed: Blocked


class Tokens(NamedTuple):
    """`(starts, ends, weights, x) -> copies of x`, whose transposed one is times the weights.

    With slopes, the operands go on with more weights and that many pre-activations, and x is the
    cotangent of their hidden values. The copies are then of those values, and with the further
    weights, of each pre-activation's cotangent.
    """

    is_by_token: bool
    slopes: int = 0
    activation: Activation | None = None

    @property
    def copied_by_token(self) -> list[bool]:
        return [self.is_by_token, *[True] * self.slopes]

    def made(self, x: jax.Array, *preactivations: jax.Array) -> list[jax.Array]:
        if self.activation is None:
            return [x]
        wide = [each.astype(F32) for each in preactivations]
        hidden, pullback = jax.vjp(functools.partial(activated, self.activation), *wide)
        return [each.astype(x.dtype) for each in (hidden, *pullback(x.astype(F32)))]


def activated(activation: Activation, first: jax.Array, *second: jax.Array) -> jax.Array:
    value = ACTIVATIONS[activation](first)
    return value * second[0] if second else value


class TokensProblem(NamedTuple):
    tokens: Tokens
    tiles: int
    shape: tuple[int, int]
    dtype: np.dtype

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def key(self) -> str:
        """Gives text such as `float16[256,64]; 2 tiles; both layouts`."""
        (rows, columns), tokens = self.shape, self.tokens
        kind = "both layouts" if tokens.is_by_token else "transposed"
        if tokens.slopes:
            kind = f"{tokens.slopes} slopes of {tokens.activation}"
        return f"{self.dtype}[{rows},{columns}]; {self.tiles} tiles; {kind}"

    def __str__(self) -> str:
        return f"quantisation of tokens, {self.key.replace(';', ',')}"


class QuantizeTokens(Fused):
    name = "quantize_tokens"
    kernel = TOKENS_KERNEL

    def on(self, tokens: Tokens, options: Options, tiles: Tiles, *arrays: Any) -> list[Copies]:
        results = iter(self(tiles.starts, tiles.ends, *arrays, tokens=tokens, options=options))

        def taken() -> Blocked:
            return Blocked(next(results), next(results), (1, BLOCK))

        return [Copies(taken() if both else None, taken()) for both in tokens.copied_by_token]

    def reference(
        self, *operands: jax.Array, tokens: Tokens, options: Options | None = None
    ) -> list[jax.Array]:
        starts, ends, weights, x, *more = operands
        results, tiles = [], Tiles(starts, ends)
        made = zip(tokens.made(x, *more[1:]), tokens.copied_by_token, strict=True)
        for index, (array, is_by_token) in enumerate(made):
            if is_by_token:
                results += reference_quantize(array, quantization=IN_BLOCKS)
            weighted = (
                tiles.gathered(array).astype(F32) * (more[0] if index else weights)[..., None]
            )
            results += reference_quantize(
                weighted.reshape(-1, x.shape[1]).T, quantization=IN_BLOCKS
            )
        return results

    def problem(self, avals: Any, origins: Sequence[Origin], *, tokens: Tokens) -> TokensProblem:
        return TokensProblem(tokens, avals[0].shape[0], avals[3].shape, avals[3].dtype)

    def configs(self, problem: TokensProblem, routine: str, target: Target) -> list[Config]:
        if max(problem.tiles * BLOCK, problem.shape[1]) >= 2**31 - BLOCK:
            raise UnsupportedError("our kernel's dimensions are limited to 32 bits")
        return [{}]

    def run(self, problem: TokensProblem, config: Config, *operands: Any) -> list[jax.Array]:
        (starts, ends, weights, x, *more), tokens = operands, problem.tokens
        (rows, columns), tiles = problem.shape, problem.tiles
        across, outs = block_count(columns, BLOCK), list[Out | None]()
        for is_by_token in tokens.copied_by_token:
            by_token = Out((rows, columns), E4M3), Out((across, rows), F32)
            outs += by_token if is_by_token else (None, None)
            outs += Out((columns, tiles * BLOCK), E4M3), Out((tiles, columns), F32)
        slope_weights, first, second = (*more, None, None, None)[:3]
        activation = (tokens.activation or "relu").title()
        results = TOKENS_KERNEL.launch(
            *(x, first, second, starts, ends, weights, slope_weights),
            *(*outs, *[None] * (12 - len(outs))),
            *map(np.int32, (rows, columns, tiles)),
            grid=tiles * across * (1 + tokens.slopes),
            block=256,
            defines={
                "INPUT": x.dtype.name,
                "OUTPUT": E4M3.name,
                "LAYOUTS": _LAYOUTS,
                "IS_BF16": x.dtype == BF16,
                "RESULT_IS_BF16": x.dtype == BF16,
                "RESULT_BYTES": x.dtype.itemsize,
                "SLOPES": tokens.slopes,
                "ACTIVATION": activation,
                "BACK_THROUGH_ACTIVATION": f"BackThrough{activation}",
            },
        )
        # XLA cancels these transposes against those that the products make.
        return [each.T if each.dtype == F32 else each for each in results]

    def direct_arrays(self, problem: TokensProblem, config: Config) -> frozenset[int]:
        return frozenset({3})

    def beats_xla(self, problem: TokensProblem, config: Config, target: Target) -> Verdict:
        return Verdict(True, "XLA would gather, measure and transpose in several passes")

    def sample_inputs(self, problem: TokensProblem) -> Samples:
        (rows, _), tokens = problem.shape, problem.tokens
        groups = problem.tiles - rows // BLOCK - 2

        def bounds(side: Literal[0, 1]) -> Operand:
            sizes = [uneven_sizes(jnp.arange(groups) % 3 * 40, rows)] if groups > 0 else []
            return Operand(
                (problem.tiles,), I32, derive=lambda *_: Tiles.of(rows, groups, *sizes)[side]
            )

        weights, x = (
            Operand((problem.tiles, BLOCK), F32, 0.1, 1),
            Operand(problem.shape, problem.dtype),
        )
        operands = [bounds(0), bounds(1), weights, x._replace(deviation=100)]
        operands += [weights, *[x] * tokens.slopes] if tokens.slopes else []
        return Samples(
            problem, operands, TOLERANCE, functools.partial(self.reference, tokens=tokens)
        )


QUANTIZE_TOKENS = QuantizeTokens()
