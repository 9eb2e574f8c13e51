"""What `convert` makes of Flax's `Embed`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jax_ltblas._core.options import Implementation, options
from jax_ltblas._ops.products import dot_general
from jax_ltblas.nnx._frozen import frozen_product, is_frozen, refuse_if_thawed
from jax_ltblas.nnx._linear import trained_product, trains_in_8_bits


class Embed(nnx.Embed):
    """Flax's layer, whose `attend` is a `Linear` by the transposed table. `convert` makes it."""

    implementation: Implementation | None
    quantizes_inputs: bool
    precision: lax.PrecisionLike

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not is_frozen(self):
            refuse_if_thawed(self)
            return super().__call__(inputs, out_sharding)
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"Embed: inputs must be integers, not {inputs.dtype}")
        indices, count = jnp.asarray(inputs, int), self.num_embeddings
        rows = self.embedding.get_value()[indices].astype(self.dtype)
        if count > 1:
            # Flax gives NaN for a token outside the table, where indexing takes the nearest row.
            rows = jnp.where(((-count <= indices) & (indices < count))[..., None], rows, jnp.nan)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        with options(implementation=self.implementation):
            if is_frozen(self):
                table = self.embedding.get_value()
                return frozen_product(self, query, table.mT, out_sharding=out_sharding)
            refuse_if_thawed(self)
            table, last = self.embedding[...], query.ndim - 1
            if trains_in_8_bits(self):
                return trained_product(self, query, table.T, None, [last], out_sharding)
            query, table = self.promote_dtype((query, table), dtype=self.dtype)
            numbers = ((last,), (1,)), ((), ())
            return dot_general(query, table, numbers, self.precision, out_sharding=out_sharding)
