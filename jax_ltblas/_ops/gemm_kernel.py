"""Launches our Hopper GEMM, which serves dense and ragged products alike."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.lax import DotAlgorithmPreset

from jax_ltblas._arrays.blocks import block_count, padded_to, round_up
from jax_ltblas._autotune.candidates import KERNEL
from jax_ltblas._autotune.entries import Config
from jax_ltblas._core.dtypes import BF16, E4M3, E5M2, F16, F32, FP8, I8, I32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._runtime.launch import MULTIPROCESSORS, Defines, Kernel, Out, TensorMap

GEMM = Kernel("gemm.cu", "ltblas_gemm", architecture="sm_90a")

TILE_M = 128
# TMA steps from row to row by a multiple of this many bytes.
ROW_BYTES = 16
WARP_ROWS = 16
_BOX, _BOX_BYTES = 64, 8192
_THREADS = 384
# The epilogue's buffers and the barriers take this much shared memory, beside the stages.
_FIXED_BYTES, MOST_SHARED_BYTES = 34 * 1024, 227 * 1024
# 8-bit operands need the room counted more closely, to fit their scales.
_LEAST_FIXED_BYTES = 32 * 1024 + 512
# The kernel's indices have 32 bits, and reach a little beyond the arrays.
_MOST_ELEMENTS, _MOST_TILES = 2**31 - 2**12, 2**26

# On an H100, a stage of each width of tile takes about these microseconds.
_STAGE_MICROSECONDS = {256: 0.66, 192: 0.51, 128: 0.385, 64: 0.3}
PROCESSORS = 132

PRESETS = {BF16: DotAlgorithmPreset.BF16_BF16_F32, F16: DotAlgorithmPreset.F16_F16_F32}

Schedule = Literal["Dense", "RaggedRows", "RaggedSums"]

# 8-bit operands' scales can change once in this many terms, which make a stage.
SCALED_DEPTH = 128
# Sums of this many int8 products fit in int32.
MAX_INT8_DEPTH = (2**31 - 1) // 128**2
_PTX_TYPES = {E4M3: "e4m3", E5M2: "e5m2", I8: "s8"}


class Scaling(NamedTuple):
    """An 8-bit operand's type, and how many of its lines and terms share a scale. None is all."""

    dtype: np.dtype
    lines: int | None
    terms: int | None

    def stored(self, scale: jax.Array) -> jax.Array:
        """Puts a scale `[matrices, lines, terms]` in the kernel's order."""
        return (scale.mT if self.lines == 1 else scale).astype(F32)

    def __str__(self) -> str:
        return f"{self.dtype}/{self.lines or 'all'}x{self.terms or 'all'}"


def product_types(a: np.dtype, b: np.dtype) -> Defines:
    """Gives wgmma.cuh's macros for 8-bit operands."""
    sums = "s32" if a == I8 else "f32"
    return {"TYPES": f"{sums}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}", "IS_INTEGER": a == I8}


class Tiling(NamedTuple):
    """A config of the kernel. It changes the speed, but never the result's bits."""

    tile_n: int
    # Two blocks along M share their tiles of B, and two along N share those of A.
    cluster_m: int = 1
    cluster_n: int = 1
    # Whether blocks draw their tiles from a counter, which evens out tiles of unequal cost.
    draws_tiles: bool = False
    # With zero, there are as many as fit.
    stages: int = 0

    @classmethod
    def of(cls, config: Config) -> "Tiling":
        return cls(**{name: value for name, value in config.items() if name != "routine"})

    @property
    def stage_bytes(self) -> int:
        return (TILE_M + self.tile_n) // _BOX * _BOX_BYTES

    @property
    def stage_count(self) -> int:
        return self.stages or (MOST_SHARED_BYTES - _FIXED_BYTES) // self.stage_bytes

    @property
    def config(self) -> Config:
        return {"routine": KERNEL, **self._replace(stages=self.stage_count)._asdict()}

    def tiles_in(self, rows: int, columns: int) -> int:
        """Gives the tiles of one matrix, of which a cluster takes one at a time."""
        down = block_count(rows, TILE_M * self.cluster_m)
        return down * block_count(columns, self.tile_n * self.cluster_n)

    def __str__(self) -> str:
        notes = [f"our kernel, tiles of {TILE_M}×{self.tile_n} in {self.stage_count} stages"]
        if self.cluster_m > 1 or self.cluster_n > 1:
            notes.append(f"pairs along {'M' if self.cluster_m > 1 else 'N'}")
        if self.draws_tiles:
            notes.append("drawn from a counter")
        return ", ".join(notes)


