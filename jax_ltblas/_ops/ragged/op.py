"""The two ragged products as `Op`s. Each one's transposes are the other, or itself.

Ragged rows give `y[m] = x[m] @ w[g]` for each row m of group g. Ragged sums give `w[g]`, the sum
over those rows of the outer product of `x[m]` and `y[m]`. Their operands are two arrays, the int32
sizes, and any int32 offset. All have the same batch axes, but one of length one is shared.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._autotune.candidates import Verdict, XlaRole
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import INTEGER_DEVIATION, TOLERANCES, Operand, Samples
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BF16, F32, I32, allowing, scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.options import Options
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._op.derivatives import Jvp
from jax_ltblas._op.op import Batched, Op, takes_reference
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import PartialSum, ShardingRule
from jax_ltblas._ops.gemm_kernel import (
    GEMM,
    PRESETS,
    Gemm,
    Schedule,
    Tiling,
    call_gemm,
    check_precision,
    configs_for,
)
from jax_ltblas._ops.matmul.product import DEFAULT
from jax_ltblas._ops.ragged.reference import Ragged, reference_rows, reference_sums
from jax_ltblas._runtime.target import Target

# The sizes of sample groups have this deviation, in natural logarithms.
_SIZE_DEVIATION = 0.35


class RaggedProblem(NamedTuple):
    is_sums: bool
    ragged: Ragged
    operands: tuple[jax.ShapeDtypeStruct, ...]
    # This says whether the weights' memory has their last two axes the other way round.
    is_flipped: bool = False

    @property
    def batch_shapes(self) -> list[tuple[int, ...]]:
        return [x.shape[: self.operands[0].ndim - 2] for x in self.operands]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return lax.broadcast_shapes(*self.batch_shapes)

    @property
    def mnk(self) -> tuple[int, int, int]:
        """Gives the rows, and the lengths of y's and of x's."""
        x, other = self.operands[:2]
        return x.shape[-2], other.shape[-2 if self.ragged.transposed else -1], x.shape[-1]

    @property
    def gemm(self) -> Gemm:
        (m, n, k), (x, _, sizes, *_) = self.mnk, self.operands
        schedule: Schedule = "RaggedSums" if self.is_sums else "RaggedRows"
        extents = (k, n, m) if self.is_sums else (m, n, k)
        along_k = not self.is_sums, self.ragged.transposed != self.is_flipped
        types, groups = (x.dtype, self.ragged.dtype), (self.ragged.groups, sizes.shape[-1])
        return Gemm(schedule, math.prod(self.batch_shape), *extents, *along_k, *types, *groups)

    @property
    def is_empty(self) -> bool:
        return self.ragged.groups == 0 or any(0 in x.shape for x in self.operands)

    @property
    def key(self) -> str:
        """Gives text such as `float16[m,k] @ float16[g,k,n] -> float16; b=1 m=8 n=8 k=8 g=2`."""
        (m, n, k), gemm = self.mnk, self.gemm
        sizes = f"b={gemm.batch} m={m} n={n} k={k} g={gemm.groups}"
        return "; ".join([self._types, sizes, *self._notes])

    def __str__(self) -> str:
        gemm, kind = self.gemm, "sums" if self.is_sums else "rows"
        what = f"{sizes_text(gemm.batch, *self.mnk)} ragged {kind} in {gemm.groups} groups"
        return ", ".join([what, self._types, *self._notes])

    @property
    def _types(self) -> str:
        axes = "m,n" if self.is_sums else "g,n,k" if self.gemm.b_along_k else "g,k,n"
        lhs, rhs, *_ = self.operands
        return f"{lhs.dtype}[m,k] @ {rhs.dtype}[{axes}] -> {self.ragged.dtype}"

    @property
    def _notes(self) -> list[str]:
        gemm, pairs = self.gemm, zip(("lhs", "rhs"), self.batch_shapes, strict=False)
        notes = [f"of {gemm.all_groups} groups"] if len(self.operands) > 3 else []
        return notes + [f"{name} shared" for name, shape in pairs if shape != self.batch_shape]


class _RaggedProduct(Op):
    kernel = GEMM
    factors = (0, 1)
    is_sums: bool

    def __call__(self, *operands: jax.Array, options: Options, **params: Any) -> list[jax.Array]:
        """Binds even for "xla", since JAX's own derivative of the loop grows with the groups."""
        if takes_reference(options._replace(implementation="auto"), *map(jax.typeof, operands)):
            return super().__call__(*operands, options=options, **params)
        return self.bind(*operands, options=options, **params)

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        (lhs, rhs, *grouping), (lhs_dot, rhs_dot, *_) = primals, tangents
        pairs = [
            each for each in ((lhs_dot, rhs), (lhs, rhs_dot)) if all(x is not None for x in each)
        ]
        parts = [self.bind(*pair, *grouping, **params)[0] for pair in pairs]
        return self.bind(*primals, **params), [functools.reduce(operator.add, parts)]

    def transpose(
        self, cotangents: Sequence[Any], *operands: Any, ragged: Ragged, options: Options
    ) -> list[jax.Array | None]:
        (cotangent,), (lhs, rhs, *grouping) = cotangents, operands
        results: list[jax.Array | None] = [None] * len(operands)
        if ad.is_undefined_primal(lhs) and ad.is_undefined_primal(rhs):
            raise TypeError("a ragged product is linear in one operand at a time; use jax.vjp")
        if isinstance(cotangent, ad.Zero):
            return results
        index = 0 if ad.is_undefined_primal(lhs) else 1
        aval, known = operands[index].aval, operands[1 - index]
        if known.dtype == aval.dtype == BF16 and ragged.precision in (DEFAULT, PRESETS[BF16]):
            # An f32 cotangent would keep the product off the kernel, and bf16 has its range.
            cotangent = cotangent.astype(BF16)
        shared = [a for a in range(grouping[0].ndim - 1) if aval.shape[a] != cotangent.shape[a]]
        needs_wide_sums = shared or cotangent.dtype != known.dtype
        dtype = (
            jnp.result_type(cotangent.dtype, scale_dtype(aval.dtype))
            if needs_wide_sums
            else aval.dtype
        )
        op, pair, transposed = self._backward(index, cotangent, known, ragged)
        backward = ragged._replace(dtype=dtype, transposed=transposed)
        with allowing(aval, cotangent):
            [value] = op.bind(*pair, *grouping, ragged=backward, options=options)
            value = value.sum(shared, keepdims=True) if shared else value
            results[index] = jax_internals.with_weak_type(value, aval.dtype, aval.weak_type)
        return results

    def _backward(
        self, index: int, cotangent: jax.Array, known: jax.Array, ragged: Ragged
    ) -> tuple[Op, tuple[jax.Array, jax.Array], bool]:
        """Gives the product for an operand's cotangent, its two arrays, and `transposed`."""
        raise NotImplementedError

    def batch(self, axis_data: Any, operands: Any, axes: Any, **params: Any) -> Batched:
        if all(axis is None for axis in axes):
            return self.bind(*operands, **params), [None]
        pairs = zip(operands, axes, strict=True)
        mapped = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return self.bind(*mapped, **params), [0]

    def problem(self, avals: Any, origins: Sequence[Origin], *, ragged: Ragged) -> RaggedProblem:
        rank = len(avals[1].shape)
        is_flipped = not self.is_sums and origins[1].order[-2:] == (rank - 1, rank - 2)
        operands = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
        return RaggedProblem(self.is_sums, ragged, operands, is_flipped)

    def sharding_rule(self, avals: Any, *, ragged: Ragged) -> ShardingRule:
        """Devices can split the batch, K and N. Each needs all the rows and all the groups."""
        rank = len(avals[0].shape) - 2
        batch_shape = lax.broadcast_shapes(*(aval.shape[:rank] for aval in avals))
        m, n, k, g, all_groups, first_spare = range(rank, rank + 6)
        weights = (g, n, k) if ragged.transposed else (g, k, n)
        other, result = ((m, n), weights) if self.is_sums else (weights, (m, n))
        operands = []
        for index, (aval, core) in enumerate(
            zip(avals, [(m, k), other, (all_groups,), ()], strict=False)
        ):
            # A shared axis has a factor of its own.
            spare = first_spare + index * rank
            batch = (a if aval.shape[a] == batch_shape[a] else spare + a for a in range(rank))
            operands.append((*batch, *core))
        results = [(*range(rank), *result)]
        whole = tuple({f for each in (*operands, *results) for f in each} - {*range(rank), n, k})
        portable = {"ragged": ragged._replace(precision=DEFAULT)}
        partial_sum = PartialSum(len(avals), {"ragged": ragged}, lambda total: [total], portable)
        params = {"ragged": ragged}
        is_whole = self.is_sums or ragged.keeps_order
        return ShardingRule(operands, results, params, None if is_whole else partial_sum, whole)

    def configs(self, problem: RaggedProblem, routine: str, target: Target) -> list[Config]:
        (lhs, rhs, *_), precision = problem.operands, problem.ragged.precision
        if lhs.dtype != rhs.dtype:
            raise UnsupportedError(f"our kernel has no product of {lhs.dtype} and {rhs.dtype}")
        configs = configs_for(problem.gemm)
        check_precision(precision, lhs.dtype)
        return configs

    def run(self, problem: RaggedProblem, config: Config, *operands: jax.Array) -> list[jax.Array]:
        (lhs, rhs, sizes, *offset), shape = operands, problem.batch_shape
        rank = len(shape)

        def flat(x: jax.Array, is_shared: bool) -> jax.Array:
            whole = x if is_shared else jnp.broadcast_to(x, shape + x.shape[rank:])
            return whole.reshape(-1, *x.shape[rank:])

        # XLA cancels this transpose against the one that made the weights.
        rhs = rhs.mT if problem.is_flipped else rhs
        are_shared = [math.prod(each) == 1 for each in problem.batch_shapes]
        a, b = flat(lhs, are_shared[0]), flat(rhs, are_shared[1])
        [result] = call_gemm(
            problem.gemm,
            Tiling.of(config),
            a,
            b.reshape(-1, *b.shape[-2:]),
            sizes=flat(sizes, all(are_shared[2:])),
            offsets=flat(offset[0], all(are_shared[2:])) if offset else None,
        )
        groups = [problem.ragged.groups] if self.is_sums else []
        return [result.reshape(*shape, *groups, *result.shape[1:])]

    def describe(self, problem: RaggedProblem, config: Config) -> str:
        pairs = zip(("lhs", "rhs"), problem.gemm.padded_operands, strict=True)
        notes = (f"{name} padded" for name, is_padded in pairs if is_padded)
        return ", ".join([str(Tiling.of(config)), *notes])

    def direct_arrays(self, problem: RaggedProblem, config: Config) -> frozenset[int]:
        unpadded = (i for i, is_padded in enumerate(problem.gemm.padded_operands) if not is_padded)
        return frozenset({*unpadded, len(problem.operands)})

    def xla_role(self, problem: RaggedProblem) -> XlaRole:
        return XlaRole.AUTOTUNED

    def beats_xla(self, problem: RaggedProblem, config: Config, target: Target) -> Verdict:
        return Verdict(True, "XLA has no product that reads each group's rows where they lie")

    def sample_inputs(self, problem: RaggedProblem) -> Samples:
        (lhs, rhs, sizes, *offset), (m, _, k) = problem.operands, problem.mnk
        # These deviations keep results near one.
        depth = max(m / sizes.shape[-1], 1) if self.is_sums else k
        stored = jax.ShapeDtypeStruct((*rhs.shape[:-2], *rhs.shape[:-3:-1]), rhs.dtype)
        rhs = stored if problem.is_flipped else rhs
        operands = [
            Operand(lhs.shape, lhs.dtype),
            Operand(rhs.shape, rhs.dtype, depth**-0.5),
            Operand(sizes.shape, I32, derive=lambda noise, *_: uneven_sizes(noise, m)),
            *(Operand(each.shape, I32, derive=lambda x, *_: x * 0) for each in offset),
        ]
        ragged = problem.ragged._replace(transposed=problem.gemm.b_along_k)
        plain = RaggedProblem(self.is_sums, ragged, (lhs, rhs, sizes, *offset))
        tolerance = TOLERANCES[ragged.dtype] * (max(depth / 1024, 1) if ragged.dtype == F32 else 1)
        return Samples(plain, operands, tolerance, functools.partial(self.reference, ragged=ragged))


