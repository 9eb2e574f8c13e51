"""The product of two quantised operands as an `Op`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._arrays import blocks
from jax_ltblas._arrays.blocks import Blocked, Extents, scale_shape
from jax_ltblas._autotune.candidates import (
    KERNEL,
    Candidate,
    Computation,
    Measurement,
    StaleError,
    Verdict,
    XlaRole,
)
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import (
    HardCase,
    Operand,
    OperandSet,
    Samples,
)
from jax_ltblas._autotune.timing import Budget
from jax_ltblas._core.dtypes import F32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.op import Batched, Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import PartialSum, ShardingRule
from jax_ltblas._ops.gemm_kernel import GEMM, Tiling
from jax_ltblas._ops.matmul.checkpoints import split_under_checkpoint
from jax_ltblas._ops.matmul.configs import algorithm_in
from jax_ltblas._ops.matmul.cublaslt import (
    Algorithm,
    AlgorithmFields,
    find_algorithm,
    restore_algorithm,
)
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.product import DEFAULT, Labels, Product, Terms, apply_epilogue
from jax_ltblas._ops.matmul.transformations import Binder, spread_term
from jax_ltblas._ops.matmul.tuning import FP8_TOLERANCE, WHOLE_BLOCKS, Shortlister, last_term_alone
from jax_ltblas._ops.scaled import kernel
from jax_ltblas._ops.scaled.arrangement import Arrangement, arrangements_for, execute
from jax_ltblas._ops.scaled.heuristics import fills_card, judge, time_around_call
from jax_ltblas._ops.scaled.problem import (
    BothExtents,
    ScaledProblem,
    reference_scaled_product,
    unfused,
)
from jax_ltblas._runtime.gpu import cuda_major_version, require_fp8
from jax_ltblas._runtime.libraries import load_cublaslt
from jax_ltblas._runtime.target import Target

# cuBLASLt's manual requires these for any scale finer than one a matrix.
_FINE_SCALE_CAPABILITY, _FINE_SCALE_VERSION = (9, 0), 12_09_00
_FINE_SCALES_NEED = "cuBLASLt's row and block scales need"

_B, _M, _N, _K = range(4)
# Sample values of this deviation are well inside the range of either FP8 type.
_DEVIATION = 32


def config_of(arrangement: Arrangement, fields: AlgorithmFields | None) -> Config:
    algorithm = {"algorithm": fields.without_defaults()} if fields else {}
    return {**arrangement.config, **algorithm}


def arrangement_in(config: Config, problem: ScaledProblem) -> Arrangement:
    own = {name: value for name, value in config.items() if name != "algorithm"}
    for arrangement in arrangements_for(problem):
        if arrangement.config == own:
            return arrangement
    raise StaleError("its settings name no way to run this problem")


def on_library(arrangement: Arrangement, algorithm: Algorithm, how: str) -> Candidate:
    return Candidate(
        "ffi",
        config_of(arrangement, algorithm.fields),
        f"{arrangement}; {how}",
        functools.partial(execute, arrangement, algorithm),
        arrangement.direct_arrays,
    )


class ScaledMatmul(Op):
    name = "scaled_matmul"
    primitive_name = "ltblas_scaled_product"
    routines: tuple[str, ...] = ("cublaslt", KERNEL)
    kernel = GEMM
    factors = (0, 1)

    checkpoint = staticmethod(split_under_checkpoint)

    def reference(
        self, *operands: jax.Array, product: Product, extents: BothExtents
    ) -> list[jax.Array]:
        return reference_scaled_product(*operands, product=product, extents=extents)

    def on(
        self, product: Product, options: Options, lhs: Blocked, rhs: Blocked, *bias: jax.Array
    ) -> jax.Array:
        operands = lhs.values, rhs.values, lhs.scale, rhs.scale, *bias
        extents = lhs.extents, rhs.extents
        return self(*operands, product=product, extents=extents, options=options)[0]

    def jvp(
        self,
        primals: Sequence[jax.Array],
        dots: Sequence[Any],
        *,
        product: Product,
        extents: BothExtents,
        options: Options,
    ) -> Jvp:
        """Differentiates by dense products, since tangents are not quantised."""
        lhs, rhs = map(Blocked, primals[:2], primals[2:4], extents)
        before = self.on(product.replace(activation=None), options, lhs, rhs, *primals[4:])
        dense = Binder(MATMUL, options.for_other_operations)
        parts = [
            spread_term(dense, dot, product.terms.bias, product, before)
            for dot in dots[4:]
            if dot is not None
        ]
        if (lhs_dot := _dense_tangent(lhs, dots[0], dots[2])) is not None:
            parts += dense(unfused(product), lhs_dot, rhs.dequantized())
        if (rhs_dot := _dense_tangent(rhs, dots[1], dots[3])) is not None:
            parts += dense(unfused(product), lhs.dequantized(), rhs_dot)
        dot = functools.reduce(operator.add, (part.astype(product.dtype) for part in parts))
        activate = functools.partial(apply_epilogue, product=product.replace(terms=Terms()))
        return jax.jvp(activate, [before], [dot])

    def batch(
        self,
        axis_data: Any,
        operands: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        product: Product,
        extents: BothExtents,
        options: Options,
    ) -> Batched:
        label = 1 + max(product.lhs + product.rhs, default=0)

        def mapped(side: int, labels: Labels, extents: Extents) -> tuple[Blocked, Labels]:
            (values, values_axis), (scale, scale_axis) = (
                (operands[i], axes[i]) for i in (side, side + 2)
            )
            if values_axis is None and scale_axis is None:
                return Blocked(values, scale, extents), labels
            if values_axis is None:
                values, values_axis = jax.lax.broadcast(values, [axis_data.size]), 0
            scale = scale if scale_axis is None else jnp.moveaxis(scale, scale_axis, 0)
            extents = (None if scale_axis is None else 1, *extents)
            return Blocked(jnp.moveaxis(values, values_axis, 0), scale, extents), (label, *labels)

        (lhs, lhs_labels), (rhs, rhs_labels) = map(
            mapped, (0, 1), (product.lhs, product.rhs), extents
        )
        axis = 0 if label in lhs_labels + rhs_labels else None
        out = product.out if axis is None else (label, *product.out)
        batched = product.replace(lhs=lhs_labels, rhs=rhs_labels, out=out)
        if all(bias_axis is None for bias_axis in axes[4:]):
            return [self.on(batched, options, lhs, rhs, *operands[4:])], [axis]
        value = self.on(batched.without_epilogue(), options, lhs, rhs)
        epilogue = functools.partial(apply_epilogue, product=product)
        return jax.vmap(epilogue, (axis, axes[4]))(value, operands[4]), [0]

    def problem(
        self,
        avals: Sequence[Any],
        origins: Sequence[Origin],
        *,
        product: Product,
        extents: BothExtents,
    ) -> ScaledProblem:
        return ScaledProblem.of(product, extents, avals, [origin.order for origin in origins[:2]])

    def for_mesh(
        self, bind: Computation, avals: Sequence[Any], *, product: Product, extents: BothExtents
    ) -> Computation | None:
        """Gives blocks axes of their own, so that each axis of a scale is one of its values'."""
        inner: dict[int, int] = {}
        for label, extent in zip(product.lhs + product.rhs, extents[0] + extents[1], strict=True):
            if extent and extent > 1:
                inner[label] = math.gcd(extent, inner.get(label, 0))
        if not inner:
            return None

        def restated(*operands: jax.Array) -> list[jax.Array]:
            lhs, rhs = map(Blocked, operands[:2], operands[2:4], extents)
            lhs, rhs = _split(lhs, by_axis(product.lhs)), _split(rhs, by_axis(product.rhs))
            bias = [blocks.split_into_blocks(x, by_axis(product.terms.bias)) for x in operands[4:]]
            (result,) = bind(
                *(lhs.values, rhs.values, lhs.scale, rhs.scale, *bias),
                product=product.with_inner_labels(inner),
                extents=(lhs.extents, rhs.extents),
            )
            sizes = dict(
                zip(product.lhs + product.rhs, avals[0].shape + avals[1].shape, strict=True)
            )
            shape = tuple(sizes[label] for label in product.out)
            merged = result.reshape(blocks.in_whole_blocks(shape, by_axis(product.out)))
            return [blocks.cut_to(merged, shape)]

        def by_axis(labels: Labels) -> dict[int, int]:
            return {axis: inner[label] for axis, label in enumerate(labels) if label in inner}

        return restated

    def sharding_rule(
        self, avals: Sequence[Any], *, product: Product, extents: BothExtents
    ) -> ShardingRule:
        values = product.lhs, product.rhs
        partial = {"product": product.without_epilogue(), "extents": extents}
        return ShardingRule(
            operands=[
                *values,
                *map(blocks.scaled_axes, values, extents),
                *product.terms.array_labels,
            ],
            results=[product.out],
            params={"product": product, "extents": extents},
            partial_sum=None
            if product.keeps_order
            else PartialSum(
                operand_count=4,
                params=partial,
                finish=functools.partial(apply_epilogue, product=product),
                portable_params=partial,
            ),
        )

    def configs(self, problem: ScaledProblem, routine: str, target: Target) -> list[Config]:
        """Lists cuBLASLt's configs without their algorithms, which `search` adds."""
        if routine == KERNEL:
            return kernel.configs_for(problem)
        arrangements = arrangements_for(problem)
        if target.gpu is not None and arrangements[0].has_fine_scales:
            library = load_cublaslt(cuda_major_version(target.gpu))
            if library.version < _FINE_SCALE_VERSION:
                raise UnsupportedError(f"{_FINE_SCALES_NEED} version 12.9, and this is {library}")
        if card := target.card:
            require_fp8(card)
            if arrangements[0].has_fine_scales and card.capability != _FINE_SCALE_CAPABILITY:
                raise UnsupportedError(
                    f"{_FINE_SCALES_NEED} compute capability 9.0, and the {card.name} has "
                    f"{card.dotted_capability}"
                )
        return [each.config for each in arrangements]

    def run(self, problem: ScaledProblem, config: Config, *operands: Any) -> list[jax.Array]:
        return kernel.execute(problem, Tiling.of(config), *operands)

    def describe(self, problem: ScaledProblem, config: Config) -> str:
        return f"{Tiling.of(config)}, with the scales fused"

    def direct_arrays(self, problem: ScaledProblem, config: Config) -> frozenset[int]:
        return kernel.direct_arrays(problem)

    def candidate(self, problem: ScaledProblem, config: Config, target: Target) -> Candidate:
        if self.routine_of(config) == KERNEL:
            return super().candidate(problem, config, target)
        arrangement = arrangement_in(config, problem)
        algorithm, how = restore_algorithm(arrangement.call, target.gpu, algorithm_in(config))
        return on_library(arrangement, algorithm, how)

    def search(
        self, problem: ScaledProblem, config: Config, target: Target, timed: bool
    ) -> Measurement:
        if self.routine_of(config) == KERNEL:
            return super().search(problem, config, target, timed)
        arrangement = arrangement_in(config, problem)
        if target.gpu is None and arrangement.has_fine_scales:
            # With these scales, what cuBLASLt fuses depends on its version, and none can be asked.
            arrangement = arrangements_for(problem)[-1]
        algorithm, how, microseconds = find_algorithm(arrangement.call, target.gpu, timed)
        return Measurement(on_library(arrangement, algorithm, how), microseconds)

    def library(self, problem: ScaledProblem, gpu: Any) -> str:
        library = load_cublaslt(cuda_major_version(gpu))
        return f"cuBLASLt {library.dotted_version}"

    def xla_role(self, problem: ScaledProblem) -> XlaRole:
        return XlaRole.AUTOTUNED

    def beats_xla(self, problem: ScaledProblem, config: Config, target: Target) -> Verdict | None:
        if self.routine_of(config) != KERNEL:
            return judge(arrangements_for(problem)[0])
        if not fills_card(problem):
            return None
        return Verdict(True, "our kernel applies the scales as its sums move into f32")

    def sample_inputs(self, problem: ScaledProblem) -> Samples:
        # This scale keeps results near one, where activations are not trivial.
        scale = problem.k**-0.25 / _DEVIATION
        labels, extents, values, scales = [], [], [], []
        for side, line, length in ((problem.lhs, _M, problem.m), (problem.rhs, _N, problem.n)):
            step = 1 if side.is_k_contiguous else -1
            shape = (problem.batch, *(length, problem.k)[::step])
            labels.append((_B, *(line, _K)[::step]))
            extents.append((1, *(side.lines, side.terms)[::step]))
            values.append(Operand(shape, side.dtype, _DEVIATION))
            scales.append(Operand(scale_shape(shape, extents[-1]), F32, scale / 5, scale))
        bias = [Operand((problem.n,), problem.dtype)] if problem.has_bias else []
        product = Product(
            *(labels[0], labels[1], (_B, _M, _N), problem.dtype, DEFAULT),
            terms=Terms(bias=(_N,) if problem.has_bias else None),
            activation=problem.activation,
        )
        flat = dataclasses.replace(problem, product=product, extents=(extents[0], extents[1]))
        return Samples(
            flat,
            [*values, *scales, *bias],
            FP8_TOLERANCE,
            functools.partial(reference_scaled_product, product=product, extents=flat.extents),
            functools.partial(_hard_cases, flat),
        )

    def shortlist(
        self,
        problem: ScaledProblem,
        routine: str,
        target: Target,
        seeds: Sequence[Config],
        seconds: float,
        budget: Budget,
    ) -> list[Candidate]:
        if routine == KERNEL:
            return super().shortlist(problem, routine, target, seeds, seconds, budget)
        shortlister = Shortlister(
            target.gpu,
            time_around_call=time_around_call,
            is_aligned=lambda _: True,
            config_of=config_of,
            arrangement_in=lambda config: arrangement_in(config, problem),
            restore=lambda config: self.candidate(problem, config, target),
            # With block scales, cuBLASLt accepts algorithms that give wrong results.
            explores=problem.has_one_scale_along_k,
        )
        return shortlister.shortlist(arrangements_for(problem), seeds, seconds, budget)


