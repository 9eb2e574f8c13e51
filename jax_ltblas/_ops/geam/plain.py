"""A sum in plain JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._ops.geam.summands import Form, Summand, join
from jax_ltblas._ops.matmul.epilogue import scale_addend


def plain_sum(*operands: jax.Array, form: Form) -> list[jax.Array]:
    summands = join(form, operands)
    if len(form) == 1 and form[0].scale is None:
        return [oriented(summands[0])]
    return [functools.reduce(operator.add, map(_scaled, summands)).astype(operands[0].dtype)]


def oriented(summand: Summand) -> jax.Array:
    return jnp.matrix_transpose(summand.matrix) if summand.transposed else summand.matrix


def _scaled(summand: Summand) -> jax.Array:
    x, scale = oriented(summand).astype(scale_dtype(summand.matrix.dtype)), summand.scale
    if scale is None:
        return x
    if not isinstance(scale, jax.Array):
        scale = np.asarray(scale).astype(x.dtype)
        if scale != 0:
            return scale * x
    sharding = explicit_sharding(jax.typeof(x))
    spread = lax.broadcast_in_dim(scale, x.shape, range(scale.ndim), out_sharding=sharding)
    return scale_addend(spread, x)
