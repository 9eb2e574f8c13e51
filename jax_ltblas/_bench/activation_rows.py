"""The benchmark's quantising of activations to FP8, with a scale a row."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._choice.data import Operand
from jax_ltblas._core.dtypes import BF16, E4M3, F32
from jax_ltblas._ops.quantize.api import quantize

# Two right results can round a value to neighbouring FP8 numbers.
_KIND = Kind(E4M3, "default", E4M3, 0.06)
_LIMIT = float(jnp.finfo(E4M3).max)


def _rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def activation_row(rows: int, length: int, after_norm: bool) -> Row:
    def baseline(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        wide = (_rms_norm(x) if after_norm else x).astype(F32)
        scale = jnp.max(jnp.abs(wide), -1, keepdims=True) / _LIMIT
        return jnp.clip(wide * (1 / scale), -_LIMIT, _LIMIT).astype(E4M3), scale

    def ours(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        quantized = quantize(_rms_norm(x) if after_norm else x, E4M3, block=(1, None))
        return quantized.values, quantized.scale

    name = f"quantize bf16 {rows}x{length}" + " after RMS norm" * after_norm
    return Row(
        name, _KIND, (Operand((rows, length), BF16),), 0, baseline, ours, None, by_device=True
    )


def activation_rows() -> list[Row]:
    shapes = (16384, 768), (8192, 4096), (8192, 14336)
    return [activation_row(*shape, after_norm) for after_norm in (False, True) for shape in shapes]
