"""Lets one forward-mode rule serve a primitive and its reference.

A rule takes the operands, their tangents and the parameters. It gives the results and their
tangents. A tangent that is zero is None, and a rule is called only if some tangent is not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from jax_ltblas._autotune.candidates import Computation
from jax_ltblas._core.jax_internals import ad, register_rule
from jax_ltblas._core.operands import substituted

Jvp = tuple[Sequence[jax.Array], Sequence[Any]]


def _apply(
    rule: Callable[..., Jvp],
    function: Computation,
    zero: Any,
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    **params: Any,
) -> Jvp:
    """Calls `rule`, with None for each tangent of the class `zero`, and converts those back."""
    dots = [None if isinstance(t, zero) or t.dtype == jax.dtypes.float0 else t for t in tangents]
    if any(dot is not None for dot in dots):
        results, result_dots = rule(primals, dots, **params)
    else:
        results = function(*primals, **params)
        result_dots = [None] * len(results)
    return list(results), [
        zero(jax.typeof(result).to_tangent_aval()) if dot is None else dot
        for result, dot in zip(results, result_dots, strict=True)
    ]


def define_jvp(primitive: Primitive, rule: Callable[..., Jvp]) -> None:
    register_rule("jvp", primitive, functools.partial(_apply, rule, primitive.bind, ad.Zero))


def with_jvp(
    reference: Computation, rule: Callable[..., Jvp], operands: Sequence[jax.Array], **params: Any
) -> Sequence[jax.Array]:
    """Calls `reference`, and has JAX differentiate it by `rule`."""

    @jax.custom_jvp
    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        return reference(*arrays, **params)

    function.defjvp(
        functools.partial(_apply, rule, reference, SymbolicZero, **params), symbolic_zeros=True
    )
    return function(*operands)


def jvp_of_reference(
    reference: Computation, primals: Sequence[jax.Array], dots: Sequence[Any]
) -> Jvp:
    """Gives JAX's own derivative of the reference, and makes no array of a zero tangent."""
    moving = [index for index, dot in enumerate(dots) if dot is not None]

    def of_moving(*arrays: jax.Array) -> Sequence[jax.Array]:
        return reference(*substituted(primals, dict(zip(moving, arrays, strict=True))))

    return jax.jvp(of_moving, [primals[i] for i in moving], [dots[i] for i in moving])
