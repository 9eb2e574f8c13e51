"""Forward mode. It binds the product primitive again, so every order stays on the handlers."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.epilogue import ACTIVATIONS, unless_ignored
from jax_ltblas._ops.matmul.primitive import bind_product, product_p
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, Terms, positions
from jax_ltblas._ops.matmul.sums import spread_term
from jax_ltblas._primitive.derivatives import Jvp, define_jvp


def scaled_product(
    product: Product, options: Options, lhs: jax.Array, rhs: jax.Array, alpha: Any
) -> jax.Array:
    """`alpha * lhs @ rhs`, without the rest of the product's epilogue."""
    labels = product.terms.alpha
    linear = product.replace(terms=Terms(labels), activation=None, keeps_preactivation=False)
    return bind_product(linear, options, lhs, rhs, *[alpha] * isinstance(labels, tuple))[0]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, product: Product, options: Options
) -> Jvp:
    lhs, lhs_dot, lhs_labels = _as_stored(primals[0], tangents[0], product.lhs)
    rhs, rhs_dot, rhs_labels = _as_stored(primals[1], tangents[1], product.rhs)
    product, arrays = product.replace(lhs=lhs_labels, rhs=rhs_labels), primals[2:]

    # ReLU's slope shows in its output; GELU's needs its input.
    forward = product.replace(keeps_preactivation=product.activation == "gelu")
    results = bind_product(forward, options, lhs, rhs, *arrays)

    alpha, parts = product.terms.filled(arrays).alpha, []
    if lhs_dot is not None:
        parts.append(scaled_product(product, options, lhs_dot, rhs, alpha))
    if rhs_dot is not None:
        parts.append(scaled_product(product, options, lhs, rhs_dot, alpha))
    if isinstance(product.terms.alpha, tuple) and tangents[2] is not None:
        parts.append(scaled_product(product, options, lhs, rhs, tangents[2]))
    parts += sum_tangents(product, options, arrays, tangents[2:], like=results[0])

    count = 1 + product.keeps_preactivation
    before = functools.reduce(operator.add, parts)
    if product.activation is None:
        return results, [before]
    after = _activation_tangent(product.activation, results[-1], before)
    return results[:count], [after, before][:count]


# The checkpoint makes a gradient save `x` alone, and recompute the slope from it.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
def _activation_tangent(activation: Activation, x: jax.Array, tangent: jax.Array) -> jax.Array:
    return jax.jvp(ACTIVATIONS[activation], (x,), (tangent,))[1]


def _as_stored(primal: jax.Array, tangent: Any, labels: Labels) -> tuple[jax.Array, Any, Labels]:
    """Undoes the transpose in `matmul(x, w.T)`.

    The backward pass then saves w and not a transposed copy, and writes w's gradient in w's own
    order: XLA cancels the tangent's two transposes.
    """
    if (found := jax_internals.traced_transpose(primal)) is None:
        return primal, tangent, labels
    source, permutation = found
    inverse = positions(range(len(labels)), permutation)
    tangent = None if tangent is None else lax.transpose(tangent, inverse)
    return source, tangent, tuple(labels[axis] for axis in inverse)


def sum_tangents(
    product: Product,
    options: Options,
    arrays: Sequence[Any],
    tangents: Sequence[Any],
    like: jax.Array,
) -> list[jax.Array]:
    """The parts of the tangent of `beta * addend + bias`; a tangent that is None adds none."""
    labels, spread = product.terms, functools.partial(spread_term, options)
    terms, tangent = labels.filled(arrays), labels.filled(tangents)
    wide = jax.ShapeDtypeStruct(like.shape, scale_dtype(like.dtype))
    parts = []
    if tangent.addend is not None:
        part = spread(tangent.addend, labels.addend, product, wide)
        if terms.beta is not None:
            beta = spread(terms.beta, labels.beta, product, wide)
            if isinstance(labels.beta, tuple) and not ad.is_undefined_primal(terms.addend):
                part = unless_ignored(
                    beta, spread(terms.addend, labels.addend, product, wide), part
                )
            part = beta * part
        parts.append(part)
    if isinstance(labels.beta, tuple) and tangent.beta is not None:
        addend = spread(terms.addend, labels.addend, product, wide)
        parts.append(spread(tangent.beta, labels.beta, product, wide) * addend)
    if tangent.bias is not None:
        parts.append(spread(tangent.bias, labels.bias, product, like))
    return [part.astype(like.dtype) for part in parts]


def _drop_unused_preactivation(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    if not all(used):
        product = equation.params["product"].replace(keeps_preactivation=False)
        if not used[0]:
            product = product.replace(activation=None)
        equation = equation.replace(
            outvars=[equation.outvars[used.index(True)]],
            params={**equation.params, "product": product},
        )
    return [True] * len(equation.invars), equation


define_jvp(product_p, _jvp)
jax_internals.register_rule("dce", product_p, _drop_unused_preactivation)
