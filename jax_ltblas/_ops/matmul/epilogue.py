"""What follows the sums, in plain JAX: scales, addend, bias and activation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, positions


def _gelu(x: jax.Array) -> jax.Array:
    # In 16 bits, 1 + tanh would cancel to noise for negative x.
    return jax.nn.gelu(x.astype(scale_dtype(x.dtype))).astype(x.dtype)


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
}


def spread(term: Any, labels: Labels | complex, product: Product, like: Any) -> jax.Array:
    """A term, constant or not, broadcast to the shape and cast to the type of `like`."""
    if isinstance(labels, tuple):
        axes = positions(labels, product.out)
    else:
        term, axes = np.asarray(term), ()
    sharding = product.out_sharding
    return lax.broadcast_in_dim(term.astype(like.dtype), like.shape, axes, out_sharding=sharding)


@jax.custom_jvp
def scale_addend(beta: jax.Array, addend: jax.Array) -> jax.Array:
    """`beta * addend`, which ignores the addend where beta is zero, but has its slope there."""
    return jnp.where(beta == 0, jnp.zeros_like(addend), beta * addend)


def unless_ignored(beta: jax.Array, addend: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with zeros where a beta of zero hides an addend that is not finite.

    Derivatives mask no more than this, or their own slope in beta would vanish at zero.
    """
    return jnp.where((beta == 0) & ~jnp.isfinite(addend), jnp.zeros_like(x), x)


@functools.partial(scale_addend.defjvp, symbolic_zeros=True)
def _scale_addend_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (beta, addend), (beta_dot, addend_dot) = primals, tangents
    parts = [] if isinstance(beta_dot, SymbolicZero) else [beta_dot * addend]
    if not isinstance(addend_dot, SymbolicZero):
        parts.append(beta * unless_ignored(beta, addend, addend_dot))
    return beta * unless_ignored(beta, addend, addend), sum(parts[1:], parts[0])


def _addend_term(beta: Any, addend: jax.Array, product: Product, like: Any) -> jax.Array:
    addend = spread(addend, product.terms.addend, product, like)
    if beta is None:
        return addend
    scale = spread(beta, product.terms.beta, product, like)
    return scale_addend(scale, addend) if isinstance(product.terms.beta, tuple) else scale * addend


def apply_epilogue(value: jax.Array, *arrays: jax.Array, product: Product) -> list[jax.Array]:
    """The results, from the bare product and the terms that are arrays."""
    labels, terms = product.terms, product.terms.filled(arrays)
    if terms.alpha is not None:
        value = spread(terms.alpha, labels.alpha, product, value) * value
    if terms.addend is not None:
        value += _addend_term(terms.beta, terms.addend, product, value)
    if terms.bias is not None:
        value += spread(terms.bias, labels.bias, product, value)
    value = value.astype(product.dtype)
    if product.activation is None:
        return [value]
    # Without the checkpoint, a gradient would save up to five arrays of the result's size.
    activated = jax.checkpoint(ACTIVATIONS[product.activation], prevent_cse=False)(value)
    return [activated, value] if product.keeps_preactivation else [activated]
