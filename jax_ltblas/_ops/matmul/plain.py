"""A product in plain JAX: its meaning, and what runs wherever the handlers do not."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._ops.matmul.product import Activation, Labels, Product, positions


def _gelu(x: jax.Array) -> jax.Array:
    # In 16 bits, 1 + tanh would cancel to noise for negative x.
    return jax.nn.gelu(x.astype(scale_dtype(x.dtype))).astype(x.dtype)


# Without the checkpoints, a gradient would save up to five arrays of the result's size.
ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.checkpoint(jax.nn.relu, prevent_cse=False),
    "gelu": jax.checkpoint(_gelu, prevent_cse=False),
}


def plain_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product
) -> list[jax.Array]:
    value = _contract(lhs, rhs, product.without_epilogue())
    if product.epilogue_steps and jnp.issubdtype(product.dtype, jnp.integer):
        # On a GPU, XLA has counted a small int8 product twice when fusing it with its epilogue.
        value = lax.optimization_barrier(value)
    return apply_epilogue(value, *terms, product=product)


def _contract(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    contracted, batch = product.contracted, product.batch
    natural_order = batch + product.lhs_free + product.rhs_free
    sharding = product.out_sharding
    if sharding is not None:
        axes = (sharding.spec.partitions[i] for i in positions(natural_order, product.out))
        sharding = sharding.update(spec=sharding.spec.update(partitions=tuple(axes)))
    result = lax.dot_general(
        lhs,
        rhs,
        (
            (positions(contracted, product.lhs), positions(contracted, product.rhs)),
            (positions(batch, product.lhs), positions(batch, product.rhs)),
        ),
        precision=product.precision,
        preferred_element_type=product.dtype,
        out_sharding=sharding,
    )
    return lax.transpose(result, positions(product.out, natural_order))


def spread(term: Any, labels: Labels | complex, product: Product, like: Any) -> jax.Array:
    """A term, constant or not, broadcast to the shape and cast to the type of `like`."""
    axes = positions(labels, product.out) if isinstance(labels, tuple) else ()
    return lax.broadcast_in_dim(
        jnp.asarray(term).astype(like.dtype), like.shape, axes, out_sharding=product.out_sharding
    )


def apply_epilogue(value: jax.Array, *arrays: jax.Array, product: Product) -> list[jax.Array]:
    """The results, from the bare product and the terms that are arrays."""
    labels, terms = product.terms, product.terms.filled(arrays)
    whole = functools.partial(spread, product=product, like=value)
    if terms.alpha is not None:
        value = whole(terms.alpha, labels.alpha) * value
    if terms.addend is not None:
        addend = whole(terms.addend, labels.addend)
        value += addend if terms.beta is None else whole(terms.beta, labels.beta) * addend
    if terms.bias is not None:
        value += whole(terms.bias, labels.bias)
    value = value.astype(product.dtype)
    if product.activation is None:
        return [value]
    activated = ACTIVATIONS[product.activation](value)
    return [activated, value] if product.keeps_preactivation else [activated]
