"""The benchmark, and the list of its standard rows."""

import warnings

from jax_ltblas._bench import qwen
from jax_ltblas._bench.batch_norm import batch_norm_rows
from jax_ltblas._bench.blas import blas_rows
from jax_ltblas._bench.eight_bits import eight_bit_rows
from jax_ltblas._bench.fused import fused_rows
from jax_ltblas._bench.gpt2 import gpt2_rows
from jax_ltblas._bench.invariant import invariant_rows
from jax_ltblas._bench.linear_algebra import linear_algebra_rows
from jax_ltblas._bench.products import product_rows
from jax_ltblas._bench.quantized import activation_rows, quantized_rows, sparse_rows
from jax_ltblas._bench.ragged import ragged_rows
from jax_ltblas._bench.row import Row
from jax_ltblas._bench.weights import weight_rows

# An error lists this many names, which is enough for all the standard rows.
_MOST_NAMES = 500
# The rows of the README's chart, which include a tie and a loss.
HEADLINE_NAMES = (
    "bf16 4096x50257x768",
    "bf16 8192x3072x768 bias gelu",
    "int8 4096x4096x4096",
    "f16 8x1024x500000",
    "bf16 4096x4096x4096",
    "ragged 16384x1024x2048 in 32 and gradient",
    "cross-entropy 16384x151936x1024",
    "int4 weight 1x14336x4096",
    "fp8 8192x14336x4096 block scales",
    "fp8 8192x14336x4096 tensor scales",
    "2:4 bf16 8192x14336x4096",
    "batch norm bf16 128x56x56x64 and gradient",
    "inverse f32 65536 of 16x16",
    "solve f32 65536 of 16x16",
    "GPT-2 step, vocabulary 50257",
    "ResNet-50 step, batch 128",
    "Llama-3-8B layer, 1x8192 tokens and gradient, fp8_row against bf16",
    "Llama-3-8B layer, 1x8192 tokens, sparse fp8 against bf16",
    "scan of 8 layers of width 4096, 16 tokens",
)


def standard_rows() -> list[Row]:
    return [
        *product_rows(),
        *ragged_rows(),
        *fused_rows(),
        *quantized_rows(),
        *eight_bit_rows(),
        *weight_rows(),
        *invariant_rows(),
        *activation_rows(),
        *sparse_rows(),
        *batch_norm_rows(),
        *linear_algebra_rows(),
        *blas_rows(),
        *gpt2_rows(),
        qwen.qwen_row(qwen.Size()),
        *_flax_rows(),
    ]


def _flax_rows() -> list[Row]:
    try:
        from jax_ltblas._bench import llama, resnet
    except ImportError as error:
        message = f'The rows of Flax models are left out. They need the "flax" extra: {error}'
        warnings.warn(message, stacklevel=2)
        return []
    return [resnet.resnet_row(resnet.ResNetSize()), *llama.layer_rows(), *llama.scanned_rows()]


def rows_named_like(texts: list[str], rows: list[Row]) -> list[Row]:
    """Keeps the rows whose name contains any of `texts`. Raises ValueError if none does."""
    texts = [text.lower().replace("×", "x") for text in texts]
    kept = [row for row in rows if any(text in row.name.lower() for text in texts)]
    if not kept:
        names = "; ".join(row.name for row in rows[:_MOST_NAMES])
        if len(rows) > _MOST_NAMES:
            names += "; …"
        raise ValueError(f"no row's name contains {' or '.join(map(repr, texts))}. Names: {names}")
    return kept
