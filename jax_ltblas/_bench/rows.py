"""The benchmark's standard rows, and those of the README's chart."""

import warnings

from jax_ltblas._bench.activation_rows import activation_rows
from jax_ltblas._bench.batch_norm_rows import batch_norm_rows
from jax_ltblas._bench.blas_rows import blas_rows
from jax_ltblas._bench.gpt2 import gpt2_rows
from jax_ltblas._bench.inverse_rows import inverse_rows
from jax_ltblas._bench.matmul_rows import product_rows
from jax_ltblas._bench.quantized_rows import quantized_rows
from jax_ltblas._bench.row import Row
from jax_ltblas._bench.sparse_rows import sparse_rows

# A tie and a loss are among them.
HEADLINE_NAMES = (
    "bf16 4096x50257x768",
    "bf16 8192x3072x768 bias gelu",
    "int8 4096x4096x4096",
    "f16 8x1024x500000",
    "bf16 4096x4096x4096",
    "fp8 8192x14336x4096 block scales",
    "fp8 8192x14336x4096 tensor scales",
    "2:4 bf16 8192x14336x4096",
    "batch norm bf16 128x56x56x64 and gradient",
    "inverse f32 65536 of 16x16",
    "GPT-2 step, vocabulary 50257",
    "ResNet-50 step, batch 128",
    "Llama-3-8B layer, 1x8192 tokens and gradient, fp8_row against bf16",
    "Llama-3-8B layer, 1x8192 tokens, sparse fp8 fast sums against bf16",
    "scan of 8 layers of width 4096, 16 tokens",
)


def standard_rows() -> list[Row]:
    return [
        *product_rows(),
        *quantized_rows(),
        *activation_rows(),
        *sparse_rows(),
        *batch_norm_rows(),
        *inverse_rows(),
        *blas_rows(),
        *gpt2_rows(),
        *_flax_rows(),
    ]


def _flax_rows() -> list[Row]:
    try:
        from jax_ltblas._bench import llama, resnet, scanned_rows
    except ImportError as error:
        message = f'The rows of Flax models are left out. They need the "flax" extra: {error}'
        warnings.warn(message, stacklevel=2)
        return []
    # Attention gains nothing, and its share of the time grows with the length.
    sizes = llama.Size(), llama.Size(sequences=4, length=2048)
    layers = [row for size in sizes for row in llama.llama_rows(size)]
    return [resnet.resnet_row(resnet.Size()), *layers, *scanned_rows.scanned_rows()]
