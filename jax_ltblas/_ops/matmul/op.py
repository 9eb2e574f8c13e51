"""The dense product as an `Op`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import Precision

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._autotune.candidates import (
    KERNEL,
    REFERENCE,
    Candidate,
    Computation,
    Measurement,
    Verdict,
    XlaRole,
)
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Samples
from jax_ltblas._autotune.timing import Budget
from jax_ltblas._core.dtypes import E4M3, I8
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._op.op import Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import PartialSum, ShardingRule
from jax_ltblas._ops.gemm_kernel import GEMM, Tiling, configs_for
from jax_ltblas._ops.matmul import cublaslt, gemv, kernel, small, transformations
from jax_ltblas._ops.matmul.arrangement import Arrangement, aligned, direct_arrays, is_aligned
from jax_ltblas._ops.matmul.checkpoints import split_under_checkpoint
from jax_ltblas._ops.matmul.configs import (
    GEMV,
    algorithm_in,
    arrangement_in,
    arrangements_for,
    arrangements_to_tune,
    config_of,
    tightest,
)
from jax_ltblas._ops.matmul.cublaslt import (
    Algorithm,
    check_algorithm,
    find_algorithm,
    restore_algorithm,
)
from jax_ltblas._ops.matmul.execute import execute, execute_padded_on_xla
from jax_ltblas._ops.matmul.heuristics import (
    judge,
    judge_kernel,
    judge_silu,
    padding_pays,
    time_around_call,
    writes_odd_result,
)
from jax_ltblas._ops.matmul.problem import ProductProblem
from jax_ltblas._ops.matmul.product import Product, apply_epilogue
from jax_ltblas._ops.matmul.reference import reference_product
from jax_ltblas._ops.matmul.tuning import Shortlister, hard_cases_of, random_operands, tolerance_of
from jax_ltblas._runtime.gpu import (
    compute_capability,
    cuda_major_version,
    require_fp8,
    xla_checks_its_kernels,
)
from jax_ltblas._runtime.libraries import load_cublas, load_cublaslt
from jax_ltblas._runtime.target import Target

CUBLASLT = "cublaslt"

_TYPICAL_SIZE = 1024
# This suits the fast kernels of any type, and the pre-activation's leading dimension.
_MULTIPLE = 16


class Matmul(Op):
    name = "matmul"
    primitive_name = "ltblas_product"
    routines = (CUBLASLT, GEMV["routine"], KERNEL)
    stored_operands = factors = (0, 1)

    jvp = transformations.jvp
    transpose = transformations.transpose
    batch = transformations.batch
    dce = transformations.drop_unused_preactivation
    checkpoint = staticmethod(split_under_checkpoint)

    def reference(self, *operands: jax.Array, product: Product) -> list[jax.Array]:
        return reference_product(*operands, product=product)

    def reference_among(self, devices: int, options: Options, *, product: Product) -> Computation:
        return functools.partial(reference_product, product=product, devices=devices)

    def remark(self, *, product: Product) -> str:
        return product.remark

    def problem(
        self, avals: Sequence[Any], origins: Sequence[Origin], *, product: Product
    ) -> ProductProblem:
        addend = product.terms.filled(origins[2:]).addend
        return dataclasses.replace(
            ProductProblem.of(product, avals, [origin.order for origin in origins[:2]]),
            addend_must_survive=addend is not None and addend.belongs_to_caller,
            is_widened_fp8=_multiplies_widened_fp8(avals, origins),
        )

    def restated(
        self, avals: Sequence[Any], origins: Sequence[Origin], *, options: Options, product: Product
    ) -> Computation | None:
        """Raises the precision where XLA would sum widened FP8 operands in a short accumulator."""
        wants_long_sums = product.has_default_precision and not product.allows_fast_sums
        if not wants_long_sums or not _multiplies_widened_fp8(avals, origins):
            return None
        careful = product.replace(precision=(Precision.HIGH,) * 2)
        return functools.partial(self.primitive.bind, product=careful, options=options)

    def sharding_rule(self, avals: Sequence[Any], *, product: Product) -> ShardingRule:
        local = product.replace(out_sharding=None)
        unfused = local.without_epilogue()
        return ShardingRule(
            operands=[product.lhs, product.rhs, *product.terms.array_labels],
            results=[product.out] * (1 + product.keeps_preactivation),
            params={"product": local},
            partial_sum=None
            if product.keeps_order
            else PartialSum(
                operand_count=2,
                params={"product": unfused},
                finish=functools.partial(apply_epilogue, product=local),
                portable_params={"product": unfused.replace(precision=(Precision.DEFAULT,) * 2)},
            ),
            precedence=(1, 0) if product.rhs_first else (),
            # Only a device's shapes show whether it risks XLA's faulty int8 kernel.
            needs_own_shapes=avals[0].dtype == I8,
        )

    def ranked_routines(self, problem: ProductProblem) -> Sequence[str]:
        if gemv.is_preferred(problem):
            return GEMV["routine"], CUBLASLT, KERNEL
        if small.serves(problem):
            return KERNEL, CUBLASLT, GEMV["routine"]
        if writes_odd_result(problem):
            return KERNEL, CUBLASLT
        return self.routines if 1 in problem.mnk[:2] else (CUBLASLT, KERNEL)

    def configs(self, problem: ProductProblem, routine: str, target: Target) -> list[Config]:
        """Lists cuBLASLt's configs without their algorithms, which `search` adds."""
        if routine == KERNEL and small.serves(problem):
            small.SMALL_PRODUCT.check_target(target)
            return small.configs(problem)
        if routine == KERNEL:
            configs = configs_for(kernel.gemm_of(kernel.arrangement_for(problem)))
            GEMM.check_target(target)
            return configs
        if routine != CUBLASLT:
            gemv.arrangement_for(problem)
            return [GEMV]
        arrangements = arrangements_for(problem)
        if target.card and arrangements[0].arithmetic.input == E4M3:
            require_fp8(target.card)
        return [config_of(each) for each in arrangements]

    def candidate(self, problem: ProductProblem, config: Config, target: Target) -> Candidate:
        if self.routine_of(config) == KERNEL:
            return super().candidate(problem, config, target)
        if config == GEMV:
            return _on_gemv(problem, target.gpu)
        arrangement = arrangement_in(config, problem)
        algorithm, how = restore_algorithm(arrangement.call, target.gpu, algorithm_in(config))
        return _on_cublaslt(arrangement, algorithm, how)

    # The next three methods serve our kernels. The libraries' candidates are made whole.

    def run(self, problem: ProductProblem, config: Config, *operands: Any) -> Sequence[jax.Array]:
        if small.serves(problem):
            return small.run(problem, config, *operands)
        arrangement = kernel.arrangement_for(problem)
        launch = functools.partial(kernel.launch, arrangement, Tiling.of(config))
        return execute(arrangement, launch, *operands)

    def describe(self, problem: ProductProblem, config: Config) -> str:
        if small.serves(problem):
            return f"{small.arrangement_for(problem)}; {super().describe(problem, config)}"
        arrangement = kernel.arrangement_for(problem)
        notes = [str(arrangement)]
        if any(kernel.gemm_of(arrangement).padded_operands):
            notes = ["operands' rows padded", *(each for each in notes if each != "no copies")]
        return f"{', '.join(notes)}; {Tiling.of(config)}"

    def direct_arrays(self, problem: ProductProblem, config: Config) -> frozenset[int]:
        if small.serves(problem):
            return kernel.arrays_touched_directly(small.arrangement_for(problem), pads_rows=False)
        return kernel.arrays_touched_directly(kernel.arrangement_for(problem))

    def xla_candidate(self, problem: ProductProblem, config: Config) -> Candidate:
        return _padded_on_xla(arrangement_in(config, problem)) if config else REFERENCE

    def search(
        self, problem: ProductProblem, config: Config, target: Target, timed: bool
    ) -> Measurement:
        if self.routine_of(config) != CUBLASLT:
            return super().search(problem, config, target, timed)
        arrangement = arrangement_in(config, problem)
        algorithm, how, microseconds = find_algorithm(arrangement.call, target.gpu, timed)
        return Measurement(_on_cublaslt(arrangement, algorithm, how), microseconds)

    def for_any_size(self, problem: ProductProblem, routine: str, target: Target) -> Candidate:
        """Plans for typical sizes. cuBLASLt picks an algorithm for each size that it meets."""
        if routine != CUBLASLT:
            raise UnsupportedError("its shapes are symbolic")
        typical = dataclasses.replace(problem, sizes=tuple(map(_stand_in, problem.sizes)))
        for arrangement in arrangements_for(typical):
            if target.gpu is None or check_algorithm(arrangement.call, target.gpu, None).algorithm:
                algorithm = Algorithm()
                return _on_cublaslt(_generalised(arrangement, problem), algorithm, str(algorithm))
        raise UnsupportedError("cuBLASLt has no algorithm for it on this GPU")

    def library(self, problem: ProductProblem, gpu: Any) -> str:
        return f"cuBLASLt {load_cublaslt(cuda_major_version(gpu)).dotted_version}"

    def xla_role(self, problem: ProductProblem) -> XlaRole:
        # On an H100, JAX 0.11.2's first choice of int8 kernel gives twice the result.
        is_int8 = problem.lhs_dtype == problem.rhs_dtype == I8
        is_unsafe = _has_vast_rows(problem) or (is_int8 and not xla_checks_its_kernels())
        return XlaRole.UNSAFE if is_unsafe else XlaRole.AUTOTUNED

    def beats_xla(self, problem: ProductProblem, config: Config, target: Target) -> Verdict | None:
        if self.routine_of(config) == KERNEL and small.serves(problem):
            return small.judge(problem)
        if self.routine_of(config) == KERNEL:
            own, direct = kernel.arrangement_for(problem), self.direct_arrays(problem, config)
            efficiency = kernel.gemm_of(own).efficiency(Tiling.of(config))
            if writes_odd_result(problem):
                return judge_kernel(arrangements_for(problem)[0], direct, efficiency)
            return judge_silu(own, direct, efficiency)
        if self.routine_of(config) != CUBLASLT:
            return None
        arrangement = arrangement_in(config, problem)
        if _launches_each_matrix(arrangement, target.gpu):
            reason = "on this card, a batch that shares an operand takes many launches"
            return Verdict(False, reason)
        return judge(arrangement)

    def why_always_xla(self, problem: ProductProblem) -> str | None:
        if problem.is_widened_fp8:
            return "XLA multiplies the FP8 arrays that both operands were made from"
        return None

    def sample_inputs(self, problem: ProductProblem) -> Samples:
        if _has_vast_rows(problem):
            raise UnsupportedError("timing XLA on rows of 2 GiB could lose the GPU's context")
        # The caller's constants could overflow the result, or hide the product in it.
        terms = problem.product.terms
        tame = {
            name: 2 for name, term in terms._asdict().items() if not isinstance(term, tuple | None)
        }
        product = problem.product.replace(terms=terms._replace(**tame))
        problem = dataclasses.replace(problem, product=product, addend_must_survive=True)
        return Samples(
            problem,
            random_operands(problem),
            tolerance_of(problem),
            functools.partial(reference_product, product=product),
            functools.partial(hard_cases_of, problem),
        )

    def shortlist(
        self,
        problem: ProductProblem,
        routine: str,
        target: Target,
        seeds: Sequence[Config],
        seconds: float,
        budget: Budget,
    ) -> list[Candidate]:
        if routine != CUBLASLT:
            return super().shortlist(problem, routine, target, seeds, seconds, budget)
        shortlister = Shortlister(
            target.gpu,
            time_around_call=time_around_call,
            is_aligned=is_aligned,
            config_of=config_of,
            arrangement_in=lambda config: arrangement_in(config, problem),
            restore=lambda config: self.candidate(problem, config, target),
        )
        candidates = shortlister.shortlist(arrangements_to_tune(problem), seeds, seconds, budget)
        tight = tightest(problem)
        if padding_pays(tight, padded := aligned(tight)):
            candidates.append(_padded_on_xla(padded))
        return candidates


