"""The lowering rule of every primitive."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from jax_ltblas._autotune.candidates import Candidate
from jax_ltblas._autotune.lookup import Choice, choose_for_any_size
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.invariance import FORMS
from jax_ltblas._core.jax_internals import ir, mlir
from jax_ltblas._core.options import Options
from jax_ltblas._op.flow import Step, step_being_lowered, steps_sharing_lowering
from jax_ltblas._op.neighbours import neighbours_of
from jax_ltblas._op.origins import (
    Origin,
    Stored,
    belongs_to_caller,
    is_donated,
    is_widened_fp8,
    look_through_transposes,
    stored_terms,
)
from jax_ltblas._op.partitioning.partitioner import Partitioner
from jax_ltblas._op.selector import Selector
from jax_ltblas._runtime import target
from jax_ltblas._runtime.extension import require_handlers

if TYPE_CHECKING:
    from jax_ltblas._op.op import Op

# This stands for mlir.LoweringRuleContext, whose annotations give abstract values no shapes.
RuleContext = Any


def lower_reference(
    op: "Op", ctx: RuleContext, *values: ir.Value, options: Options, **params: Any
) -> Any:
    """Lowers an operation that has no routine, and exists only for its transformations."""
    with allowing(*ctx.avals_in):
        devices = jax_internals.device_count(ctx)
        return mlir.lower_fun(op.reference_among(devices, options, **params))(ctx, *values)


def lower(
    op: "Op", ctx: RuleContext, *values: ir.Value, options: Options, **params: Any
) -> Sequence[ir.Value]:
    if options.batch_invariant and (form := FORMS.get(op.primitive)):
        with allowing(*ctx.avals_in, *ctx.avals_out):
            return mlir.lower_fun(form(ctx, options, **params))(ctx, *values)
    stored = [look_through_transposes(value) for value in values]
    step = step_being_lowered(ctx.primitive)
    call_sites = steps_sharing_lowering(step, jax_internals.module_cache(ctx)) if step else []
    origins = _origins(op, stored, call_sites)
    if other := op.restated(ctx.avals_in, origins, options=options, **params):
        return mlir.lower_fun(other)(ctx, *values)
    is_free_to_choose = not options.forces_handler
    if is_free_to_choose and jax_internals.has_several_devices(ctx):
        params = op.with_peers(**params)
    if op.error_hint and is_free_to_choose:
        options = options._replace(implementation="ffi")
    problem = op.problem(ctx.avals_in, origins, **params)
    selector = Selector(op, options, op.remark(**params))
    reference = op.reference_among(jax_internals.device_count(ctx), options, **params)
    lower_whole: Any = functools.partial(mlir.lower_fun(reference), ctx)

    def choose() -> Choice | None:
        """Gives None if the choice is left to the tuner, to `Op.for_mesh`, or to partitioning."""
        nonlocal lower_whole
        if reason := _reason_for_xla(ctx, options.implementation):
            return Choice(reason)
        selector.target = target.current_target(ctx.primitive)
        # XLA would choose its FP8 kernel by timing.
        must_repeat = options.deterministic and any(each.is_widened_fp8 for each in origins)
        if is_free_to_choose and not must_repeat and (reason := op.why_always_xla(problem)):
            return Choice(reason)
        is_symbolic = not all(isinstance(n, int) for aval in ctx.avals_in for n in aval.shape)
        if call_sites and not is_symbolic:
            selector.neighbours = neighbours_of(call_sites, [x.order for x in stored], op.factors)
        if not jax_internals.is_partitioned(ctx):
            if is_symbolic:
                return choose_for_any_size(op, problem, options, selector.target)
            return selector.choose(problem, dict(enumerate([*ctx.avals_in, *ctx.avals_out])))
        bind = functools.partial(ctx.primitive.bind, options=options)
        if split := op.for_mesh(bind, ctx.avals_in, **params):
            lower_whole = functools.partial(mlir.lower_fun(split), ctx)
            return None
        selector.is_partitioned = True
        partitioner = Partitioner(ctx, origins, params, selector)
        if reason := partitioner.reason_for_xla(problem):
            return Choice(reason)
        lower_whole = partitioner.lower
        return None

    choice = selector.settle(problem, choose)
    with allowing(*ctx.avals_in, *ctx.avals_out):
        if choice and choice.candidate.run:
            return _lower_on_one_device(op, ctx, choice.candidate, values, stored)
        return lower_whole(*values)


def _origins(op: "Op", stored: Sequence[Stored], call_sites: Sequence[Step]) -> list[Origin]:
    origins = []
    for index, (value, order) in enumerate(stored):
        is_widened = index in op.factors and any(
            is_widened_fp8(each.operands[index]) for each in call_sites
        )
        origins.append(Origin(order, belongs_to_caller(value), is_donated(value), is_widened))
    return origins


def _reason_for_xla(ctx: RuleContext, implementation: str) -> str | None:
    if implementation == "xla":
        return 'implementation="xla" was asked for'
    if (platforms := " and ".join(jax_internals.lowering_platforms(ctx))) != "cuda":
        raise UnsupportedError(f"the handlers need an NVIDIA GPU, and the platform is {platforms}")
    require_handlers()
    if implementation == "auto" and jax_internals.is_exporting(ctx):
        return "an exported program must run without this package"
    return None


def _lower_on_one_device(
    op: "Op",
    ctx: RuleContext,
    candidate: Candidate,
    values: Sequence[ir.Value],
    stored: Sequence[Stored],
) -> Sequence[ir.Value]:
    """Lowers `run` on unsharded types: whatever the mesh, each device holds its operands whole."""
    run: Any = candidate.run
    operands, types = list(values), [(aval.shape, aval.dtype) for aval in ctx.avals_in]
    for index in op.stored_operands:
        shape, dtype = types[index]
        operands[index], types[index] = stored[index].value, (stored[index].shape(shape), dtype)
    if candidate.run_on_sum and (terms := stored_terms(values[0])):
        run, operands[:1], types[:1] = candidate.run_on_sum, terms, types[:1] * 2

    def shaped(*arrays: jax.Array) -> list[jax.Array]:
        results = zip(run(*arrays), ctx.avals_out, strict=True)
        return [x.reshape(aval.shape) for x, aval in results]

    with jax_internals.without_mesh():
        unsharded = [jax.core.ShapedArray(*each) for each in types]
        return mlir.lower_fun(shaped)(ctx.replace(avals_in=unsharded), *operands)