class RaggedRows(_RaggedProduct):
    name = "ragged_rows"
    is_sums = False

    def reference(self, *operands: jax.Array, ragged: Ragged) -> list[jax.Array]:
        return [reference_rows(*operands, ragged=ragged)]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        """Undoes the transpose in `ragged_dot(x, w.mT, sizes)`, so that w's gradient needs none."""
        (lhs, rhs, *grouping), (lhs_dot, rhs_dot, *_), ragged = primals, tangents, params["ragged"]
        if (source := jax_internals.before_swap(rhs)) is not None:
            rhs, rhs_dot = source, None if rhs_dot is None else rhs_dot.mT
            params["ragged"] = ragged._replace(transposed=not ragged.transposed)
        return super().jvp([lhs, rhs, *grouping], [lhs_dot, rhs_dot], **params)

    def _backward(
        self, index: int, cotangent: jax.Array, known: jax.Array, ragged: Ragged
    ) -> tuple[Op, tuple[jax.Array, jax.Array], bool]:
        if index == 0:
            return RAGGED_ROWS, (cotangent, known), not ragged.transposed
        return RAGGED_SUMS, (cotangent, known) if ragged.transposed else (known, cotangent), False


class RaggedSums(_RaggedProduct):
    name = "ragged_sums"
    is_sums = True

    def reference(self, *operands: jax.Array, ragged: Ragged) -> list[jax.Array]:
        return [reference_sums(*operands, ragged=ragged)]

    def _backward(
        self, index: int, cotangent: jax.Array, known: jax.Array, ragged: Ragged
    ) -> tuple[Op, tuple[jax.Array, jax.Array], bool]:
        return RAGGED_ROWS, (known, cotangent), index == 0


RAGGED_ROWS, RAGGED_SUMS = RaggedRows(), RaggedSums()


def uneven_sizes(noise: jax.Array, rows: int) -> jax.Array:
    """Turns a sample's random integers into sizes that sum to `rows`, as a router's would."""
    ends = jnp.cumsum(jnp.exp(noise.astype(F32) * (_SIZE_DEVIATION / INTEGER_DEVIATION)), -1)
    ends = jnp.round(ends / ends[..., -1:] * rows).astype(I32)
    return jnp.diff(ends, prepend=0)
