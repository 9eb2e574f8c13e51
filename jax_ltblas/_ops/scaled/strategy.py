"""The ways to put a product of quantised operands on cuBLASLt."""

import dataclasses

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._core.dtypes import E5M2, F32, FP8
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._ops.matmul.call import MatmulCall, MatrixLayout
from jax_ltblas._ops.matmul.candidates import MAX_EXTENT
from jax_ltblas._ops.matmul.padding import FP8_MULTIPLE
from jax_ltblas._ops.scaled.problem import Problem, Side
from jax_ltblas._table.entry import Settings

BLOCK = 128
# Scales are read in vectors of this many.
SCALE_MULTIPLE = 4
# cuBLASLt's modes, each with how many lines and terms share a scale.
GRAINS = {
    "matrix": (None, None),
    "line": (1, None),
    "vector128": (1, BLOCK),
    "block128": (BLOCK, BLOCK),
}


@dataclasses.dataclass(frozen=True)
class Strategy:
    problem: Problem
    # Of lhs and rhs. A coarser scale is repeated to fit.
    modes: tuple[str, str]
    # After padding with zeros.
    m: int
    n: int
    k: int
    # How many of the problem's epilogue steps the library takes. XLA does the rest.
    fused_steps: int
    # Whether the library writes bare sums in f32, and XLA applies the scales.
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
        """Row-major memory is the column-major transpose, so rhs is A."""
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
    def settings(self) -> Settings:
        """As a tuning table holds it, beside the algorithm. What is left out is nothing."""
        settings = {
            "padded": self.padding,
            "fused": self.problem.epilogue_steps[: self.fused_steps],
            "scales_after": self.scales_after,
        }
        return {name: value for name, value in settings.items() if value}

    def __str__(self) -> str:
        problem, steps = self.problem, ["scales"] * self.scales_after + self.problem.epilogue_steps
        sides = {"lhs": problem.lhs, "rhs": problem.rhs}
        notes = [f"{name} transposed" for name, side in sides.items() if not side.is_k_contiguous]
        notes += [f"{group.upper()} padded to {n}" for group, n in self.padding.items()]
        places = {"fused": steps[: self.fused_steps], "left to XLA": steps[self.fused_steps :]}
        notes += [f"{' and '.join(some)} {place}" for place, some in places.items() if some]
        return ", ".join(notes) or "no copies"


def strategies_for(problem: Problem) -> list[Strategy]:
    """From the best to the surest. Raises UnsupportedError if cuBLASLt has no such product."""
    modes = _modes(problem)
    n, k = round_up(problem.n, FP8_MULTIPLE), round_up(problem.k, FP8_MULTIPLE)
    least_m = problem.m if GRAINS[modes[0]][1] is None else round_up(problem.m, SCALE_MULTIPLE)
    heights = dict.fromkeys((least_m, round_up(problem.m, FP8_MULTIPLE)))
    if max(*heights, n, k, problem.batch) > MAX_EXTENT:
        raise UnsupportedError("cuBLASLt's dimensions are limited to 32 bits")
    # With an f32 result, the library takes its bias in bf16.
    deepest = 0 if problem.has_bias and problem.dtype == F32 else len(problem.epilogue_steps)
    fused = [
        Strategy(problem, modes, m, n, k, steps)
        for m in heights
        for steps in range(deepest, -1, -1)
    ]
    if modes == ("line", "line") and _leaves_card_idle(problem):
        return [Strategy(problem, ("matrix", "matrix"), least_m, n, k, 0, True), *fused]
    return fused


def _leaves_card_idle(problem: Problem) -> bool:
    """With row scales, cuBLASLt has only tiles of 128×128, and never splits K."""
    narrow, wide = sorted((problem.m, problem.n))
    return problem.batch == 1 and narrow <= 64 and wide <= 128 * 128 and problem.k >= 2048


def _modes(problem: Problem) -> tuple[str, str]:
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

    # It has square blocks on one side at most.
    if has_square_blocks(rhs):
        return "vector128", "block128"
    return "block128" if has_square_blocks(lhs) else "vector128", "vector128"
