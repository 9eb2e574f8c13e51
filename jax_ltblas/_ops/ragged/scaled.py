"""Ragged products of two 8-bit operands, which both lie along the sum.

The operands are `(a, b, a's scale, b's scale, sizes, [offset])`, and each scale has its operand's
rank. Ragged rows take `a[M, K]` and `b[G, N, K]`. Ragged sums take `a[M, K]` and `b[N, K]`, whose
groups along K are multiples of 128, and give `[G, M, N]`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import Blocked, block_counts, extents_of
from jax_ltblas._autotune.candidates import Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import INTEGER_DEVIATION, Operand, Samples
from jax_ltblas._core.dtypes import BF16, F32, I32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._op.fused import Fused
from jax_ltblas._op.origins import Origin
from jax_ltblas._ops import gemm_kernel
from jax_ltblas._ops.gemm_kernel import GEMM, SCALED_DEPTH, Gemm, Scaling, Tiling
from jax_ltblas._ops.matmul.tuning import FP8_TOLERANCE
from jax_ltblas._ops.ragged.op import RAGGED_ROWS, RAGGED_SUMS, uneven_sizes
from jax_ltblas._ops.ragged.reference import Ragged
from jax_ltblas._runtime.target import Target


def scaling_of(x: Blocked) -> Scaling:
    """Describes matrices `[..., lines, terms]`."""
    return Scaling(x.values.dtype, *x.extents[-2:])


def full_scale(x: Blocked) -> jax.Array:
    """Gives the scale with the values' rank, and one for each matrix at least."""
    scale = x.scale.reshape(block_counts(x.values.shape, x.extents))
    return jnp.broadcast_to(scale, (*x.values.shape[:-2], *scale.shape[-2:]))


def blocked(values: jax.Array, scale: jax.Array, scaling: Scaling) -> Blocked:
    """Undoes the two functions above."""
    extents = extents_of((scaling.lines, scaling.terms), values.ndim)
    shared = [axis for axis, extent in enumerate(extents) if extent is None]
    return Blocked(values, jnp.squeeze(scale, shared), extents)


def sample_operands(values: Any, scale: Any, depth: float) -> tuple[Operand, Operand]:
    """Describes one operand, with a scale that keeps results near one."""
    size = depth**-0.25 / INTEGER_DEVIATION
    return (
        Operand(values.shape, values.dtype, INTEGER_DEVIATION),
        Operand(scale.shape, F32, size / 5, size),
    )


class GroupedProblem(NamedTuple):
    gemm: Gemm
    ragged: Ragged
    operands: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def is_empty(self) -> bool:
        return self.gemm.groups == 0 or any(0 in x.shape for x in self.operands)

    @property
    def key(self) -> str:
        """Gives text such as `int8/1xall @ int8/1xall -> float16; m=8 n=8 k=16 g=2 of 2`."""
        gemm = self.gemm
        return (
            f"{self._types}; m={gemm.m} n={gemm.n} k={gemm.k} g={gemm.groups} of {gemm.all_groups}"
        )

    def __str__(self) -> str:
        gemm, kind = self.gemm, "sums" if self.gemm.schedule == "RaggedSums" else "rows"
        sizes = sizes_text(1, gemm.m, gemm.n, gemm.k)
        return f"{sizes} ragged {kind} in {gemm.groups} groups, {self._types}"

    @property
    def _types(self) -> str:
        return f"{' @ '.join(map(str, self.gemm.scalings or ()))} -> {self.gemm.dtype}"


