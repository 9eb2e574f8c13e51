"""Rewrites a traced function, and every program that its equations hold."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jax_ltblas._core import jax_internals
from jax_ltblas._core.containers import found_in, replaced_in, restoring_on_failure
from jax_ltblas._core.jaxprs import Graph, without_dead
from jax_ltblas._core.options import Options

T = TypeVar("T")

# Other primitives hold programs too, as a Pallas kernel does, but XLA does not run those as such.
_HOLDERS = frozenset(
    {
        *("jit", "closed_call", "call", "remat2", "shard_map"),
        *("scan", "while", "cond", "custom_jvp_call", "custom_vjp_call", "custom_linear_solve"),
    }
)


class Rewrite(NamedTuple):
    # This gives a program's new equations. It calls `within` on those that may hold programs.
    equations: Callable[["Rewrite", Jaxpr], list[JaxprEqn]]
    options: Options

    def within(self, equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
        return [_with_programs_rewritten(equation, self) for equation in equations]


# This cache lets an inner `jit` be rewritten and compiled only once. None stands for no change.
_rewritten = weakref.WeakKeyDictionary[Any, dict[Rewrite, Any]]()


def steps_of(program: Jaxpr) -> Iterator[tuple[JaxprEqn, Graph]]:
    """Yields the live equations at every depth, each with the graph of its own program."""
    live = without_dead(program.eqns, program.outvars)
    graph = Graph(live, program.outvars)
    for equation in live:
        if equation.primitive.name in _HOLDERS:
            for inner in jaxprs_in_params(equation.params):
                yield from steps_of(inner)
        else:
            yield equation, graph


def run_rewritten(rewrite: Rewrite, function: Callable[[], T], reachable: Any = ()) -> T:
    """Runs `function` rewritten, and fills in the arrays that it returns or puts in `reachable`."""
    outer = {id(x): x for x in found_in(reachable, _is_tracer)}
    result: Any = None
    traced: list[Any] = []

    def is_inner(x: Any) -> bool:
        return _is_tracer(x) and id(x) not in outer

    def traced_arrays() -> list[Any]:
        nonlocal result, traced
        result = function()
        traced = found_in((result, reachable), is_inner)
        return traced

    with restoring_on_failure(reachable, is_inner):
        program = _rewrite(jax.make_jaxpr(traced_arrays)(), rewrite)
        constants = program.consts
        if rewrite.options.batch_invariant:
            constants = list(map(_unfoldable, constants))
        # `jaxpr_as_fun` would switch `jax_debug_nans` off.
        arrays = jax.core.eval_jaxpr(program.jaxpr, constants)
    values = dict(zip(map(id, traced), arrays, strict=True))
    return replaced_in((result, reachable), _is_tracer, lambda x: values.get(id(x), x))[0]


def _unfoldable(x: Any) -> Any:
    """XLA folds small constants on the host, whose functions round differently."""
    is_open = not _is_tracer(x) and jax.dtypes.issubdtype(x.dtype, np.inexact)
    return jax.lax.optimization_barrier(x) if is_open else x


def _is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _rewrite(program: Any, rewrite: Rewrite) -> Any:
    """Rewrites a Jaxpr or a ClosedJaxpr, and gives the same object if nothing changes."""
    if not isinstance(program, Jaxpr):
        inner = _remembered(program.jaxpr, rewrite)
        return program if inner is program.jaxpr else ClosedJaxpr(inner, program.consts)
    equations = rewrite.equations(rewrite, program)
    return program if equations == program.eqns else program.replace(eqns=equations)


def _remembered(value: Any, rewrite: Rewrite) -> Any:
    """Rewrites a parameter once. It may be a program, several programs, or something else."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_remembered(each, rewrite) for each in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    known = _rewritten.setdefault(value, {})
    if rewrite not in known:
        result = _rewrite(value, rewrite)
        known[rewrite] = None if result is value else result
    return value if known[rewrite] is None else known[rewrite]


def _with_programs_rewritten(equation: JaxprEqn, rewrite: Rewrite) -> JaxprEqn:
    if equation.primitive.name not in _HOLDERS or jax_internals.is_offloaded(equation):
        return equation
    if (context := jax_internals.inside(equation)) is None:
        return equation
    with context:
        changes = {
            name: _RULES.get(name, _remembered)(value, rewrite)
            for name, value in equation.params.items()
            if name in _RULES or name.endswith(("jaxpr", "jaxprs", "branches"))
        }
    if all(value == equation.params[name] for name, value in changes.items()):
        return equation
    return equation.replace(params={**equation.params, **changes})


def _rewriting_thunk(thunk: Any, rewrite: Rewrite) -> Any:
    """Rewrites a custom rule lazily, as JAX traces it only when a derivative needs it."""

    def rewritten(*flags: bool) -> tuple[Any, ...]:
        program, *rest = thunk.call_wrapped(*flags)
        return _remembered(program, rewrite), *rest

    return linear_util.wrap_init(rewritten, debug_info=thunk.debug_info)


def _rewriting_function(function: Any, rewrite: Rewrite) -> Any:
    def rewritten(*args: Any) -> Any:
        return run_rewritten(rewrite, functools.partial(function.call_wrapped, *args))

    return linear_util.wrap_init(rewritten, debug_info=function.debug_info)


_RULES = {
    "jvp_jaxpr_fun": _rewriting_thunk,
    "fwd_jaxpr_thunk": _rewriting_thunk,
    "bwd": _rewriting_function,
}
