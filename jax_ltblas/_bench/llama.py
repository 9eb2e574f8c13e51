"""One decoder layer of Llama 3 8B in plain Flax, and its rows in the benchmark."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ltblas._bench.flax_models import normal, packed, with_random_weights
from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._core.dtypes import BF16, E4M3, F32
from jax_ltblas._ops.matmul.product import FAST_FP8_PRESETS
from jax_ltblas._ops.sparse.api import prune
from jax_ltblas.nnx import convert

# Against unquantised operands, through up to eight products in a row.
_KIND = Kind(E4M3, "default", BF16, 0.15)
_ROPE_BASE = 500_000
# At its power limit the card's clock swings.
_ROUNDS = 15


class Size(NamedTuple):
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    shared_heads: int = 8
    sequences: int = 1
    length: int = 8192

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def weights(self) -> int:
        return self.width * (
            3 * self.hidden + 2 * (self.width + self.shared_heads * self.head_size)
        )

    def forward_flops(self, density: float) -> int:
        """At FP8's rate. Causal attention does half of two products, at half that rate."""
        tokens = self.sequences * self.length
        return round(2 * tokens * (density * self.weights + 2 * self.width * self.length))


def _rotated(x: jax.Array) -> jax.Array:
    _, length, _, size = x.shape
    angles = jnp.arange(length)[:, None, None] * _ROPE_BASE ** (-jnp.arange(0, size, 2) / size)
    (first, second), cos, sin = jnp.split(x.astype(F32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        BF16
    )


class DecoderLayer(nnx.Module):
    def __init__(self, size: Size) -> None:
        shared: dict[str, Any] = {"dtype": BF16, "param_dtype": BF16, "rngs": nnx.Rngs(0)}
        norm = functools.partial(nnx.RMSNorm, size.width, epsilon=1e-5, **shared)
        general: Any = functools.partial(nnx.LinearGeneral, use_bias=False, **shared)
        linear: Any = functools.partial(nnx.Linear, use_bias=False, **shared)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.query = general(size.width, (size.heads, size.head_size))
        self.key = general(size.width, (size.shared_heads, size.head_size))
        self.value = general(size.width, (size.shared_heads, size.head_size))
        self.out = general((size.heads, size.head_size), size.width, axis=(-2, -1))
        self.gate, self.up = linear(size.width, size.hidden), linear(size.width, size.hidden)
        self.down = linear(size.hidden, size.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.attention_norm(x)
        attended = jax.nn.dot_product_attention(
            *(_rotated(self.query(normed)), _rotated(self.key(normed)), self.value(normed)),
            is_causal=True,
            implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        )
        return self.with_mlp(x + self.out(attended))

    def with_mlp(self, x: jax.Array) -> jax.Array:
        normed = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


def _operands(size: Size, is_pruned: bool, conversion: dict[str, Any]) -> tuple[Any, ...]:
    flaxs = with_random_weights(functools.partial(DecoderLayer, size))
    if is_pruned:
        for name in ("query", "key", "value", "out", "gate", "up", "down"):
            kernel = getattr(flaxs, name).kernel
            matrix = kernel[...].reshape(size.hidden if name == "down" else size.width, -1)
            kernel.set_value(prune(matrix).reshape(kernel.shape))
    convert(ours := nnx.clone(flaxs), **conversion)
    x, cotangent = (
        normal((size.sequences, size.length, size.width), BF16, seed=seed) for seed in (100, 101)
    )
    return packed(flaxs), packed(ours), x, cotangent


def _forward(layer: Callable[[], DecoderLayer], x: jax.Array, _: jax.Array) -> jax.Array:
    return layer()(x)


def _both_passes(layer: Callable[[], DecoderLayer], x: jax.Array, cotangent: jax.Array) -> Any:
    y, pullback = jax.vjp(lambda layer, x: layer(x), layer(), x)
    return y, jax.tree.leaves(pullback(cotangent))


def _row(name: str, step: Callable[..., Any], flops: int, operands: Callable[[], Any]) -> Row:
    return Row(
        name,
        _KIND,
        (),
        flops,
        lambda flaxs, _, *rest: step(flaxs, *rest),
        lambda _, ours, *rest: step(ours, *rest),
        pytorch=None,
        rounds=_ROUNDS,
        make_operands=operands,
    )


def llama_rows(size: Size) -> list[Row]:
    """XLA's column is the same layer, with the same weights, dense in bf16."""
    sparse = {"quantize": E4M3, "quantize_inputs": True, "sparsify": True}
    fast = sparse | {"precision": FAST_FP8_PRESETS[0]}
    name = f"Llama-3-8B layer, {size.sequences}x{size.length} tokens"
    return [
        _row(
            f"{name} and gradient, fp8_row against bf16",
            _both_passes,
            3 * size.forward_flops(1),
            functools.partial(_operands, size, False, {"recipe": "fp8_row"}),
        ),
        *(
            _row(
                f"{name}, {form} against bf16",
                _forward,
                size.forward_flops(0.5),
                functools.partial(_operands, size, True, conversion),
            )
            for form, conversion in (("sparse fp8", sparse), ("sparse fp8 fast sums", fast))
        ),
    ]
