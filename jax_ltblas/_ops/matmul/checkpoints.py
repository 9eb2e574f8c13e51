"""What `jax.checkpoint` keeps of a product: one array, if its policy would keep a `dot_general`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Offloadable, Recompute
from jax.extend.core import JaxprEqn, Var

from jax_ltblas._core import jax_internals
from jax_ltblas._ops.matmul.epilogue import ACTIVATIONS
from jax_ltblas._ops.matmul.primitive import product_p
from jax_ltblas._primitive.equations import equations_of


def _verdict(policy: Callable[..., Any], equation: JaxprEqn) -> Any:
    """False to recompute, else what the policy said."""
    product, avals = equation.params["product"], [atom.aval for atom in equation.invars]
    as_dot = policy(
        lax.dot_general_p,
        *avals[:2],
        dimension_numbers=product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.dtype,
        out_sharding=product.out_sharding,
    )
    verdicts = as_dot, policy(equation.primitive, *avals, **equation.params)
    return next((each for each in verdicts if each is not Recompute and each is not False), False)


def split_under_checkpoint(
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    instantiated: Sequence[bool],
    equation: Any,
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """The forward and backward equations; which results are unknown, and which the backward pass
    then has; and what is kept for it."""
    count, is_unknown = len(equation.outvars), any(unknown)
    if is_unknown or (verdict := _verdict(policy, equation)) is False:
        pairs = zip(equation.invars, instantiated, strict=True)
        needed = [atom for atom, is_there in pairs if isinstance(atom, Var) and not is_there]
        forward = None if is_unknown else equation
        return forward, equation, [is_unknown] * count, [True] * count, needed
    if isinstance(verdict, Offloadable):
        forward, backward, kept = _offloaded(equation, verdict)
    elif count == 2:
        forward, kept = equation, equation.outvars[1]
        backward = _call(
            lambda x: _results(equation, x)[:1], [kept], equation.outvars[:1], equation
        )
    elif equation.params["product"].activation:
        # Left to JAX, the slope's own checkpoint would keep a second copy.
        forward, backward, kept = equation, None, equation.outvars[0]
    else:
        return equation, None, [False], [False], []
    return forward, backward, [False] * count, [True] * count, [kept]


def _results(equation: JaxprEqn, last: jax.Array) -> list[jax.Array]:
    """All of a product's results, from the last."""
    product = equation.params["product"]
    return [ACTIVATIONS[product.activation](last), last] if product.keeps_preactivation else [last]


def _offloaded(equation: Any, verdict: Any) -> tuple[JaxprEqn, JaxprEqn, Var]:
    source, target = map(jax_internals.memory_space, (verdict.src, verdict.dst))
    kept = Var(equation.outvars[-1].aval.update(memory_space=target))

    def forward(*operands: jax.Array) -> list[jax.Array]:
        results = equation.primitive.bind(*operands, **equation.params)
        return [*results, jax.device_put(results[-1], target)]

    def backward(x: jax.Array) -> list[jax.Array]:
        return _results(equation, jax.device_put(x, source))

    return (
        _call(forward, equation.invars, [*equation.outvars, kept], equation),
        _call(backward, [kept], equation.outvars, equation),
        kept,
    )


def _call(function: Any, operands: Any, results: Any, like: JaxprEqn) -> JaxprEqn:
    """The rule may give only one equation for each pass."""
    (equation,) = equations_of(jax.jit(function), operands, results, like)
    return equation


jax_internals.register_rule("checkpoint", product_p, split_under_checkpoint)