MATMUL = Matmul()


def dense_product(product: Product, options: Options, *operands: jax.Array) -> jax.Array:
    """Serves an operation that is built on the product, and has no explicit sharding."""
    return MATMUL(*operands, product=product, options=options)[0]


def product_on(product: Product, options: Options | None, *operands: jax.Array) -> list[jax.Array]:
    """Serves the reference of a fused operation, which is plain JAX if it has no options."""
    if options is None:
        return reference_product(*operands, product=product)
    return MATMUL(*operands, product=product, options=options)


def _on_cublaslt(arrangement: Arrangement, algorithm: Algorithm, how: str) -> Candidate:
    launch = functools.partial(cublaslt.call_library, arrangement.call, algorithm)
    return Candidate(
        "ffi",
        config_of(arrangement, algorithm.fields),
        f"{arrangement}; {how}",
        functools.partial(execute, arrangement, launch),
        direct_arrays(arrangement),
    )


def _on_gemv(problem: ProductProblem, gpu: Any | None) -> Candidate:
    arrangement = gemv.arrangement_for(problem)
    if gpu is not None:
        # Left to itself, the handler could load cuBLAS of another CUDA version than XLA's.
        load_cublas(cuda_major_version(gpu))
    run = functools.partial(execute, arrangement, functools.partial(gemv.launch, arrangement.call))
    description = f"{arrangement}; cuBLAS's gemv"
    return Candidate("ffi", dict(GEMV), description, run, direct_arrays(arrangement))


