"""The description that the sparse product's primitive carries, and its meaning in dense terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._core.dtypes import F32
from jax_ltblas._ops.matmul.product import DEFAULT, Product
from jax_ltblas._ops.scaled.plain import times_both
from jax_ltblas._ops.sparse.storage import Storage


class Layer(NamedTuple):
    """`relu(x @ w * column_scale * token_scale + bias)`, on these operands:

    - `x[*stack, *tokens, K]`, in the weight's type, and the compressed weight
    - if it is scaled, `column_scale[*stack, N or 1]`, and `token_scale[*stack]` or
      `[*stack, *tokens]`, both f32
    - if it has one, `bias[*stack, N]`, in the result's type
    """

    storage: Storage
    stack_rank: int
    dtype: np.dtype
    is_scaled: bool = False
    has_bias: bool = False
    has_relu: bool = False
    # Whether the library's FP8 sums serve as they are. It keeps them whole in a short accumulator.
    allows_fast_sums: bool = True

    def finish(self, sums: jax.Array, *extras: jax.Array) -> jax.Array:
        """From `x @ w` and the operands after the weight."""

        def by_column(x: jax.Array) -> jax.Array:
            return jnp.expand_dims(x, range(self.stack_rank, sums.ndim - 1))

        y = sums
        if self.is_scaled:
            columns, tokens = extras[:2]
            by_token = jnp.expand_dims(tokens, range(tokens.ndim, sums.ndim))
            y = times_both(y.astype(F32), by_column(columns), by_token)
        if self.has_bias:
            y += by_column(extras[-1]).astype(y.dtype)
        y = y.astype(self.dtype)
        return jax.nn.relu(y) if self.has_relu else y

    def dense_product(self, x_rank: int, dtype: np.dtype) -> Product:
        """`x @ w[*stack, K, N]`."""
        *outer, k, n = range(x_rank + 1)
        return Product((*outer, k), (*outer[: self.stack_rank], k, n), (*outer, n), dtype, DEFAULT)