class Gemm(NamedTuple):
    """One launch: `activation(A @ B + bias)` for each item of a batch, or for each of its groups.

    A is `[matrices, M, K]` if it lies along K, and else `[matrices, K, M]`. B is likewise
    `[matrices, N, K]` or `[matrices, K, N]`. An operand that the batch shares has one item.
    """

    schedule: Schedule
    batch: int
    m: int
    n: int
    k: int
    a_along_k: bool
    b_along_k: bool
    operand_dtype: np.dtype
    dtype: np.dtype
    # The groups that B or the result holds for each item, and those that the sizes list.
    groups: int = 1
    all_groups: int = 1
    activation: str | None = None
    keeps_preactivation: bool = False
    # With two, A is multiplied by two matrices of N columns, which share each tile.
    b_parts: int = 1
    # With two, the result is the sum of two such products.
    k_parts: int = 1
    # 8-bit operands have these, and lie along K. A ragged sum's groups are then whole stages.
    scalings: tuple[Scaling, Scaling] | None = None

    def check(self) -> None:
        """Raises UnsupportedError if the kernel cannot run it."""
        if self.scalings:
            self._check_scalings(*self.scalings)
        takes_operands = self.scalings or self.operand_dtype in (F16, BF16)
        if not takes_operands or self.dtype not in (F16, BF16, F32):
            raise UnsupportedError(
                f"our kernel has no product of {self.operand_dtype} to {self.dtype}"
            )
        sizes = self.batch, self.m, self.n, self.k * self.k_parts, self.groups, self.all_groups
        if not all(isinstance(size, int) for size in sizes):
            raise UnsupportedError("our kernel needs sizes that are not symbolic")
        if max(sizes) > _MOST_ELEMENTS or self.most_tiles(Tiling(_BOX)) > _MOST_TILES:
            raise UnsupportedError("our kernel's dimensions are limited to 32 bits")

    def _check_scalings(self, a: Scaling, b: Scaling) -> None:
        if not (a.dtype == b.dtype == I8 or (a.dtype in FP8 and b.dtype in FP8)):
            raise UnsupportedError(f"our kernel has no product of {a.dtype} and {b.dtype}")
        if a.dtype == I8 and (a.terms or b.terms):
            raise UnsupportedError("our kernel takes no int8 scales that vary along K")
        if a.dtype == I8 and isinstance(self.k, int) and self.k > MAX_INT8_DEPTH:
            raise UnsupportedError(f"our kernel sums at most {MAX_INT8_DEPTH} int8 products")
        if (a.terms or 0) % SCALED_DEPTH or (b.terms or 0) % SCALED_DEPTH:
            raise UnsupportedError(
                f"our kernel's scales can change only every {SCALED_DEPTH} terms"
            )

    def most_tiles(self, tiling: Tiling) -> int:
        n = self.n * self.b_parts
        tiles = tiling.tiles_in(self.m, n)
        if self.schedule == "RaggedRows":
            # Each group can end inside a tile.
            return self.batch * (tiles + self.all_groups * tiling.tiles_in(1, n))
        return self.batch * self.groups * tiles

    def efficiency(self, tiling: Tiling) -> float:
        """Estimates the share of the card's rate that is left by narrow, part and last tiles."""
        cluster = tiling.cluster_m * tiling.cluster_n
        waves = block_count(self.most_tiles(tiling) * cluster, PROCESSORS)
        whole_tiles = self.batch * self.m * self.n * self.b_parts / (TILE_M * 256)
        whole_tiles *= self.groups if self.schedule == "RaggedSums" else 1
        least = whole_tiles / PROCESSORS * _STAGE_MICROSECONDS[256]
        return least / (waves * _STAGE_MICROSECONDS[tiling.tile_n])

    @property
    def padded_operands(self) -> tuple[bool, bool]:
        """Says for A and for B whether its rows must be copied into longer ones."""
        rows = self.k if self.a_along_k else self.m, self.k if self.b_along_k else self.n
        a, b = (length * self.operand_dtype.itemsize % ROW_BYTES != 0 for length in rows)
        return a, b


