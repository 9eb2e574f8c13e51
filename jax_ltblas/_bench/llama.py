"""Llama 3's layers in Flax, on random weights, and their rows: alone, and under `scan`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_ltblas as lt
from jax_ltblas._bench.flax_models import normal, packed, with_random_weights
from jax_ltblas._bench.language import causal_attention, rotated
from jax_ltblas._bench.row import Kind, Row, suffixes
from jax_ltblas._core.dtypes import BF16, E4M3

# A layer is compared with an unquantised one, through up to eight products in a row.
_LLAMA_KIND = Kind(E4M3, "default", BF16, 0.15)
# Rounding errors add up from layer to layer.
_SCANNED_BF16, _SCANNED_FP8 = Kind(BF16, "default", BF16, 5e-2), Kind(E4M3, "default", BF16, 0.3)
# At its power limit the card's clock swings, and more rounds even that out.
_LLAMA_ROUNDS = 15
_HEAD_SIZE = 128


def layer_rows() -> list[Row]:
    # Attention gains nothing, and its share of the time grows with the length.
    sizes = LlamaSize(), LlamaSize(sequences=4, length=2048)
    return [row for size in sizes for row in llama_rows(size)]


class LlamaSize(NamedTuple):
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
        """Counts at FP8's rate. Causal attention does half of two products, at half that rate."""
        tokens = self.sequences * self.length
        return round(2 * tokens * (density * self.weights + 2 * self.width * self.length))


class DecoderLayer(nnx.Module):
    """One layer of Llama 3."""

    def __init__(self, size: LlamaSize) -> None:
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
        attended = causal_attention(
            rotated(self.query(normed)), rotated(self.key(normed)), self.value(normed)
        )
        return self.with_mlp(x + self.out(attended))

    def with_mlp(self, x: jax.Array) -> jax.Array:
        normed = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(normed)) * self.up(normed))


def _llama_operands(
    size: LlamaSize, is_pruned: bool, conversion: dict[str, Any]
) -> tuple[Any, ...]:
    flaxs = with_random_weights(functools.partial(DecoderLayer, size))
    if is_pruned:
        for name in ("query", "key", "value", "out", "gate", "up", "down"):
            kernel = getattr(flaxs, name).kernel
            matrix = kernel[...].reshape(size.hidden if name == "down" else size.width, -1)
            kernel.set_value(lt.prune(matrix).reshape(kernel.shape))
    lt.nnx.convert(ours := nnx.clone(flaxs), **conversion)
    x, cotangent = (
        normal((size.sequences, size.length, size.width), BF16, seed=seed) for seed in (100, 101)
    )
    return packed(flaxs), packed(ours), x, cotangent


def _layer_forward(layer: Callable[[], DecoderLayer], x: jax.Array, _: jax.Array) -> jax.Array:
    return layer()(x)


def _layer_both_passes(
    layer: Callable[[], DecoderLayer], x: jax.Array, cotangent: jax.Array
) -> Any:
    y, pullback = jax.vjp(lambda layer, x: layer(x), layer(), x)
    return y, jax.tree.leaves(pullback(cotangent))


def llama_rows(size: LlamaSize) -> list[Row]:
    """The baseline is the same layer, with the same weights, dense in bf16."""

    def row(name: str, step: Callable[..., Any], flops: int, operands: Callable[[], Any]) -> Row:
        return Row(
            name,
            _LLAMA_KIND,
            (),
            flops,
            lambda flaxs, _, *rest: step(flaxs, *rest),
            lambda _, ours, *rest: step(ours, *rest),
            rounds=_LLAMA_ROUNDS,
            make_operands=operands,
            model_bytes=3 * size.weights,
        )

    sparse = {"quantize": E4M3, "quantize_inputs": True, "sparsify": True}
    fast = sparse | {"precision": jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM}
    name = f"Llama-3-8B layer, {size.sequences}x{size.length} tokens"
    return [
        row(
            f"{name} and gradient, fp8_row against bf16",
            _layer_both_passes,
            3 * size.forward_flops(1),
            functools.partial(_llama_operands, size, False, {"recipe": "fp8_row"}),
        ),
        *(
            row(
                f"{name}, {form} against bf16",
                _layer_forward,
                size.forward_flops(0.5),
                functools.partial(_llama_operands, size, True, conversion),
            )
            for form, conversion in (("sparse fp8", sparse), ("sparse fp8 fast sums", fast))
        ),
    ]


class _ProductsAlone(DecoderLayer):
    """A layer with no attention, and so no keys or values."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.with_mlp(x + self.out(self.query(self.attention_norm(x))))


def of_width(width: int, tokens: int) -> LlamaSize:
    """A layer with the proportions of Llama 3 8B."""
    heads = max(width // _HEAD_SIZE, 1)
    return LlamaSize(width, 7 * width // 2, heads, max(heads // 4, 1), 1, tokens)


def _scanned_operands(
    kind: type[DecoderLayer], size: LlamaSize, layers: int, in_fp8: bool
) -> tuple[Any, ...]:
    def stacked(x: jax.Array) -> jax.Array:
        return jax.vmap(lambda shift: jnp.roll(x, shift, 0))(jnp.arange(layers))

    layer = with_random_weights(functools.partial(kind, size))
    flaxs = ours = jax.tree.map(jax.jit(stacked), layer)
    if in_fp8:
        lt.nnx.convert(ours := nnx.clone(flaxs), quantize=E4M3, quantize_inputs=True)
    return packed(flaxs), packed(ours), normal((1, size.length, size.width), BF16, seed=100)


def _scan_forward(stack: DecoderLayer, x: jax.Array) -> jax.Array:
    return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, stack)


def _scan_both_passes(forward: Callable[..., jax.Array], stack: DecoderLayer, x: jax.Array) -> Any:
    y, pullback = jax.vjp(forward, stack, x)
    return y, jax.tree.leaves(pullback(x))


def scanned_row(
    size: LlamaSize,
    layers: int,
    *,
    in_fp8: bool = False,
    trains: bool = False,
    attends: bool = True,
) -> Row:
    """Layers that are stacked and run under `scan`. The baseline has the same ones, in bf16."""

    def step(forward: Callable[..., jax.Array], stack: Any, x: jax.Array) -> Any:
        return _scan_both_passes(forward, stack(), x) if trains else forward(stack(), x)

    name = f"scan of {layers} layers of width {size.width}, {size.length} tokens"
    if attends:
        # The count is at FP8's rate, at which attention takes twice its operations.
        attention = 2 * size.width * size.length**2 * (2 if in_fp8 else 1)
        weights = size.weights
    else:
        attention = 0
        weights = size.weights - 2 * size.width * size.shared_heads * size.head_size
    flops = layers * (2 * size.length * weights + attention)
    kind = DecoderLayer if attends else _ProductsAlone
    return Row(
        name
        + suffixes(
            (", no attention", not attends),
            (" and gradient", trains),
            (", fp8 against bf16", in_fp8),
        ),
        _SCANNED_FP8 if in_fp8 else _SCANNED_BF16,
        (),
        flops * (3 if trains else 1),
        lambda flaxs, _, x: step(_scan_forward, flaxs, x),
        lambda _, ours, x: step(lt.accelerate(_scan_forward), ours, x),
        rounds=_LLAMA_ROUNDS,
        # Each candidate reads only its own copy of the weights.
        reread_bytes=-2 * layers * (2 * size.weights - weights),
        make_operands=functools.partial(_scanned_operands, kind, size, layers, in_fp8),
        model_bytes=layers * size.weights * (3 if in_fp8 else 2),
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