SCALED_MATMUL = ScaledMatmul()


def _hard_cases(problem: ScaledProblem, operands: OperandSet) -> list[HardCase]:
    def with_last_term_alone(lhs: jax.Array, rhs: jax.Array, *rest: jax.Array) -> HardCase:
        # Constant scales stay with their terms when K is reversed.
        scales = (jnp.full_like(scale, 1 / _DEVIATION) for scale in rest[:2])
        return last_term_alone(problem.product, lhs, rhs, *scales, *rest[2:])

    if problem.k < WHOLE_BLOCKS or problem.k % WHOLE_BLOCKS == 0:
        return []
    return [jax.jit(with_last_term_alone)(*operands)]


def _split(x: Blocked, inner: Mapping[int, int]) -> Blocked:
    """Splits axes into blocks. Each of `inner`'s extents divides x's, unless that is one."""
    scale, shape, by_element = x.scale, x.values.shape, {}
    for scale_axis, axis in enumerate(blocks.scaled_axes(range(len(shape)), x.extents)):
        if axis in inner and (extent := x.extents[axis] or 1) > 1:
            count = blocks.block_count(shape[axis], inner[axis])
            scale = blocks.repeated(scale, scale_axis, extent // inner[axis], count)
        elif axis in inner:
            by_element[scale_axis] = inner[axis]
    return Blocked(
        blocks.split_into_blocks(x.values, inner),
        blocks.split_into_blocks(scale, by_element),
        blocks.split_extents(x.extents, inner),
    )


def _dense_tangent(x: Blocked, *dots: Any) -> jax.Array | None:
    if all(dot is None for dot in dots):
        return None

    def dequantized(values: jax.Array, scale: jax.Array) -> list[jax.Array]:
        return [Blocked(values, scale, x.extents).dequantized()]

    return jvp_of_reference(dequantized, [x.values, x.scale], dots)[1][0]
