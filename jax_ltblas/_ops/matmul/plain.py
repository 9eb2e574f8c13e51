"""A product in plain JAX: its meaning, and what runs wherever the handlers do not."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ltblas._core.dtypes import BF16, F32, I8, I32, scale_dtype
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, positions

_INT8_INSTRUCTION_DEPTH = 32
# Sums of this many int8 products stay below 2**24, so f32 holds them exactly.
_EXACT_F32_DEPTH = 512
# Up to this many multiplications, a launch takes the time, so f32 costs next to nothing.
_TINY_MULTIPLICATIONS = 2**24


def _gelu(x: jax.Array) -> jax.Array:
    # In 16 bits, 1 + tanh would cancel to noise for negative x.
    return jax.nn.gelu(x.astype(scale_dtype(x.dtype))).astype(x.dtype)


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
}


def plain_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product
) -> list[jax.Array]:
    bare = product.without_epilogue()
    is_widened = lhs.dtype == rhs.dtype == product.dtype == BF16 and bare.dtype == F32
    sums = (bf16_sums_in_f32 if is_widened else _contract)(lhs, rhs, bare)
    return apply_epilogue(sums, *terms, product=product)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def bf16_sums_in_f32(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Of operands that bf16 holds. On a CPU, XLA lacks some layouts from bf16 to f32."""

    def through(dtype: np.dtype) -> Callable[..., jax.Array]:
        return lambda a, b: _contract(a.astype(dtype), b.astype(dtype), product)

    return lax.platform_dependent(lhs, rhs, cpu=through(F32), default=through(BF16))


def _risks_faulty_int8_kernel(lhs: jax.Array, rhs: jax.Array, product: Product) -> bool:
    """On an H100, one of XLA's kernels returns twice the product. It was seen on small ones."""
    k = math.prod(lhs.shape[axis] for axis in positions(product.contracted, product.lhs))
    integers = lhs.dtype == rhs.dtype == I8 and jnp.issubdtype(product.dtype, jnp.signedinteger)
    if not integers or not isinstance(k, int) or k > _EXACT_F32_DEPTH:
        return False
    columns = (rhs.shape[axis] for axis in positions(product.rhs_free, product.rhs))
    multiplications = math.prod((*lhs.shape, *columns))
    is_tiny = isinstance(multiplications, int) and multiplications <= _TINY_MULTIPLICATIONS
    return is_tiny or k < _INT8_INSTRUCTION_DEPTH


def _contract(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    if _risks_faulty_int8_kernel(lhs, rhs, product):
        sums = _contract(lhs.astype(F32), rhs.astype(F32), product.replace(dtype=F32))
        return sums.astype(I32).astype(product.dtype)
    if product.rhs_first:
        swapped = product.replace(lhs=product.rhs, rhs=product.lhs, rhs_first=False)
        return _contract(rhs, lhs, swapped)
    natural_order = product.batch + product.lhs_free + product.rhs_free
    result = lax.dot_general(
        lhs,
        rhs,
        product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.dtype,
        out_sharding=product.sharding_along(natural_order),
    )
    return lax.transpose(result, positions(product.out, natural_order))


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