def check_precision(precision: Any, dtype: np.dtype) -> None:
    """Raises UnsupportedError for an algorithm that is not the kernel's."""
    is_open = isinstance(precision, tuple) or precision == DotAlgorithmPreset.DEFAULT
    if not is_open and precision != PRESETS[dtype]:
        raise UnsupportedError(f"our kernel has no algorithm {precision} for {dtype}")


def configs_for(gemm: Gemm, widths: Sequence[int] = (256, 192, 128, 64)) -> list[Config]:
    """Lists the tilings that are worth timing, best guess first. Raises UnsupportedError."""
    gemm.check()
    is_ragged = gemm.schedule != "Dense"
    rows = gemm.m // gemm.all_groups if gemm.schedule == "RaggedRows" else gemm.m
    # A pair loads half of B each, but wastes more on a group's last rows.
    has_pairs = rows >= (8 * TILE_M if gemm.schedule == "RaggedRows" else 2 * TILE_M)
    if gemm.scalings and gemm.operand_dtype in FP8 and len(widths) > 1 and not _has_boxes(gemm):
        # The widest tile takes two narrow products, which only scales for whole boxes repay.
        widths = [each for each in widths if each < 256]
    tilings = (Tiling(each, 2 if has_pairs else 1, 1, is_ragged) for each in widths)
    best = max(tilings, key=gemm.efficiency)
    width = min((each for each in widths if each >= gemm.n * gemm.b_parts), default=max(widths))
    others = [
        Tiling(width, 2, 1, is_ragged),
        Tiling(width, 1, 2, is_ragged),
        Tiling(width, 1, 1, is_ragged),
        Tiling(128 if 128 in widths else width, 2, 1, is_ragged),
    ]
    found = dict.fromkeys([best, *others])
    return [_with_room_for_scales(gemm, each).config for each in found]


def _has_boxes(gemm: Gemm) -> bool:
    """Says whether B's scales vary along K, and each serves whole boxes of columns."""
    return any(b.terms and (b.lines or 0) % _BOX == 0 for b in (gemm.scalings or ())[1:])


def _scale_slots(gemm: Gemm, stages: int) -> int:
    varies = any(each.terms for each in gemm.scalings or ())
    return stages if varies or block_count(gemm.k, SCALED_DEPTH) < stages else 1


def _with_room_for_scales(gemm: Gemm, tiling: Tiling) -> Tiling:
    if not gemm.scalings:
        return tiling
    stages, columns = tiling.stage_count, 4 if _has_boxes(gemm) else tiling.tile_n
    scale_bytes = _scale_slots(gemm, stages) * (TILE_M + columns) * F32.itemsize
    fits = _LEAST_FIXED_BYTES + stages * tiling.stage_bytes + scale_bytes <= MOST_SHARED_BYTES
    return tiling._replace(stages=stages if fits else stages - 1)


