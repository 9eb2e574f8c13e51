"""Declares a primitive from its plain JAX definition and its way onto a handler."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jax.interpreters.mlir import ir

from jax_ltblas._choice.lookup import Choice, choose
from jax_ltblas._choice.recorder import Decision, Runner, Use, current_recording, is_recording
from jax_ltblas._choice.task import Computation, Task
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import needs_x64
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._primitive import neighbours
from jax_ltblas._primitive.values import shape_of
from jax_ltblas._runtime.extension import require_handlers

# mlir.LoweringRuleContext, whose annotations do not say that abstract values have shapes.
RuleContext = Any

_NO_MESH = jax.sharding.AbstractMesh((), ())


class Site(NamedTuple):
    """One use of a primitive in a program that is being lowered."""

    problem: Hashable
    # One for each of the primitive's, with the same elements in any shape and order.
    operands: Sequence[ir.Value]
    # Gives None if there is nothing to compute. Raises UnsupportedError if no handler can serve.
    make_task: Callable[[], Task | None]


def declare_primitive(name: str, plain: Computation, locate: Callable[..., Site]) -> Primitive:
    """Makes a primitive with several results, a shape rule and lowerings for every platform.

    It is bound with `options` and other parameters. Those others go to `plain(*operands)`, which
    defines the results, and to `locate(avals, values)`, which describes a use.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    jax_internals.register_nan_check(primitive)

    @primitive.def_abstract_eval
    def _(*avals: Any, options: Options, **params: Any) -> list[Any]:
        return jax_internals.abstract_results(functools.partial(plain, **params), *avals)

    # A cached rule would see its operands as a function's arguments, and so miss their transposes.
    # One rule serves all platforms, because JAX cannot export several uncached ones together.
    mlir.register_lowering(primitive, functools.partial(_lower, plain, locate), cacheable=False)
    return primitive


def takes_plain_definition(options: Options, *avals: Any) -> bool:
    """Whether a public function must bind no primitive, given its operands' and result's types."""
    if any(map(jax_internals.has_reduction_annotation, avals)):
        # JAX expands these types before lowering, and can do so only for its own primitives.
        if options.implementation == "ffi":
            raise UnsupportedError('implementation="ffi" cannot run on reduced or unreduced arrays')
        return True
    return options.implementation == "xla" and not is_recording()


def _lower(
    plain: Computation,
    locate: Callable[..., Site],
    ctx: RuleContext,
    *values: ir.Value,
    options: Options,
    **params: Any,
) -> Sequence[ir.Value]:
    site, recording = locate(ctx.avals_in, values, **params), current_recording()
    lower_plain = functools.partial(mlir.lower_fun(plain), ctx, **params)
    refusal: Runner | None = None
    try:
        task = _task_or_reason_for_xla(ctx, site, options)
        if isinstance(task, str):
            choice = Choice(task)
        elif recording and recording.collects_uses:
            wide = any(needs_x64(aval.dtype) for aval in (*ctx.avals_in, *ctx.avals_out))
            recording.uses.append(Use(str(site.problem), task, wide))
            return neighbours.lower_marked(len(recording.uses) - 1, lower_plain, values)
        else:
            choice = choose(task, options)
    except UnsupportedError as error:
        if options.implementation == "ffi" and not recording:
            raise UnsupportedError(
                f'implementation="ffi" cannot run {site.problem}: {error}. '
                'With implementation="auto", XLA would run it.'
            ) from None
        choice = Choice(str(error))
        refusal = "unsupported" if options.implementation == "ffi" else None
    except TuningMissError as error:
        if not recording:
            raise TuningMissError(
                f'on_miss="error" forbids the untuned {site.problem}: {error}. '
                "Tune it with lt.tune."
            ) from None
        choice, refusal = Choice(str(error)), "missing"
    if recording:
        runner = refusal or choice.candidate.implementation
        recording.decisions.append(Decision(str(site.problem), runner, choice.reason))
    if choice.candidate.run is None:
        return lower_plain(*values)
    return _lower_on_one_device(ctx, choice.candidate.run, site.operands)


def _task_or_reason_for_xla(ctx: RuleContext, site: Site, options: Options) -> Task | str:
    if options.implementation == "xla":
        return 'implementation="xla" was asked for'
    if (platforms := " and ".join(jax_internals.lowering_platforms(ctx))) != "cuda":
        raise UnsupportedError(f"the handlers need an NVIDIA GPU, and the platform is {platforms}")
    require_handlers()
    if not all(isinstance(size, int) for aval in ctx.avals_in for size in aval.shape):
        raise UnsupportedError("its shapes are symbolic")
    if jax_internals.is_partitioned(ctx):
        raise UnsupportedError("across devices, the handlers run only inside a full shard_map")
    if options.implementation == "auto" and jax_internals.is_exporting(ctx):
        return "an exported program must run without this package"
    return site.make_task() or "it is empty, so there is nothing to compute"


def _lower_on_one_device(
    ctx: RuleContext, run: Computation, operands: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    """Lowers `run` on bare shapes: whatever the mesh, each device holds its operands whole."""
    shapes = [aval.shape for aval in ctx.avals_out]

    def shaped(*arrays: jax.Array) -> list[jax.Array]:
        return [x.reshape(shape) for x, shape in zip(run(*arrays), shapes, strict=True)]

    with jax.sharding.use_abstract_mesh(_NO_MESH):
        bare = [
            jax.core.ShapedArray(shape_of(value), aval.dtype)
            for value, aval in zip(operands, ctx.avals_in, strict=True)
        ]
        return mlir.lower_fun(shaped)(ctx.replace(avals_in=bare), *operands)
