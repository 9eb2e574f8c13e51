"""Launches our two kernels that multiply 16-bit rows by 4- and 8-bit weights."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import block_count, padded_to, round_up, spread
from jax_ltblas._arrays.codes import power_of_two, wide_scale
from jax_ltblas._autotune.candidates import KERNEL
from jax_ltblas._autotune.entries import Config
from jax_ltblas._core.dtypes import BF16, E4M3, F16, U8
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.gemm_kernel import PROCESSORS
from jax_ltblas._runtime.gpu import Card
from jax_ltblas._runtime.launch import MULTIPROCESSORS, In, Kernel, Out, TensorMap

FEW_ROWS = Kernel("few_rows.cu", "ltblas_few_rows", capability=(8, 0))
MANY_ROWS = Kernel("many_rows.cu", "ltblas_many_rows", architecture="sm_90a")

# A scale may change only at multiples of this along K. A flipped weight's N must be a multiple too.
GROUP_UNIT, FLIPPED_COLUMNS = 16, 4

_LOAD_BYTES, _STAGE_DEPTH, _MANY_COLUMNS = 16, 64, 128
_MOST_SHARED_BYTES, _BARRIER_BYTES, _MOST_STAGES = 227 * 1024, 1024, 16
_MOST_INDEX, _MOST_COLUMNS = 2**30, 2**23

# Any card from sm_80 on gives a block this much shared memory.
_PORTABLE_SHARED_BYTES = 99 * 1024

# The kernel for few rows serves up to this many, and a warp's step takes this much of a column.
MOST_FEW_ROWS, _STEP_BITS, _WARPS_PER_PROCESSOR = 32, 512, 16
# On an H100, a multiprocessor takes in about this many bytes of codes in a microsecond.
_PROCESSOR_BYTES_RATE = 23e3
# A stage of the other kernel takes about these microseconds there, by its rows.
_STAGE_MICROSECONDS = {256: 0.69, 192: 0.57, 128: 0.45, 64: 0.37, 32: 0.33}
# An H100 runs this many blocks at once, by the size of their clusters.
_CLUSTERED_BLOCKS = {2: 132, 3: 120, 4: 120}


class Launch(NamedTuple):
    """`activation(x @ weights + bias)` for each item of a batch, or for each of its groups."""

    batch: int
    m: int
    n: int
    k: int
    x_dtype: np.dtype
    dtype: np.dtype
    code_dtype: np.dtype
    scale_dtype: np.dtype
    # This many terms and columns share a scale. None stands for all.
    group: int | None
    block_n: int | None
    # This says whether the weights are `[K, N]`, which only 8-bit ones may be.
    is_flipped: bool = False
    # For ragged rows, these are the groups that the weights hold and those that the sizes list.
    groups: int = 1
    all_groups: int | None = None
    activation: str | None = None
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.code_dtype)

    @property
    def padded_k(self) -> int:
        return round_up(self.k, 8 * _LOAD_BYTES // self.bits)

    @property
    def rows_per_matrix(self) -> float:
        return self.m / (self.all_groups or 1)

    @property
    def needs_range(self) -> bool:
        """Says whether these are scaled 8-bit weights, whose range f16 may lack."""
        return self.x_dtype == F16 and self.bits == 8 and self.group is not None

    @property
    def may_round_weights(self) -> bool:
        """Says whether the default tiling may scale the weights, and not their sums."""
        if self.group is None:
            return False
        return self.rows_per_matrix > MOST_FEW_ROWS or self.group * self.bits % _STEP_BITS != 0

    def rescales(self, tiling: "Tiling") -> bool:
        """Says whether the tiling rounds 4-bit weights to f16, whose range they may leave."""
        if self.x_dtype != F16 or self.bits != 4 or self.scale_dtype == E4M3 or self.group is None:
            return False
        return isinstance(tiling, Many) or self.group * self.bits % _STEP_BITS != 0

    def likely_tiles(self, rows: int, columns: int) -> float:
        down: float = block_count(self.m, rows)
        if self.all_groups is not None:
            down = self.groups * min(
                max(self.rows_per_matrix / rows + 0.5, 1), self.rows_per_matrix
            )
        return self.batch * down * block_count(self.n, columns)

    def most_tiles(self, rows: int, columns: int) -> int:
        # Each group can end inside a tile.
        down = min(block_count(self.m, rows) + (self.all_groups or 0), self.m)
        return self.batch * down * block_count(self.n, columns)


class Few(NamedTuple):
    """A config of the kernel for few rows: a block's tile, a warp's part of it, and its stages."""

    rows: int
    columns: int
    warp_columns: int
    # A stage has this many steps along K, each with warps of its own.
    steps: int
    stages: int

    @property
    def warps(self) -> int:
        return self.columns // self.warp_columns * self.steps

    def stage_bytes(self, launch: Launch) -> int:
        """Gives a bound on the size of the kernel's `Stage`."""
        depth = self.steps * _STEP_BITS // launch.bits
        groups = block_count(launch.padded_k, launch.group or launch.padded_k)

        def words(itemsize: int) -> int:
            fills_words = not launch.is_flipped and groups * itemsize % 4 == 0
            run = (launch.group or 0) * (4 // itemsize if fills_words else 1) if groups > 1 else 0
            return depth // math.gcd(run, depth) | 1

        scales = words(launch.scale_dtype.itemsize) * (self.columns if groups > 1 else 1)
        zeros = words(1) * (self.columns if launch.has_zeros else 1)
        codes = depth * self.columns * launch.bits // 8 + (2 * depth if launch.is_flipped else 0)
        return round_up(codes + 2 * depth * self.rows + 4 * (scales + zeros), 128)

    def shared_bytes(self, launch: Launch) -> int:
        partial_sums = round_up(4 * self.steps * self.rows * (self.columns + 4), 128)
        return max(self.stages * self.stage_bytes(launch), partial_sums)

    def blocks_per_processor(self, launch: Launch) -> int:
        by_memory = (_MOST_SHARED_BYTES + 1024) // (self.shared_bytes(launch) + 1024)
        return max(min(by_memory, _WARPS_PER_PROCESSOR // self.warps), 1)

    def microseconds(self, launch: Launch) -> float:
        tiles = max(launch.likely_tiles(self.rows, self.columns) / PROCESSORS, 1)
        return tiles * self.columns * launch.k * launch.bits / 8 / _PROCESSOR_BYTES_RATE

    def __str__(self) -> str:
        tile = f"tiles of {self.rows}×{self.columns} by {self.warps} warps"
        return f"our kernel for few rows, {tile} in {self.stages} stages"


class Many(NamedTuple):
    """A config of Hopper's kernel for many rows: a tile's rows, and the blocks that share its K."""

    rows: int
    splits: int = 1

    def microseconds(self, launch: Launch) -> float:
        waves = math.ceil(launch.likely_tiles(self.rows, _MANY_COLUMNS) / PROCESSORS)
        stages = block_count(launch.k, _STAGE_DEPTH * self.splits)
        epilogue = self.rows / 128 * (1 if self.splits == 1 else 3)
        return waves * (stages * _STAGE_MICROSECONDS[self.rows] + epilogue)

    def __str__(self) -> str:
        shared = f" by {self.splits} blocks" if self.splits > 1 else ""
        return f"our kernel for many rows, tiles of {self.rows}×{_MANY_COLUMNS}{shared}"


Tiling = Few | Many


def tiling_of(config: Config) -> Tiling:
    fields = {name: value for name, value in config.items() if name != "routine"}
    return Few(**fields) if "steps" in fields else Many(**fields)


def is_hopper(card: Card | None) -> bool:
    return card is not None and card.capability == (9, 0)


def configs_for(launch: Launch, card: Card | None, keeps_order: bool = False) -> list[Config]:
    """Lists the tilings that are worth timing, best guess first. Raises UnsupportedError."""
    if max(launch.m, launch.k, launch.most_tiles(8, 16)) > _MOST_INDEX or launch.n > _MOST_COLUMNS:
        raise UnsupportedError("our kernel's dimensions are limited to 32 bits")
    few = _few_tilings(launch, _MOST_SHARED_BYTES if is_hopper(card) else _PORTABLE_SHARED_BYTES)
    has_many = is_hopper(card) and not launch.is_flipped
    many = _many_tilings(launch, keeps_order) if has_many else []
    if keeps_order and (not many or launch.needs_range):
        raise UnsupportedError("only the kernel for many rows sums in one order")
    rivals = [] if launch.needs_range else many[:1]
    is_few = launch.rows_per_matrix <= MOST_FEW_ROWS and not keeps_order
    tilings = [*few, *rivals] if is_few else many or few
    return [{"routine": KERNEL, **each._asdict()} for each in dict.fromkeys(tilings)]


def _few_tilings(launch: Launch, most_bytes: int) -> list[Tiling]:
    # Groups differ in size, and a group that overruns its tile reads its weights again.
    wanted_rows = launch.m if launch.all_groups is None else max(1.6 * launch.rows_per_matrix, 8)
    rows = min(2 ** math.ceil(math.log2(wanted_rows)), MOST_FEW_ROWS)
    all_steps = block_count(launch.k * launch.bits, _STEP_BITS)

    # Each block reads all of x, so a tile is wider where its rows would outweigh its codes.
    is_x_heavy = rows * 16 > 32 * launch.bits

    def tiling(columns: int) -> Few:
        """Gives a block more warps where there are fewer tiles, to keep enough copies under way."""
        own = min(columns, 32)
        warps = launch.likely_tiles(rows, columns) * columns / own / PROCESSORS
        steps = 8 if warps < 2.8 and not (is_x_heavy and columns > 16) else 4
        # Blocks that share a multiprocessor hide each other's waits, so each needs fewer stages.
        first = (4, 2) if warps > 3 and launch.bits == 4 else (steps, 3)
        if all_steps < steps or launch.all_groups is not None:
            first = 2, 4
        tilings = (Few(rows, columns, own, *each) for each in (first, (4, 3), (2, 3), (2, 2)))
        return next(each for each in tilings if each.shared_bytes(launch) <= most_bytes)

    least_tiles = {64: PROCESSORS, 32: PROCESSORS / 2} if is_x_heavy else {32: 2 * PROCESSORS}
    widths = [64, 32] if launch.is_flipped else [32, 64, 16]
    best = next((n for n, least in least_tiles.items() if launch.likely_tiles(rows, n) >= least), 0)
    # A flipped weight is read along N, in runs as long as the tile is wide.
    if launch.is_flipped:
        best = next((n for n in (128, 64) if launch.likely_tiles(rows, n) >= 0.75 * PROCESSORS), 32)
    return [tiling(columns) for columns in (best or 16, *widths)]


def _many_tilings(launch: Launch, keeps_order: bool) -> list[Tiling]:
    stages = block_count(launch.k, _STAGE_DEPTH)

    def fits(tiling: Many) -> bool:
        """Clusters leave some multiprocessors unused, and all of them should run at once."""
        blocks = launch.most_tiles(tiling.rows, _MANY_COLUMNS) * tiling.splits
        is_possible = not keeps_order and launch.all_groups is None and tiling.splits <= stages
        return tiling.splits == 1 or (is_possible and blocks <= _CLUSTERED_BLOCKS[tiling.splits])

    tilings = (
        Many(rows, splits) for rows in _STAGE_MICROSECONDS for splits in (1, *_CLUSTERED_BLOCKS)
    )
    return [*sorted(filter(fits, tilings), key=lambda each: each.microseconds(launch))[:4]]


def _within_f16(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes out of each row of scales the power of two that leaves its largest just under 256."""
    largest = abs(wide_scale(scale)).max(-1, keepdims=True)
    exponent = jnp.clip(jnp.frexp(largest)[1] - 8, -126, 126)
    factor = power_of_two(exponent)
    if scale.dtype == U8:
        return jnp.where(scale == 255, scale, jnp.maximum(scale - exponent, 0).astype(U8)), factor
    return (scale * power_of_two(-exponent)).astype(scale.dtype), factor


def call_kernel(
    launch: Launch,
    tiling: Few | Many,
    x: jax.Array,
    codes: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None = None,
    column_scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    sizes: jax.Array | None = None,
    offsets: jax.Array | None = None,
) -> jax.Array:
    """Gives `[batch, M, N]`. Each operand starts with one axis of items, or of their matrices."""
    k, n, bits = launch.padded_k, launch.n, launch.bits
    group, block_n = launch.group or k, launch.block_n or n

    def padded(array: Any, depth: int) -> Any:
        rest = (depth, array.shape[2]) if launch.is_flipped else (array.shape[1], depth)
        return padded_to(array, (len(array), *rest))

    if launch.rescales(tiling):
        scale, factor = _within_f16(scale)
        factor = spread(factor, (len(scale), n, 1), (1, block_n, 1))
        column_scale = factor if column_scale is None else factor * column_scale
    x = padded_to(x, (*x.shape[:-1], k))
    codes = padded(codes, k * bits // (8 * codes.dtype.itemsize))
    scale = padded(scale, block_count(k, group))
    zero_point = None if zero_point is None else padded(zero_point, block_count(k, group))
    steps = len(x) > 1, len(codes) > launch.groups, sizes is not None and len(sizes) > 1
    numbers = launch.batch, launch.m, *steps, launch.groups, launch.all_groups or 1
    result = Out((launch.batch, launch.m, n), launch.dtype, alignment=4)
    terms = (each if each is None else In(each, alignment=4) for each in (scale, zero_point))
    rest = *terms, column_scale, bias, result, sizes, offsets, *map(np.int32, numbers)
    defines = {
        "SCHEDULE": "Dense" if sizes is None else "RaggedRows",
        "N": n,
        "K": k,
        "GROUP": group,
        "BLOCK_N": block_n,
        "FLIPPED": launch.is_flipped,
        "IS_BF16": launch.x_dtype == BF16,
        "CODE": launch.code_dtype.name,
        "SCALE": launch.scale_dtype.name,
        "HAS_ZEROS": zero_point is not None,
        "HAS_COLUMN_SCALES": column_scale is not None,
        "HAS_BIAS": bias is not None,
        "ACTIVATION": (launch.activation or "identity").title(),
        "RESULT_BYTES": launch.dtype.itemsize,
        "RESULT_IS_BF16": launch.dtype == BF16,
        "CLUSTER_ROWS": tiling.rows,
    }
    if isinstance(tiling, Few):
        tiles = launch.most_tiles(tiling.rows, tiling.columns)
        blocks, shared_bytes = tiling.blocks_per_processor(launch), tiling.shared_bytes(launch)
        is_one_strip = sizes is None and launch.batch == 1 and launch.m <= tiling.rows
        return FEW_ROWS.launch(
            *(In(each, alignment=_LOAD_BYTES) for each in (x, codes)),
            *rest,
            grid=tiles if sizes is None else (MULTIPROCESSORS * blocks).at_most(tiles),
            block=32 * tiling.warps,
            shared_bytes=shared_bytes,
            defines=defines
            | {
                "SCHEDULE": "OneStrip" if is_one_strip else defines["SCHEDULE"],
                "CLUSTER_COLUMNS": tiling.columns,
                "WARP_COLUMNS": tiling.warp_columns,
                "STEPS": tiling.steps,
                "STAGES": tiling.stages,
                "BLOCKS": blocks,
                "SHARED_BYTES": shared_bytes,
            },
        )[0]
    column_bytes = _STAGE_DEPTH * bits // 8
    stage_bytes = tiling.rows * _STAGE_DEPTH * 2 + _MANY_COLUMNS * column_bytes
    stages = min((_MOST_SHARED_BYTES - _BARRIER_BYTES) // stage_bytes, _MOST_STAGES)
    tiles = launch.most_tiles(tiling.rows, _MANY_COLUMNS)
    shared_bytes = stages * stage_bytes + _BARRIER_BYTES
    return MANY_ROWS.launch(
        TensorMap(x, (1, tiling.rows, _STAGE_DEPTH), 128),
        TensorMap(codes, (1, _MANY_COLUMNS, column_bytes // codes.dtype.itemsize), column_bytes),
        *rest,
        grid=tiles * tiling.splits if tiling.splits > 1 else MULTIPROCESSORS.at_most(tiles),
        block=384,
        cluster=tiling.splits,
        shared_bytes=shared_bytes,
        defines=defines
        | {
            "CLUSTER_COLUMNS": _MANY_COLUMNS,
            "TILE_N": tiling.rows,
            "STAGES": stages,
            "SPLITS": tiling.splits,
            "SHARED_BYTES": shared_bytes,
        },
    )[0]