class _Grouped(Fused):
    kernel = GEMM
    is_sums: bool

    def on(self, ragged: Ragged, options: Options, a: Blocked, b: Blocked, *grouping: Any) -> Any:
        operands = a.values, b.values, full_scale(a), full_scale(b), *grouping
        scalings = scaling_of(a), scaling_of(b)
        return self(*operands, ragged=ragged, scalings=scalings, options=options)[0]

    def reference(
        self, *operands: jax.Array, ragged: Ragged, scalings: Any, options: Options | None = None
    ) -> list[jax.Array]:
        # f16 would not hold the operands' range.
        dtype = BF16 if ragged.dtype == BF16 else F32
        a, b = (x.dequantized(dtype) for x in map(blocked, operands[:2], operands[2:4], scalings))
        wide = ragged._replace(dtype=dtype, transposed=not self.is_sums)
        op, pair = (RAGGED_SUMS, (a.T, b.T)) if self.is_sums else (RAGGED_ROWS, (a, b))
        if options is None:
            [result] = op.reference(*pair, *operands[4:], ragged=wide)
        else:
            [result] = op(*pair, *operands[4:], ragged=wide, options=options.for_other_operations)
        return [result.astype(ragged.dtype)]

    def problem(
        self, avals: Any, origins: Sequence[Origin], *, ragged: Ragged, scalings: Any
    ) -> GroupedProblem:
        (m, k), n = avals[0].shape, avals[1].shape[-2]
        gemm = Gemm(
            "RaggedSums" if self.is_sums else "RaggedRows",
            *(1, m, n, k, True, True, avals[0].dtype, ragged.dtype),
            *(ragged.groups, avals[4].shape[0]),
            scalings=scalings,
        )
        operands = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
        return GroupedProblem(gemm, ragged, operands)

    def configs(self, problem: GroupedProblem, routine: str, target: Target) -> list[Config]:
        return gemm_kernel.configs_for(problem.gemm)

    def run(self, problem: GroupedProblem, config: Config, *operands: Any) -> list[jax.Array]:
        a, b, *scales = (x.reshape(-1, *x.shape[-2:]) for x in operands[:4])
        sizes, *offset = (x[None] for x in operands[4:])
        grouping = {"sizes": sizes, "offsets": offset[0] if offset else None}
        [y] = gemm_kernel.call_gemm(
            problem.gemm, Tiling.of(config), a, b, scales=scales, **grouping
        )
        return [y if self.is_sums else y[0]]

    def describe(self, problem: GroupedProblem, config: Config) -> str:
        return str(Tiling.of(config))

    def direct_arrays(self, problem: GroupedProblem, config: Config) -> frozenset[int]:
        unpadded = () if any(problem.gemm.padded_operands) else (0, 1)
        return frozenset({*unpadded, len(problem.operands)})

    def beats_xla(self, problem: GroupedProblem, config: Config, target: Target) -> Verdict:
        return Verdict(True, "otherwise both operands would be widened first")

    def sample_inputs(self, problem: GroupedProblem) -> Samples:
        gemm, (*arrays, sizes) = problem.gemm, problem.operands[:5]
        depth = max(gemm.k / gemm.groups, 1) if self.is_sums else gemm.k
        (a, a_scale), (b, b_scale) = (
            sample_operands(arrays[i], arrays[i + 2], depth) for i in (0, 1)
        )

        def drawn_sizes(noise: jax.Array, *_: jax.Array) -> jax.Array:
            if self.is_sums:
                return uneven_sizes(noise, gemm.k // SCALED_DEPTH) * SCALED_DEPTH
            return uneven_sizes(noise, gemm.m)

        operands = [a, b, a_scale, b_scale, Operand(sizes.shape, I32, derive=drawn_sizes)]
        operands += [Operand((), I32, derive=lambda x, *_: x * 0) for _ in problem.operands[5:]]
        reference = functools.partial(self.reference, ragged=problem.ragged, scalings=gemm.scalings)
        return Samples(problem, operands, FP8_TOLERANCE, reference)


class ScaledRows(_Grouped):
    name = "scaled_ragged_rows"
    is_sums = False


class ScaledSums(_Grouped):
    name = "scaled_ragged_sums"
    is_sums = True


SCALED_ROWS, SCALED_SUMS = ScaledRows(), ScaledSums()


def kernel_takes(a: Blocked, b: Blocked, dtype: np.dtype) -> bool:
    """Says whether the types and blocks of ragged rows suit the tensor cores."""
    (m, k), scalings = a.values.shape, (scaling_of(a), scaling_of(b))
    try:
        Gemm(
            "Dense",
            1,
            m,
            b.values.shape[1],
            k,
            True,
            True,
            a.values.dtype,
            dtype,
            scalings=scalings,
        ).check()
    except UnsupportedError:
        return False
    return True
