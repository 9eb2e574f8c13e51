"""Rewrites plain JAX so that each step rounds where it is written, and sums in a fixed order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.invariance import ARITHMETIC, FUNCTIONS, PIN_NAME, is_inexact, widens
from jax_ltblas._core.jaxprs import equations_of
from jax_ltblas._core.options import Options
from jax_ltblas._core.rewriting import Rewrite, run_rewritten
from jax_ltblas._ops.invariant.steps import (
    EXACT_SUM,
    MOST_TERMS,
    PIN,
    PINNED_TYPES,
    QUOTIENT,
    SUMMED_TYPES,
)
from jax_ltblas._ops.matmul.arguments import Request, label_dot_general
from jax_ltblas._ops.matmul.op import MATMUL
from jax_ltblas._ops.matmul.product import Product, apply_epilogue

T = TypeVar("T")

# XLA gives some kernels to Triton, which has other formulas for functions such as tanh. It has the
# same for these, and any other function gets a kernel to itself.
_FUSED_FUNCTIONS = frozenset(
    {"div", "sqrt", "rsqrt", "square", "integer_pow", "pow", "exp", "log", "logistic", "sin", "cos"}
)


def steadily(options: Options, function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function, rewritten if the options ask for invariance."""
    if not options.batch_invariant:
        return function(*arguments)
    return run_rewritten(Rewrite(_steadied, options), functools.partial(function, *arguments))


def with_epilogue_apart(
    multiply: Callable[[Product], jax.Array], product: Product, options: Options, *terms: jax.Array
) -> list[jax.Array]:
    """A fused epilogue would round differently from the one that `grad` or `vmap` may split off."""
    epilogue = functools.partial(apply_epilogue, product=product)
    return steadily(options, epilogue, multiply(product.without_epilogue()), *terms)


def _steadied(rewrite: Rewrite, program: Jaxpr) -> list[JaxprEqn]:
    return with_steps_steadied(rewrite.within(program.eqns), program, rewrite.options)


def with_steps_steadied(
    equations: Sequence[JaxprEqn], program: Jaxpr, options: Options
) -> list[JaxprEqn]:
    # XLA knows the values that are not `varying` as it compiles.
    varying, pinned, steadied = {*program.invars, *program.constvars}, set[Var](), []
    for equation in equations:
        operands, name = equation.invars, equation.primitive.name
        if is_varying := any(isinstance(atom, Var) and atom in varying for atom in operands):
            varying.update(equation.outvars)
        step: Any = None
        if name == "dot_general" and is_inexact(equation.outvars[0]):
            step = functools.partial(_product, equation, options)
        elif name == "reduce_sum" and _sums_floats(equation):
            step = functools.partial(_sum, equation)
        elif name in ARITHMETIC | FUNCTIONS and any(map(_is_pinnable, operands + equation.outvars)):
            loose = [isinstance(atom, Var) and atom not in pinned for atom in operands]
            step = functools.partial(_rounded, equation, loose, is_varying)
        if step or name == PIN_NAME:
            pinned.update(equation.outvars)
        steadied += equations_of(step, operands, equation.outvars, equation) if step else [equation]
    return steadied


def _is_pinnable(atom: Any) -> bool:
    return atom.aval.dtype in PINNED_TYPES


def _pin(x: jax.Array) -> jax.Array:
    return PIN.on(x) if x.dtype in PINNED_TYPES else x


def _product(dot: Any, options: Options, lhs: jax.Array, rhs: jax.Array) -> list[jax.Array]:
    params, aval = dot.params, dot.outvars[0].aval
    precision = params["precision"] or jax_internals.resolve_precision("default")
    request = Request(precision, params["preferred_element_type"], params["out_sharding"])
    product = label_dot_general(lhs, rhs, params["dimension_numbers"], request).product
    product = product.replace(out_sharding=jax_internals.explicit_sharding(aval))
    [result] = MATMUL.bind(lhs, rhs, product=product, options=options)
    return [jax_internals.with_weak_type(result, aval.dtype, aval.weak_type)]


def _sums_floats(equation: Any) -> bool:
    aval, params = equation.invars[0].aval, equation.params
    terms = math.prod(aval.shape[axis] for axis in params["axes"])
    is_plain = aval.dtype in SUMMED_TYPES and params.get("out_sharding") is None
    return is_plain and isinstance(terms, int) and terms <= MOST_TERMS


def _sum(equation: JaxprEqn, x: jax.Array) -> list[jax.Array]:
    return [EXACT_SUM.on(x, axes=tuple(map(int, equation.params["axes"])))]


def _quotient(x: jax.Array, divisor: jax.Array) -> jax.Array:
    return QUOTIENT.on(*jnp.broadcast_arrays(x, divisor))


def _rounded(
    equation: Any, loose: Sequence[bool], is_varying: bool, *operands: jax.Array
) -> list[jax.Array]:
    """`loose` marks the operands that XLA might not have rounded."""
    arrays = [_pin(x) if is_loose else x for x, is_loose in zip(operands, loose, strict=True)]
    aval, bind = equation.outvars[0].aval, equation.primitive.bind
    if equation.primitive.name in ARITHMETIC:
        result = bind(*arrays, **equation.params)
        return [result if widens(equation) else _pin(result)]
    if equation.primitive is lax.div_p:
        bind = _quotient
    stands_alone = equation.primitive.name not in _FUSED_FUNCTIONS
    # XLA folds small constants on the host, whose functions round differently.
    if stands_alone or not is_varying:
        arrays = lax.optimization_barrier(arrays)
    if aval.dtype in (F16, BF16):
        # XLA makes some functions of several steps, and might round between those or not.
        wide = (x.astype(F32) if x.dtype == aval.dtype else x for x in arrays)
        result = _pin(bind(*wide, **equation.params))
        result = _pin(jax_internals.with_weak_type(result, aval.dtype, aval.weak_type))
    else:
        result = _pin(bind(*arrays, **equation.params))
    return [lax.optimization_barrier(result) if stands_alone else result]
