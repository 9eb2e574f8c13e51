"""Random operands, in enough copies that none is still in L2 when its turn comes again."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._bench.row import Operand

OperandSet = tuple[jax.Array, ...]

_ROTATION_BYTES = 256 * 2**20
_MAX_SETS = 1024
_POOL_LENGTH = 4_194_301  # a prime, so that rows do not repeat


def count_bytes(arrays: Sequence[Operand | jax.Array]) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


@functools.cache
def _pool() -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(_POOL_LENGTH, np.float32))


def _draw(operand: Operand, pool: jax.Array, start: jax.Array) -> jax.Array:
    """Reads a pool, so that no random generator has to compile for each new shape."""
    if jnp.issubdtype(operand.dtype, jnp.complexfloating):
        real = operand._replace(dtype=np.finfo(operand.dtype).dtype)
        return jax.lax.complex(_draw(real, pool, start), _draw(real, pool, start + 1))
    index = (jnp.arange(math.prod(operand.shape), dtype=jnp.uint32) + start) % _POOL_LENGTH
    values = pool[index].reshape(operand.shape)
    if jnp.issubdtype(operand.dtype, jnp.integer):
        return jnp.clip(jnp.round(40 * values), -127, 127).astype(operand.dtype)
    # Dividing fills the mantissa of types wider than the pool's.
    wide = jnp.float64 if operand.dtype.itemsize > 4 else jnp.float32
    return (values.astype(wide) / (1.001 / operand.deviation)).astype(operand.dtype)


def operand_sets(operands: Sequence[Operand]) -> list[OperandSet]:
    @jax.jit
    def draw(pool: jax.Array, starts: jax.Array) -> OperandSet:
        return tuple(_draw(operand, pool, starts[i]) for i, operand in enumerate(operands))

    count = min(_ROTATION_BYTES // count_bytes(operands) + 2, _MAX_SETS)
    starts = np.random.default_rng(1).integers(_POOL_LENGTH, size=(count, len(operands)))
    return [draw(_pool(), row) for row in starts.astype(np.uint32)]
