"""Turns a function into equations that stand in for others in a jaxpr."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_ltblas._core.dtypes import allowing


def equations_of(
    function: Callable[..., Sequence[jax.Array]],
    operands: Sequence[Any],
    results: Sequence[Any],
    like: JaxprEqn,
) -> list[JaxprEqn]:
    """From the atoms `operands` to the variables `results`, in the context and place of `like`.

    `function` must close over no array, and compute each of its results.
    """
    with like.ctx.manager, allowing(*(atom.aval for atom in (*operands, *results))):
        # A new function, so that no two calls share a cached trace's variables.
        program = jax.make_jaxpr(lambda *x: function(*x))(*(atom.aval for atom in operands)).jaxpr
    renamed = dict(zip([*program.invars, *program.outvars], [*operands, *results], strict=True))

    def rename(atoms: Sequence[Any]) -> list[Any]:
        return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    return [
        each.replace(
            invars=rename(each.invars), outvars=rename(each.outvars), source_info=like.source_info
        )
        for each in program.eqns
    ]
