"""What the benchmark's language models share, in plain `jnp`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ltblas as lt
from jax_ltblas._autotune.samples import Operand
from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._core.dtypes import BF16, F32

# Gradients that have passed through many layers in bf16 differ by more than one product does.
_KIND = Kind(BF16, "default", BF16, 5e-2)
_ROPE_BASE = 500_000


def rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotated(x: jax.Array, start: Any = 0) -> jax.Array:
    _, length, _, size = x.shape
    positions = start + jnp.arange(length)[:, None, None]
    angles = positions * _ROPE_BASE ** (-jnp.arange(0, size, 2) / size)
    (first, second), cos, sin = jnp.split(x.astype(F32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, -1).astype(x.dtype)


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits.astype(F32))
    return -jnp.take_along_axis(log_probabilities, labels[..., None], -1).mean()


def weight(*shape: int) -> Operand:
    return Operand(shape, BF16, 0.02)


def training_row(
    name: str, loss: Callable[..., jax.Array], parameters: Any, tokens: Operand, flops: int
) -> Row:
    """A step is the loss and its gradient. Ours is the same code under `accelerate`."""
    operands, structure = jax.tree.flatten(parameters, lambda x: isinstance(x, Operand))

    def step(loss: Callable[..., jax.Array], tokens: jax.Array, *leaves: jax.Array) -> Any:
        return jax.value_and_grad(loss)(jax.tree.unflatten(structure, leaves), tokens)

    return Row(
        name,
        _KIND,
        (tokens, *operands),
        flops,
        functools.partial(step, loss),
        functools.partial(step, lt.accelerate(loss)),
        is_training_step=True,
        without_ffi="it fuses no MLP and no loss",
    )
