"""Layers that are stacked and run under `scan`, as in most language models in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ltblas._accelerate.api import accelerate
from jax_ltblas._bench.flax_models import normal, packed, with_random_weights
from jax_ltblas._bench.llama import DecoderLayer, Size
from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._core.dtypes import BF16, E4M3
from jax_ltblas.nnx import convert

# Rounding errors add up from layer to layer.
_BF16, _FP8 = Kind(BF16, "default", BF16, 5e-2), Kind(E4M3, "default", BF16, 0.3)
_ROUNDS = 15
_HEAD_SIZE = 128


class _ProductsAlone(DecoderLayer):
    """With no attention, and so no keys or values."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.with_mlp(x + self.out(self.query(self.attention_norm(x))))


def of_width(width: int, tokens: int) -> Size:
    """With the proportions of Llama 3 8B."""
    heads = max(width // _HEAD_SIZE, 1)
    return Size(width, 7 * width // 2, heads, max(heads // 4, 1), 1, tokens)


def _operands(kind: type[DecoderLayer], size: Size, layers: int, in_fp8: bool) -> tuple[Any, ...]:
    def stacked(x: jax.Array) -> jax.Array:
        return jax.vmap(lambda shift: jnp.roll(x, shift, 0))(jnp.arange(layers))

    layer = with_random_weights(functools.partial(kind, size))
    flaxs = ours = jax.tree.map(jax.jit(stacked), layer)
    if in_fp8:
        convert(ours := nnx.clone(flaxs), quantize=E4M3, quantize_inputs=True)
    return packed(flaxs), packed(ours), normal((1, size.length, size.width), BF16, seed=100)


def _forward(stack: DecoderLayer, x: jax.Array) -> jax.Array:
    return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)


def _both_passes(forward: Callable[..., jax.Array], stack: DecoderLayer, x: jax.Array) -> Any:
    y, pullback = jax.vjp(forward, stack, x)
    return y, jax.tree.leaves(pullback(x))


def scanned_row(
    size: Size, layers: int, *, in_fp8: bool = False, trains: bool = False, attends: bool = True
) -> Row:
    """XLA's column has the same layers, in bf16."""

    def step(forward: Callable[..., jax.Array], stack: Any, x: jax.Array) -> Any:
        return _both_passes(forward, stack(), x) if trains else forward(stack(), x)

    name = f"scan of {layers} layers of width {size.width}, {size.length} tokens"
    # The count is of FP8's rate, at which attention takes twice its operations.
    attention = 2 * size.width * size.length**2 * (1 + in_fp8) * attends
    weights = size.weights - 2 * size.width * size.shared_heads * size.head_size * (not attends)
    flops = layers * (2 * size.length * weights + attention)
    kind = DecoderLayer if attends else _ProductsAlone
    return Row(
        name
        + ", no attention" * (not attends)
        + " and gradient" * trains
        + ", fp8 against bf16" * in_fp8,
        _FP8 if in_fp8 else _BF16,
        (),
        flops * (3 if trains else 1),
        lambda flaxs, _, x: step(_forward, flaxs, x),
        lambda _, ours, x: step(accelerate(_forward), ours, x),
        pytorch=None,
        rounds=_ROUNDS,
        # Each column reads only its own copy of the weights.
        reread_bytes=-2 * layers * (2 * size.weights - weights),
        make_operands=functools.partial(_operands, kind, size, layers, in_fp8),
    )


def scanned_rows() -> list[Row]:
    return [
        *(scanned_row(of_width(4096, tokens), 8) for tokens in (1, 16, 128)),
        *(scanned_row(of_width(4096, tokens), 8, attends=False) for tokens in (1, 16, 128)),
        scanned_row(of_width(4096, 16), 8, in_fp8=True),
        *(scanned_row(of_width(width, 16), 32) for width in (512, 1024, 1536, 2048)),
        scanned_row(of_width(8192, 16), 4),
        scanned_row(of_width(1024, 4096), 8, trains=True),
        scanned_row(of_width(4096, 4096), 4, trains=True),
    ]
