"""Derivative rules. They bind the product primitive again, so every order stays on the handlers."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval

from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.options import Options
from jax_ltblas._ops.matmul.plain import ACTIVATIONS, spread
from jax_ltblas._ops.matmul.primitive import bind_product, product_p
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, Terms, positions, without


def _scaled_product(
    product: Product, options: Options, lhs: jax.Array, rhs: jax.Array, alpha: Any
) -> jax.Array:
    """`alpha * lhs @ rhs`: the form that is linear in each operand, and so can be transposed."""
    labels = product.terms.alpha
    linear = product.replace(terms=Terms(labels), activation=None, keeps_preactivation=False)
    return bind_product(linear, options, lhs, rhs, *[alpha] * isinstance(labels, tuple))[0]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, product: Product, options: Options
) -> tuple[Sequence[jax.Array], Sequence[Any]]:
    # ReLU's slope shows in its output; GELU's needs its input.
    forward = product.replace(keeps_preactivation=product.activation == "gelu")
    results = bind_product(forward, options, *primals)
    tangents = [None if _is_zero(tangent) else tangent for tangent in tangents]
    parts = _product_tangents(product, options, primals, tangents)
    parts += _sum_tangents(product, primals[2:], tangents[2:], like=results[0])
    count = 1 + product.keeps_preactivation
    if not parts:
        return results[:count], [ad.Zero(jax.typeof(results[0]).to_tangent_aval())] * count
    before = functools.reduce(operator.add, parts)
    if product.activation is None:
        return results, [before]
    after = _activation_tangent(product.activation, results[-1], before)
    return results[:count], [after, before][:count]


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


# The checkpoint makes a gradient save `x` alone, and recompute the slope from it.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
def _activation_tangent(activation: Activation, x: jax.Array, tangent: jax.Array) -> jax.Array:
    return jax.jvp(ACTIVATIONS[activation], (x,), (tangent,))[1]


def _product_tangents(
    product: Product, options: Options, primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> list[jax.Array]:
    lhs, rhs, *arrays = primals
    alpha = product.terms.filled(arrays).alpha
    parts = []
    if tangents[0] is not None:
        tangent, labels = _as_stored(tangents[0], lhs, product.lhs)
        parts.append(_scaled_product(product.replace(lhs=labels), options, tangent, rhs, alpha))
    if tangents[1] is not None:
        tangent, labels = _as_stored(tangents[1], rhs, product.rhs)
        parts.append(_scaled_product(product.replace(rhs=labels), options, lhs, tangent, alpha))
    if isinstance(product.terms.alpha, tuple) and tangents[2] is not None:
        parts.append(_scaled_product(product, options, lhs, rhs, tangents[2]))
    return parts


def _as_stored(tangent: jax.Array, primal: jax.Array, labels: Labels) -> tuple[jax.Array, Labels]:
    """Undoes the transpose in `matmul(x, w.T)`, so that w's gradient is written in w's own order.

    XLA cancels this transpose against the caller's.
    """
    permutation = jax_internals.traced_permutation(primal)
    if permutation is None:
        return tangent, labels
    inverse = positions(range(len(labels)), permutation)
    return lax.transpose(tangent, inverse), tuple(labels[axis] for axis in inverse)


def _sum_tangents(
    product: Product, arrays: Sequence[jax.Array], tangents: Sequence[Any], like: jax.Array
) -> list[jax.Array]:
    labels = product.terms
    terms, tangent = labels.filled(arrays), labels.filled(tangents)
    wide = jax.ShapeDtypeStruct(like.shape, scale_dtype(like.dtype))

    def scaled_addend(beta: Any, addend: jax.Array) -> jax.Array:
        if beta is None:
            return spread(addend, labels.addend, product, like)
        scale = spread(beta, labels.beta, product, wide)
        return (scale * spread(addend, labels.addend, product, wide)).astype(like.dtype)

    parts = []
    if tangent.addend is not None:
        parts.append(scaled_addend(terms.beta, tangent.addend))
    if isinstance(labels.beta, tuple) and tangent.beta is not None:
        parts.append(scaled_addend(tangent.beta, terms.addend))
    if tangent.bias is not None:
        parts.append(spread(tangent.bias, labels.bias, product, like))
    return parts


def _transpose(
    cotangents: Sequence[Any], *operands: Any, product: Product, options: Options
) -> list[jax.Array | None]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    if len(linear) != 1 or product.epilogue_steps not in ([], ["alpha"]):
        raise TypeError(
            "only a product with no addend, bias or activation is linear, and in one operand at a "
            "time; use jax.vjp instead of jax.linear_transpose"
        )
    (index,), (cotangent,) = linear, cotangents
    results: list[jax.Array | None] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        aval = operands[index].aval.to_ct_aval()
        if index == 2:
            value = _alpha_cotangent(product, options, cotangent, *operands[:2])
        else:
            value = _operand_cotangent(product, options, cotangent, operands, index, aval)
        results[index] = jax_internals.with_weak_type(value, aval.dtype, aval.weak_type)
    return results


def _operand_cotangent(
    product: Product,
    options: Options,
    cotangent: jax.Array,
    operands: Sequence[Any],
    index: int,
    aval: Any,
) -> jax.Array:
    labels, alpha = product.terms.alpha, product.terms.filled(operands[2:]).alpha
    if isinstance(labels, tuple) and labels:
        # A mapped alpha may vary along an axis that this product sums over.
        wide = cotangent.astype(scale_dtype(cotangent.dtype))
        cotangent = (spread(alpha, labels, product, wide) * wide).astype(cotangent.dtype)
        labels = None
    backward = product.replace(
        terms=Terms(labels), out_sharding=jax_internals.explicit_sharding(aval)
    )
    if index == 0:
        backward = backward.replace(lhs=product.out, out=product.lhs)
        return _scaled_product(backward, options, cotangent, operands[1], alpha)
    backward = backward.replace(rhs=product.out, out=product.rhs)
    return _scaled_product(backward, options, operands[0], cotangent, alpha)


def _alpha_cotangent(
    product: Product, options: Options, cotangent: jax.Array, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    (bare,) = bind_product(product.without_epilogue(), options, lhs, rhs)
    summed = positions(without(product.out, product.terms.alpha), product.out)
    return jnp.sum(cotangent.astype(bare.dtype) * bare, summed)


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


ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
partial_eval.dce_rules[product_p] = _drop_unused_preactivation