def _padded_on_xla(arrangement: Arrangement) -> Candidate:
    config = {name: value for name, value in config_of(arrangement).items() if name != "fused"}
    run = functools.partial(execute_padded_on_xla, arrangement)
    return Candidate("xla", config, f"XLA, with {', '.join(arrangement.copy_notes)}", run)


def _has_vast_rows(problem: ProductProblem) -> bool:
    return arrangements_for(problem)[0].call.has_vast_rows


def _multiplies_widened_fp8(avals: Sequence[Any], origins: Sequence[Origin]) -> bool:
    is_wide = any(aval.dtype.itemsize > 1 for aval in avals[:2])
    return is_wide and all(origin.is_widened_fp8 for origin in origins[:2])


def _launches_each_matrix(arrangement: Arrangement, gpu: Any | None) -> bool:
    """Says whether the handler loops, as cuBLAS overreads at batch stride zero on sm_12x."""
    call = arrangement.call
    shares = call.batch > 1 and 0 in (call.a.batch_stride, call.b.batch_stride)
    return shares and gpu is not None and compute_capability(gpu)[0] == 12


def _stand_in(size: Any) -> int:
    """Gives a typical size that is no better aligned than the symbolic one is sure to be."""
    if isinstance(size, int):
        return size
    multiple = next(n for n in (16, 8, 4, 2, 1) if size % n == 0)
    return _TYPICAL_SIZE + multiple


def _generalised(typical: Arrangement, problem: ProductProblem) -> Arrangement:
    arrangement, extents = typical.replace(problem=problem), dict(typical.extents)
    for group, extent in typical.extents.items():
        if not isinstance(length := arrangement.length(group), int):
            is_padded = extent != typical.length(group)
            extents[group] = round_up(length, _MULTIPLE) if is_padded else length
            # cuBLASLt has no empty matrices, and a size such as `b - 1` can be zero.
            if jax.core.max_dim(length, 1) != length:
                extents[group] += _MULTIPLE
    return arrangement.replace(extents=extents)