def operand_map(x: Any, rows: int = _BOX) -> TensorMap:
    return TensorMap(with_aligned_rows(x), (1, rows, 128 // x.dtype.itemsize), 128)


def result_map(result: Out) -> TensorMap:
    return TensorMap(result, (1, WARP_ROWS, 128 // result.dtype.itemsize), 128)


def tile_counter(tiling: Tiling) -> Out | None:
    return Out((1,), I32, zeroed=True, scratch=True) if tiling.draws_tiles else None


def launch_settings(
    gemm: Gemm,
    tiling: Tiling,
    defines: Defines,
    fixed_bytes: int = _FIXED_BYTES,
) -> dict[str, Any]:
    """Gives the keywords that launch any kernel on the GEMM's core, with its epilogue's macros."""
    cluster = tiling.cluster_m * tiling.cluster_n
    shared_bytes = fixed_bytes + tiling.stage_count * tiling.stage_bytes
    if gemm.scalings:
        shared_bytes = MOST_SHARED_BYTES
        defines = {**defines, **_scaling_defines(*gemm.scalings, tiling)}
        defines |= {"SCALE_SLOTS": _scale_slots(gemm, tiling.stage_count)}
    core = {
        "SCHEDULE": gemm.schedule,
        "IS_BF16": gemm.operand_dtype == BF16,
        "A_ALONG_K": gemm.a_along_k,
        "B_ALONG_K": gemm.b_along_k,
        "B_PARTS": gemm.b_parts,
        "K_PARTS": gemm.k_parts,
        "TILE_N": tiling.tile_n,
        "STAGES": tiling.stage_count,
        "CLUSTER_M": tiling.cluster_m,
        "CLUSTER_N": tiling.cluster_n,
        "CLUSTER_ROWS": TILE_M * tiling.cluster_m,
        "CLUSTER_COLUMNS": tiling.tile_n // gemm.b_parts * tiling.cluster_n,
        "DRAWS_TILES": tiling.draws_tiles,
        "SHORT_SLAB": False,
        "SHARED_BYTES": shared_bytes,
        "RESULT_BYTES": gemm.dtype.itemsize,
        "RESULT_IS_BF16": gemm.dtype == BF16,
    }
    return {
        "grid": (MULTIPROCESSORS // cluster).at_most(gemm.most_tiles(tiling)) * cluster,
        "block": _THREADS,
        "cluster": cluster,
        "shared_bytes": shared_bytes,
        "defines": {**core, **defines},
    }


def _scaling_defines(a: Scaling, b: Scaling, tiling: Tiling) -> Defines:
    extents = {"A_LINES": a.lines, "A_TERMS": a.terms, "B_LINES": b.lines, "B_TERMS": b.terms}
    is_short = a.terms or b.terms or tiling.tile_n == 256
    return {
        **product_types(a.dtype, b.dtype),
        **{name: extent or 0 for name, extent in extents.items()},
        "STAGES_PER_SUM": 1 if is_short else 2,
    }


def writer_defines(gemm: Gemm, has_bias: bool = False, accumulates: bool = False) -> Defines:
    return {
        "STORES_BOXES": gemm.n * gemm.dtype.itemsize % ROW_BYTES == 0,
        "ACCUMULATES": accumulates,
        "HAS_BIAS": has_bias,
        "ACTIVATION": (gemm.activation or "identity").title(),
        "KEEPS_PREACTIVATION": gemm.keeps_preactivation,
    }


def call_gemm(
    gemm: Gemm,
    tiling: Tiling,
    a: jax.Array,
    b: jax.Array,
    *second: jax.Array,
    bias: jax.Array | None = None,
    sizes: jax.Array | None = None,
    offsets: jax.Array | None = None,
    total: jax.Array | None = None,
    scales: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """Gives the result `[matrices, M, N]`, and then any pre-activation.

    Args:
        second: With two `k_parts`, another A and B like the first.
        bias: `[N]`, in the result's type.
        sizes, offsets: int32 `[items, all_groups]` and `[items]`, for a ragged schedule.
        total: A dense product is added to this f32 array in place. N must be a multiple of four.
        scales: Those of 8-bit operands, each `[matrices, lines, terms]`.
    """
    matrices = gemm.batch * (gemm.groups if gemm.schedule == "RaggedSums" else 1)
    result = Out((matrices, gemm.m, gemm.n), gemm.dtype, aliases=total)
    preactivation = Out(like=result) if gemm.keeps_preactivation else result
    defines = writer_defines(gemm, bias is not None, total is not None)
    matrices_of_b = gemm.groups if gemm.schedule == "RaggedRows" else 1
    steps = len(a) > 1, len(b) > matrices_of_b, sizes is not None and len(sizes) > 1
    k = 2 * round_up(gemm.k, _BOX) if second else gemm.k
    numbers = gemm.batch, gemm.m, gemm.n, k, *steps, gemm.groups, gemm.all_groups
    is_plain = gemm.schedule == "Dense" and not second and not gemm.scalings
    if is_short := is_plain and gemm.a_along_k and gemm.m < _BOX:
        # The second slab's room holds more stages.
        stages = tiling.stage_count * tiling.stage_bytes // (tiling.stage_bytes - _BOX_BYTES)
        defines = {**defines, "SHORT_SLAB": True, "STAGES": stages}
    return GEMM.launch(
        operand_map(a, gemm.m if is_short else _BOX),
        *map(operand_map, (b, *second)),
        *map(Scaling.stored, gemm.scalings or (), scales),
        result,
        preactivation,
        *(result_map(each) for each in (result, preactivation) if defines["STORES_BOXES"]),
        bias,
        sizes,
        offsets,
        tile_counter(tiling),
        *map(np.int32, numbers),
        **launch_settings(gemm, tiling, defines),
    )


def with_aligned_rows(x: Any) -> jax.Array:
    """A long row that must be copied anyway gets whole lines of L2, which TMA reads faster."""
    *matrices, length = x.shape
    if length % (unit := ROW_BYTES // x.dtype.itemsize) == 0:
        return x
    return padded_to(x, (*matrices, round_up(length, _BOX if length > 4 * _BOX else unit)))
