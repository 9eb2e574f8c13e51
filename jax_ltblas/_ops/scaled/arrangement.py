"""How a product of quantised operands and their scales is put in cuBLASLt's layouts."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents, round_up
from jax_ltblas._autotune.entries import Config
from jax_ltblas._core.dtypes import E5M2, F32, FP8
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul import cublaslt
from jax_ltblas._ops.matmul.arrangement import FP8_MULTIPLE
from jax_ltblas._ops.matmul.configs import MAX_EXTENT
from jax_ltblas._ops.matmul.cublaslt import MatmulCall, MatrixLayout
from jax_ltblas._ops.matmul.product import Labels, Terms, apply_epilogue, positions
from jax_ltblas._ops.scaled.problem import ScaledProblem, Side, groups_of, rescaled

BLOCK = 128
# cuBLASLt reads scales in vectors of this many.
SCALE_MULTIPLE = 4
# Each scaling mode of cuBLASLt has this many lines and terms share a scale.
GRAINS = {
    "matrix": (None, None),
    "line": (1, None),
    "vector128": (1, BLOCK),
    "block128": (BLOCK, BLOCK),
}


@dataclasses.dataclass(frozen=True)
class Arrangement:
    problem: ScaledProblem
    # These are the modes of lhs and rhs. A coarser scale is repeated to fit.
    modes: tuple[str, str]
    # These sizes include the padding with zeros.
    m: int
    n: int
    k: int
    # The library takes this many of the problem's epilogue steps. XLA does the rest.
    fused_steps: int
    # If this is true, the library writes unscaled sums in f32, and XLA applies the scales.
    scales_after: bool = False

    @property
    def has_fine_scales(self) -> bool:
        return self.modes != ("matrix", "matrix")

    @property
    def fuses_bias(self) -> bool:
        return self.problem.has_bias and self.fused_steps > 0

    @property
    def fuses_all(self) -> bool:
        return not self.scales_after and self.fused_steps == len(self.problem.epilogue_steps)

    @property
    def call(self) -> MatmulCall:
        """Builds the call. Row-major memory is the column-major transpose, so rhs is A."""
        problem, m, n, k = self.problem, self.m, self.n, self.k
        return MatmulCall(
            a=MatrixLayout(k, n, k, k * n),
            b=MatrixLayout(k, m, k, k * m),
            d=MatrixLayout(n, m, n, n * m),
            transpose_a=True,
            transpose_b=False,
            batch=problem.batch,
            input_type=problem.rhs.dtype.name,
            output_type=(F32 if self.scales_after else problem.dtype).name,
            tf32=False,
            has_addend=False,
            has_bias=self.fuses_bias,
            bias_stride=0,
            activation=(self.fuses_all and problem.activation) or "none",
            keeps_preactivation=False,
            scales_on_device=False,
            b_type=problem.lhs.dtype.name,
            a_scaling=self.modes[1],
            b_scaling=self.modes[0],
            fast_sums=problem.has_fast_sums or None,
        )

    @property
    def padding(self) -> dict[str, int]:
        lengths = {group: getattr(self, group) for group in "mnk"}
        return {group: n for group, n in lengths.items() if n != getattr(self.problem, group)}

    @property
    def direct_arrays(self) -> frozenset[int]:
        problem, padded = self.problem, self.padding.keys()
        is_direct = {
            0: problem.lhs.is_k_contiguous and not padded & {"m", "k"},
            1: problem.rhs.is_k_contiguous and not padded & {"n", "k"},
            2: not (self.scales_after or padded & {"m", "k"}),
            3: not (self.scales_after or padded & {"n", "k"}),
            4: self.fuses_bias and "n" not in padded,
        }
        is_direct[4 + problem.has_bias] = self.fuses_all and not padded & {"m", "n"}
        return frozenset(index for index, direct in is_direct.items() if direct)

    @property
    def config(self) -> Config:
        """Gives what a table holds beside the algorithm. Empty fields are left out."""
        config = {
            "padded": self.padding,
            "fused": self.problem.epilogue_steps[: self.fused_steps],
            "scales_after": self.scales_after,
        }
        return {name: value for name, value in config.items() if value}

    def __str__(self) -> str:
        problem, steps = self.problem, self.problem.epilogue_steps
        if self.scales_after:
            steps = ["scales", *steps]
        sides = {"lhs": problem.lhs, "rhs": problem.rhs}
        notes = [f"{name} transposed" for name, side in sides.items() if not side.is_k_contiguous]
        notes += [f"{group.upper()} padded to {n}" for group, n in self.padding.items()]
        places = {"fused": steps[: self.fused_steps], "left to XLA": steps[self.fused_steps :]}
        notes += [f"{' and '.join(some)} {place}" for place, some in places.items() if some]
        return ", ".join(notes) or "no copies"


def arrangements_for(problem: ScaledProblem) -> list[Arrangement]:
    """Lists arrangements from the best to the surest. Raises UnsupportedError if there is none."""
    modes = _modes(problem)
    n, k = round_up(problem.n, FP8_MULTIPLE), round_up(problem.k, FP8_MULTIPLE)
    least_m = problem.m if GRAINS[modes[0]][1] is None else round_up(problem.m, SCALE_MULTIPLE)
    heights = dict.fromkeys((least_m, round_up(problem.m, FP8_MULTIPLE)))
    if max(*heights, n, k, problem.batch) > MAX_EXTENT:
        raise UnsupportedError("cuBLASLt's dimensions are limited to 32 bits")
    # With an f32 result, the library takes its bias in bf16. It has no SiLU.
    steps = [step for step in problem.epilogue_steps if step != "silu"]
    deepest = 0 if problem.has_bias and problem.dtype == F32 else len(steps)
    fused = [
        Arrangement(problem, modes, m, n, k, count)
        for m in heights
        for count in range(deepest, -1, -1)
    ]
    if modes == ("line", "line") and _leaves_card_idle(problem):
        return [Arrangement(problem, ("matrix", "matrix"), least_m, n, k, 0, True), *fused]
    return fused


def _leaves_card_idle(problem: ScaledProblem) -> bool:
    """Spots narrow products, where row scales limit cuBLASLt to 128×128 tiles and no split K."""
    narrow, wide = sorted((problem.m, problem.n))
    return problem.batch == 1 and narrow <= 64 and wide <= 128 * 128 and problem.k >= 2048


def _modes(problem: ScaledProblem) -> tuple[str, str]:
    lhs, rhs = problem.lhs, problem.rhs
    if lhs.dtype not in FP8 or rhs.dtype not in FP8 or lhs.dtype == rhs.dtype == E5M2:
        scales = " with scales that vary along K" if lhs.dtype == rhs.dtype != E5M2 else ""
        raise UnsupportedError(f"cuBLASLt has no product of {lhs.dtype} and {rhs.dtype}{scales}")
    if problem.has_one_scale_along_k:
        return ("matrix",) * 2 if lhs.lines is None and rhs.lines is None else ("line",) * 2
    if any((side.terms or 0) % BLOCK for side in (lhs, rhs)):
        raise UnsupportedError(f"cuBLASLt's scales can change only every {BLOCK} terms along K")

    def has_square_blocks(side: Side) -> bool:
        return (side.lines or 0) % BLOCK == 0

    # cuBLASLt takes square blocks on one side at most.
    if has_square_blocks(rhs):
        return "vector128", "block128"
    return "block128" if has_square_blocks(lhs) else "vector128", "vector128"


def execute(
    arrangement: Arrangement, algorithm: cublaslt.Algorithm, *operands: jax.Array
) -> Sequence[jax.Array]:
    problem, bias = arrangement.problem, list(operands[4:])
    product, extents = problem.product, problem.extents
    lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
    sizes = dict(zip(product.lhs + product.rhs, lhs.values.shape + rhs.values.shape, strict=True))
    lhs_groups, rhs_groups = groups_of(product, product.lhs), groups_of(product, product.rhs)

    def packed(x: Blocked, labels: Labels, lines: int, mode: str) -> tuple[jax.Array, jax.Array]:
        groups = [positions(group, labels) for group in groups_of(product, labels)]
        shape = (problem.batch, lines, arrangement.k)
        if arrangement.scales_after:
            x = Blocked(x.values, jnp.ones((), F32), (None,) * x.values.ndim)
        return _packed_values(x.values, groups, shape), _packed_scale(x, groups, shape, mode)

    b, b_scale = packed(lhs, product.lhs, arrangement.m, arrangement.modes[0])
    a, a_scale = packed(rhs, product.rhs, arrangement.n, arrangement.modes[1])
    buffers, columns, left = [a, b], rhs_groups[1], product
    if arrangement.fuses_bias:
        axes = positions(product.terms.bias, columns)
        row = lax.broadcast_in_dim(bias.pop(), [sizes[label] for label in columns], axes)
        buffers.append(blocks.padded_to(row.ravel(), (arrangement.n,)))
        left = left.replace(terms=Terms())
    if arrangement.fuses_all:
        left = left.replace(activation=None)

    (value,) = cublaslt.call_library(
        arrangement.call,
        algorithm,
        [*buffers, a_scale, b_scale],
        result_shape=(problem.batch, arrangement.m, arrangement.n),
        alpha=1 + 0j,
        beta=0j,
        overwrite_addend=False,
    )
    stored = lhs_groups[0] + lhs_groups[1] + columns
    value = blocks.cut_to(value, (problem.batch, problem.m, problem.n))
    value = value.reshape([sizes[label] for label in stored])
    value = lax.transpose(value, positions(product.out, stored))
    if arrangement.scales_after:
        value = rescaled(value, product, (lhs, product.lhs), (rhs, product.rhs))
    return apply_epilogue(value, *bias, product=left)


def merged(x: jax.Array, groups: Sequence[tuple[int, ...]]) -> jax.Array:
    """Merges each group into one axis. XLA cancels the transpose against one that made x."""
    lengths = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
    return lax.transpose(x, sum(groups, ())).reshape(lengths)


def _packed_values(
    x: jax.Array, groups: Sequence[tuple[int, ...]], shape: blocks.Shape
) -> jax.Array:
    return blocks.padded_to(merged(x, groups), shape)


def _packed_scale(
    x: Blocked, groups: Sequence[tuple[int, ...]], shape: blocks.Shape, mode: str
) -> jax.Array:
    """Lays the scale out as cuBLASLt reads it. `shape` is that of the packed values."""
    wanted: Extents = (1, *GRAINS[mode])
    scale = blocks.padded_to(resampled(x, groups, wanted), blocks.block_counts(shape, wanted))
    batch, lines, depth = scale.shape
    if mode == "block128":
        scale = blocks.padded_to(scale, (batch, lines, round_up(depth, SCALE_MULTIPLE)))
    else:
        scale = scale.mT
    scale = scale.reshape(batch, -1)
    if batch == 1:
        return scale
    return blocks.padded_to(scale, (batch, round_up(scale.shape[1], SCALE_MULTIPLE)))


def resampled(x: Blocked, groups: Sequence[tuple[int, ...]], wanted: Extents) -> jax.Array:
    """Gives the merged values' scale in blocks of `wanted`, each of which lies in one of x's."""
    shape = x.values.shape
    scale = x.scale.reshape(blocks.block_counts(shape, x.extents))
    steps, counts = [], []
    for axes, extent in zip(groups, wanted, strict=True):
        lengths, extents = (tuple(each[axis] for axis in axes) for each in (shape, x.extents))
        counts.append(blocks.block_count(math.prod(lengths), extent))
        present = math.prod(blocks.block_counts(lengths, extents))
        fits = present == 1 or (present == counts[-1] and blocks.grain(lengths, extents) == extent)
        steps.append(1 if fits else extent or 1)
        # XLA fuses these repeats with the slice below, so they take no memory.
        for axis in () if fits else axes:
            scale = blocks.repeated(scale, axis, x.extents[axis] or shape[axis], shape[axis])
    scale = merged(scale, groups)
    return jnp.broadcast_to(lax.slice(scale, (0, 0, 0), scale.shape, steps), counts)
