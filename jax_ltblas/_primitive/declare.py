"""Declares a primitive from its plain JAX definition and its way onto a handler."""

import functools
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_ltblas._choice.recorder import is_recording
from jax_ltblas._choice.task import Computation
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import allowing
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._primitive.lowering import lower
from jax_ltblas._primitive.operation import Operation


def declare_primitive(operation: Operation) -> Primitive:
    """Makes a primitive with several results, a shape rule and lowerings for every platform.

    It is bound with `options`, and with the parameters that the operation's functions take.
    """
    primitive = _with_shape_rule(operation.name, operation.plain)
    # A cached rule would see its operands as a function's arguments, and so miss their transposes.
    # One rule serves all platforms, because JAX cannot export several uncached ones together.
    mlir.register_lowering(primitive, functools.partial(lower, operation), cacheable=False)
    return primitive


def declare_plain_primitive(name: str, plain: Computation) -> Primitive:
    """Like `declare_primitive`, for one that has no handler and exists for its rules."""
    primitive = _with_shape_rule(name, plain)

    def lower_plain(ctx: Any, *values: Any, options: Options, **params: Any) -> Any:
        with allowing(*ctx.avals_in):
            return mlir.lower_fun(plain)(ctx, *values, **params)

    mlir.register_lowering(primitive, lower_plain)
    return primitive


def _with_shape_rule(name: str, plain: Computation) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(jax_internals.apply_primitive, primitive))
    jax_internals.register_nan_check(primitive)

    @primitive.def_abstract_eval
    def _(*avals: Any, options: Options, **params: Any) -> list[Any]:
        with allowing(*avals):
            return jax_internals.abstract_results(functools.partial(plain, **params), *avals)

    return primitive


def takes_plain_definition(options: Options, *avals: Any) -> bool:
    """Whether a public function must bind no primitive, given its operands' and result's types."""
    if reason := jax_internals.why_no_primitives():
        if options.implementation == "ffi":
            raise UnsupportedError(f'implementation="ffi" cannot run anything: {reason}')
        return True
    if any(map(jax_internals.has_reduction_annotation, avals)):
        # JAX expands these types before lowering, and can do so only for its own primitives.
        if options.implementation == "ffi":
            raise UnsupportedError('implementation="ffi" cannot run on reduced or unreduced arrays')
        return True
    return options.implementation == "xla" and not is_recording()
