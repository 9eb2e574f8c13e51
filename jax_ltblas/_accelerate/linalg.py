"""Replaces a program's factorisations, solves, inverses and determinants by our operations."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_ltblas._accelerate.calls import Function, replacement_for
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BLAS_TYPES, allowing
from jax_ltblas._core.jaxprs import equations_of
from jax_ltblas._core.options import Options
from jax_ltblas._ops.linalg.cholesky import factor
from jax_ltblas._ops.linalg.determinant import det_on, slogdet_on
from jax_ltblas._ops.linalg.inverse import INVERSE
from jax_ltblas._ops.linalg.lu import LU
from jax_ltblas._ops.linalg.solve import TRIANGULAR_SOLVE, solve_on, substitute
from jax_ltblas._ops.linalg.spectral import EIGH, SVD, decompose

# These are the counts of operands and of results of the calls that are taken whole.
_ARITIES = {"inv": (1, 1), "cholesky": (1, 1), "solve": (2, 1), "det": (1, 1), "slogdet": (1, 2)}
_OPERATIONS: dict[str, Any] = {
    "lu": LU,
    "eigh": EIGH,
    "svd": SVD,
    "triangular_solve": TRIANGULAR_SOLVE,
}


def with_linalg_routed(equations: Sequence[JaxprEqn], options: Options) -> list[JaxprEqn]:
    return [each for equation in equations for each in _route(equation, options) or [equation]]


def _route(call: JaxprEqn, options: Options) -> list[JaxprEqn] | None:
    avals: list[Any] = [var.aval for var in call.outvars]
    is_inexact = avals and getattr(avals[0], "dtype", None) in BLAS_TYPES
    if not is_inexact or jax_internals.is_offloaded(call):
        return None
    if call.primitive.name == "jit":
        replacement = _for_whole_call(call, options)
    else:
        replacement = _for_primitive(call, options.without_library_demands)
    if replacement is None:
        return None

    def routed(*operands: jax.Array) -> list[jax.Array]:
        pairs = zip(replacement(*operands), avals, strict=True)
        return [jax_internals.with_weak_type(x, aval.dtype, aval.weak_type) for x, aval in pairs]

    return equations_of(routed, call.invars, call.outvars, like=call)


def _for_whole_call(call: JaxprEqn, options: Options) -> Function | None:
    name, own = call.params["name"], options.without_library_demands
    if _ARITIES.get(name) != (len(call.invars), len(call.outvars)):
        return None
    result: Any = call.outvars[0].aval
    replacements: dict[str, dict[Function, Function]] = {
        "inv": {jnp.linalg.inv: lambda a: INVERSE(a.astype(result.dtype), options=options)[0]},
        "cholesky": {
            functools.partial(jnp.linalg.cholesky, upper=upper, symmetrize_input=symmetrize): (
                functools.partial(factor, upper=upper, symmetrize=symmetrize, options=own)
            )
            for upper, symmetrize in itertools.product((False, True), (True, False))
        },
        "solve": {jnp.linalg.solve: functools.partial(solve_on, options=own)},
        "det": {jnp.linalg.det: functools.partial(det_on, options=own)},
        "slogdet": {jnp.linalg.slogdet: functools.partial(slogdet_on, method=None, options=own)},
    }
    with call.ctx.manager, allowing(result):
        return replacement_for(call, replacements[name])


def _for_primitive(call: JaxprEqn, options: Options) -> Function | None:
    """Serves SciPy's functions, JAX's derivatives and all else that binds JAX's own primitives."""
    primitive, params, linalg = call.primitive, call.params, lax.linalg
    if primitive is linalg.cholesky_p:
        # The primitive reads only the lower triangle.
        return lambda a: [factor(a, False, False, options)]
    if why_no_factorisation(call):
        return None
    op = _OPERATIONS[primitive.name]
    if op is TRIANGULAR_SOLVE:
        return lambda a, b: [substitute(a, b, options, **params)]
    if op is EIGH:
        return lambda a: EIGH(a, options=options, lower=params["lower"], symmetrize=False)
    if op is SVD:
        return lambda a: decompose(a, options, params["full_matrices"], params["compute_uv"])
    return functools.partial(LU, options=options)


def why_no_factorisation(call: Any) -> str | None:
    if (op := _OPERATIONS.get(call.primitive.name)) is None:
        return "this package has no such operation for these types"
    if call.params.get("subset_by_index") or call.params.get("algorithm"):
        return "it names an algorithm or a subset"
    a = call.invars[0].aval
    return (
        "its matrices are not square" if op is LU and a.shape[-2] != a.shape[-1] else op.obstacle(a)
    )
