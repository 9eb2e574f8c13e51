"""The rows that show what `batch_invariant=True` costs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jax_ltblas as lt
from jax_ltblas._autotune.samples import Operand
from jax_ltblas._bench.language import rms_norm, rotated
from jax_ltblas._bench.row import KINDS, Row
from jax_ltblas._core.dtypes import BF16, F32, I32

# These are N and K of Llama-3-8B's weights, with q, k and v joined, and gate and up.
SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
ROW_COUNTS = 1, 16, 128, 2048, 8192
_WITHOUT_FFI = "no library keeps the promise"


class Llama(NamedTuple):
    """A Llama-style model in plain `jnp`, with a cache. By default it has Llama-3-8B's layers."""

    layers: int = 8
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    shared_heads: int = 8
    words: int = 32000
    cache: int = 1024

    def weights(self, dtype: Any) -> Any:
        width, hidden = self.width, self.hidden
        joined = width // self.heads * (self.heads + 2 * self.shared_heads)
        layer = (width, joined), (width, width), (width, 2 * hidden), (hidden, width)
        like = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
        return like((self.words, width)), [list(map(like, layer)) for _ in range(self.layers)]

    def empty_cache(self, batch: int, dtype: Any) -> list[list[jax.Array]]:
        shape = batch, self.shared_heads, self.cache, self.width // self.heads
        return [[jnp.zeros(shape, dtype) for _ in "kv"] for _ in range(self.layers)]

    def logits(self, weights: Any, tokens: jax.Array, cache: Any, start: Any) -> tuple[Any, Any]:
        """Takes `[batch, length]` tokens from a position on, and also gives the new cache."""
        (embedding, layers), filled = weights, []
        x = embedding[tokens]
        for (qkv, out, up, down), own in zip(layers, cache, strict=True):
            attended, own = self._attention(rms_norm(x) @ qkv, own, start)
            x += attended @ out
            gate, raised = jnp.split(rms_norm(x) @ up, 2, -1)
            x += (jax.nn.silu(gate) * raised) @ down
            filled.append(own)
        return rms_norm(x) @ embedding.T, filled

    def _attention(self, qkv: jax.Array, cache: Any, start: Any) -> tuple[jax.Array, Any]:
        (batch, length, _), size = qkv.shape, self.width // self.heads
        ends = self.heads, self.heads + self.shared_heads
        q, k, v = jnp.split(qkv.reshape(batch, length, -1, size), ends, 2)
        keys, values = (
            lax.dynamic_update_slice_in_dim(old, new.swapaxes(1, 2), start, 2)
            for old, new in zip(cache, (rotated(k, start), v), strict=True)
        )
        q = rotated(q, start).reshape(batch, length, self.shared_heads, -1, size)
        scores = jnp.einsum("btghd,bgsd->bghts", q, keys).astype(F32) * size**-0.5
        is_seen = jnp.arange(self.cache) <= start + jnp.arange(length)[:, None]
        shares = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)).astype(qkv.dtype)
        attended = jnp.einsum("bghts,bgsd->btghd", shares, values)
        return attended.reshape(batch, length, self.width), [keys, values]


def _invariantly(f: Callable[..., Any]) -> Callable[..., Any]:
    return lt.options(batch_invariant=True)(lt.accelerate(f))


def product_row(m: int, n: int, k: int) -> Row:
    operands = Operand((m, k), BF16), Operand((k, n), BF16, k**-0.5)
    ours = _invariantly(jnp.matmul)
    name = f"invariant {m}x{n}x{k}"
    return Row(
        name, KINDS["bf16"], operands, 2 * m * n * k, jnp.matmul, ours, without_ffi=_WITHOUT_FFI
    )


def decoding_row(model: Llama, batch: int) -> Row:
    arrays = model.weights(BF16), jax.eval_shape(lambda: model.empty_cache(batch, BF16))
    leaves, structure = jax.tree.flatten(arrays)

    def step(tokens: jax.Array, *leaves: jax.Array) -> jax.Array:
        weights, cache = jax.tree.unflatten(structure, leaves)
        return model.logits(weights, tokens, cache, tokens[0, 0] % model.cache)[0]

    return Row(
        f"invariant decoding, {model.layers} layers, batch {batch}",
        KINDS["bf16"]._replace(tolerance=5e-2),
        (
            Operand((batch, 1), I32, indexes=model.words),
            *(Operand(x.shape, BF16, x.shape[0] ** -0.5 if x.ndim == 2 else 1) for x in leaves),
        ),
        2 * batch * sum(x.size for x in jax.tree.leaves(arrays[0])),
        step,
        _invariantly(step),
        without_ffi=_WITHOUT_FFI,
    )


def invariant_rows() -> list[Row]:
    return [
        *(product_row(m, *shape) for m in ROW_COUNTS for shape in SHAPES),
        *(decoding_row(Llama(), batch) for batch in (1, 16)),
    ]
