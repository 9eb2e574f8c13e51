"""What each operation is lowered as under batch_invariant=True. No choice here depends on M."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltblas._autotune.candidates import Computation, offers_for
from jax_ltblas._autotune.recorder import Explanation, current_recording
from jax_ltblas._core import jax_internals
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.invariance import FORMS, broken_promise
from jax_ltblas._core.operands import with_auto_axes
from jax_ltblas._core.options import Options
from jax_ltblas._op.op import Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._ops.cross_entropy.op import CROSS_ENTROPY
from jax_ltblas._ops.gemm_kernel import GEMM
from jax_ltblas._ops.invariant.products import ON_KERNEL, check_types, in_loop, in_order, on_gemm
from jax_ltblas._ops.invariant.steadying import steadily, with_epilogue_apart
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.quantize_op import QUANTIZE
from jax_ltblas._ops.ragged.op import RAGGED_ROWS
from jax_ltblas._ops.ragged.scaled import SCALED_ROWS
from jax_ltblas._ops.recipes.hidden import SCALED_HIDDEN
from jax_ltblas._ops.recipes.tokens import QUANTIZE_TOKENS
from jax_ltblas._ops.scaled.multiply import INTEGER_MATMUL
from jax_ltblas._ops.scaled.op import SCALED_MATMUL
from jax_ltblas._ops.weight_only.op import WEIGHT_ONLY
from jax_ltblas._runtime import target as targets


def register_forms() -> None:
    op: Op
    FORMS[MATMUL.primitive] = _dense
    for op in (SCALED_MATMUL, INTEGER_MATMUL, WEIGHT_ONLY, RAGGED_ROWS, SCALED_ROWS):
        FORMS[op.primitive] = functools.partial(_on_kernel, op)
    for op in (CROSS_ENTROPY, QUANTIZE, QUANTIZE_TOKENS, SCALED_HIDDEN):
        FORMS[op.primitive] = functools.partial(_by_reference, op)


def _problem(op: Op, ctx: Any, **params: Any) -> Any:
    origins = [Origin(tuple(range(aval.ndim)), False, False, False) for aval in ctx.avals_in]
    return op.problem(ctx.avals_in, origins, **params)


def _takes_loop(ctx: Any, options: Options) -> bool:
    is_on_cpu = list(jax_internals.lowering_platforms(ctx)) == ["cpu"]
    return options.implementation == "xla" or (options.implementation == "auto" and is_on_cpu)


def _require_kernels(ctx: Any, options: Options) -> None:
    if options.implementation == "ffi":
        raise UnsupportedError('implementation="ffi" asks for libraries that split K by the sizes')
    if (platforms := " and ".join(jax_internals.lowering_platforms(ctx))) != "cuda":
        raise UnsupportedError(f"our kernels need an NVIDIA GPU, and the platform is {platforms}")
    GEMM.check_target(targets.current_target(ctx.primitive))


def _apart(op: Op, count: int, options: Options, product: Product, **params: Any) -> Computation:
    """Takes the epilogue off an operation whose first `count` operands make the product."""

    def compute(*operands: jax.Array) -> list[jax.Array]:
        def multiply(bare: Product) -> jax.Array:
            return op.bind(*operands[:count], product=bare, options=options, **params)[0]

        return with_epilogue_apart(multiply, product, options, *operands[count:])

    return compute


def _dense(ctx: Any, options: Options, *, product: Product) -> Computation:
    if product.epilogue_steps:
        return _apart(MATMUL, 2, options, product)
    problem, dtypes = _problem(MATMUL, ctx, product=product), [x.dtype for x in ctx.avals_in]
    if problem.is_empty or not any(
        jnp.issubdtype(x, jnp.inexact) for x in (*dtypes, product.dtype)
    ):
        free = options._replace(batch_invariant=False)
        return functools.partial(MATMUL.bind, product=product, options=free)
    multiply, recording = in_loop, current_recording()
    try:
        check_types(product, *dtypes)
        if not _takes_loop(ctx, options):
            _require_kernels(ctx, options)
            multiply = on_gemm
        elif recording:
            reason = "batch_invariant=True adds its terms one by one, in a loop"
            recording.explanations.append(Explanation(str(problem), "xla", reason))
    except UnsupportedError as cause:
        error = broken_promise(f"the {problem}", cause)
        if not recording:
            raise error from None
        recording.explanations.append(Explanation(str(problem), "unsupported", str(error)))
        return functools.partial(MATMUL.reference, product=product)
    compute = functools.partial(in_order, multiply, product.replace(out_sharding=None))
    return lambda *operands: [with_auto_axes(compute, product.out_sharding, *operands)]


def _by_reference(op: Op, ctx: Any, options: Options, **params: Any) -> Computation:
    if op.binds_others or op is WEIGHT_ONLY:
        params["options"] = options
    return functools.partial(steadily, options, functools.partial(op.reference, **params))


def _on_kernel(op: Op, ctx: Any, options: Options, **params: Any) -> Computation:
    """Takes the operation's kernel if that serves its types, and else its reference."""
    if op in (SCALED_MATMUL, INTEGER_MATMUL) and params["product"].epilogue_steps:
        return _apart(op, 4, options, **params)
    if _takes_loop(ctx, options):
        return _by_reference(op, ctx, options, **params)
    ordered = dict(params)
    if "product" in params:
        ordered["product"] = params["product"].replace(keeps_order=True)
    else:
        ordered["ragged"] = params["ragged"]._replace(keeps_order=True)
    try:
        _require_kernels(ctx, options)
        offers_for(op, _problem(op, ctx, **ordered), targets.current_target(op.primitive), "kernel")
    except UnsupportedError:
        return _by_reference(op, ctx, options, **params)
    return functools.partial(op.bind, options=ON_KERNEL, **ordered)
