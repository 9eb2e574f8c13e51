"""The benchmark's 8-bit products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._bench.matmul_rows import KINDS, Shape, gradient_row
from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._choice.data import INTEGER_DEVIATION, Operand
from jax_ltblas._core.dtypes import BF16, E4M3, F32, I8
from jax_ltblas._ops.matmul.product import FAST_FP8_PRESETS
from jax_ltblas._ops.products import matmul
from jax_ltblas._ops.training.api import quantized_dot_general

_FP8 = Kind(E4M3, "default", BF16, 1.5e-2)
# Against unquantised operands.
_ROUNDING_TOLERANCE = 0.06
# At its power limit the card's clock swings, and seven rounds leave errors of several percent.
_ROUNDS = 25
_BLOCK = 128
_E4M3_LIMIT = 448


def _operands(dtype: np.dtype, shape: Shape, *scale_shapes: tuple[int, ...]) -> tuple[Operand, ...]:
    """`a[M, K]`, `b[N, K]` and their scales, which bring the results near one."""
    scale = shape.k**-0.25 / INTEGER_DEVIATION
    return (
        *(Operand((lines, shape.k), dtype, INTEGER_DEVIATION) for lines in (shape.m, shape.n)),
        *(Operand(each, F32, scale / 5, scale) for each in scale_shapes),
    )


def _flops(shape: Shape) -> int:
    return 2 * shape.m * shape.n * shape.k


def _ours(
    blocks: tuple[Any, Any], a: Any, b: Any, a_scale: Any, b_scale: Any, precision: Any = None
) -> jax.Array:
    a, b = Quantized(a, a_scale, blocks[0]), Quantized(b, b_scale, blocks[1])
    return matmul(a, b.mT, precision=precision)


def _scaled_mm(torch: Any, a: Any, b: Any, a_scale: Any, b_scale: Any, **keywords: Any) -> Any:
    return torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16, **keywords)


def tensor_row(shape: Shape, has_fast_sums: bool = False) -> Row:
    """XLA's sums are always the fast ones."""

    def baseline(a: Any, b: Any, a_scale: Any, b_scale: Any) -> jax.Array:
        """XLA makes this one FP8 kernel. It would not if the operands were scaled first."""
        return jnp.matmul(a, b.T, preferred_element_type=BF16) * (a_scale * b_scale).astype(BF16)

    precision = FAST_FP8_PRESETS[0] if has_fast_sums else None
    ours = functools.partial(_ours, ((None, None),) * 2, precision=precision)
    name = f"fp8 {shape} tensor scales{', fast sums' * has_fast_sums}"
    pytorch = functools.partial(_scaled_mm, use_fast_accum=has_fast_sums)
    operands = _operands(E4M3, shape, (), ())
    return Row(name, _FP8, operands, _flops(shape), baseline, ours, pytorch)


def line_row(dtype: np.dtype, shape: Shape) -> Row:
    is_integer = dtype == I8

    def baseline(a: Any, b: Any, a_scale: Any, b_scale: Any) -> jax.Array:
        sums = jnp.matmul(a, b.T, preferred_element_type=jnp.int32 if is_integer else F32)
        return (sums.astype(F32) * a_scale * b_scale.T).astype(BF16)

    def int_mm(torch: Any, a: Any, b: Any, a_scale: Any, b_scale: Any) -> Any:
        return (torch._int_mm(a, b.t()) * a_scale).mul_(b_scale.t()).bfloat16()

    return Row(
        f"{'int8' if is_integer else 'fp8'} {shape} row scales",
        KINDS["int8"]._replace(tolerance=_FP8.tolerance) if is_integer else _FP8,
        _operands(dtype, shape, (shape.m, 1), (shape.n, 1)),
        _flops(shape),
        baseline,
        functools.partial(_ours, ((1, None),) * 2),
        int_mm if is_integer else _scaled_mm,
    )


def block_row(shape: Shape) -> Row:
    """a's scale is stored `[K / 128, M]`, as PyTorch requires."""
    m, n, k = shape[:3]

    def baseline(a: Any, b: Any, a_scale: Any, b_scale: Any) -> jax.Array:
        a = a.reshape(m, -1, _BLOCK).astype(F32) * a_scale.T[:, :, None]
        b = b.reshape(n // _BLOCK, _BLOCK, -1, _BLOCK).astype(F32) * b_scale[:, None, :, None]
        return jnp.matmul(a.astype(BF16).reshape(m, k), b.astype(BF16).reshape(n, k).T)

    blocks = (1, _BLOCK), (_BLOCK, _BLOCK)
    return Row(
        f"fp8 {shape} block scales",
        _FP8,
        _operands(E4M3, shape, (k // _BLOCK, m), (n // _BLOCK, k // _BLOCK)),
        _flops(shape),
        baseline,
        lambda a, b, a_scale, b_scale: _ours(blocks, a, b, a_scale.T, b_scale),
        lambda torch, a, b, a_scale, b_scale: _scaled_mm(torch, a, b, a_scale.t(), b_scale),
    )


def weight_only_row(shape: Shape) -> Row:
    def baseline(x: Any, w: Any, scale: Any) -> jax.Array:
        return jnp.matmul(x, w.T.astype(BF16)) * scale.T.astype(BF16)

    scale = shape.k**-0.5 / INTEGER_DEVIATION
    return Row(
        f"bf16 by int8 {shape} row scales",
        KINDS["bf16"]._replace(tolerance=_FP8.tolerance),
        (
            Operand((shape.m, shape.k), BF16),
            Operand((shape.n, shape.k), I8),
            Operand((shape.n, 1), F32, scale / 5, scale),
        ),
        _flops(shape),
        baseline,
        lambda x, w, scale: matmul(x, Quantized(w, scale, (1, None)).mT),
        None,
    )


def training_row(recipe: str, shape: Shape) -> Row:
    """From bf16 operands and cotangent, against the same step in bf16."""

    def ours(x: jax.Array, w: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        dot: Callable[..., jax.Array] = quantized_dot_general(recipe)
        numbers: lax.DotDimensionNumbers = (((1,), (0,)), ((), ()))
        y, pullback = jax.vjp(lambda x, w: dot(x, w, numbers), x, w)
        return y, *pullback(cotangent)

    return dataclasses.replace(
        gradient_row("bf16", shape),
        name=f"{recipe} {shape} and gradient",
        kind=_FP8._replace(tolerance=_ROUNDING_TOLERANCE),
        ours=ours,
        pytorch=functools.partial(_pytorch_step, recipe == "fp8_block"),
    )


def _pytorch_step(in_blocks: bool, torch: Any, x: Any, w: Any, cotangent: Any) -> tuple[Any, ...]:
    """Eager PyTorch quantises in several passes."""

    def quantized(x: Any, is_right: bool) -> tuple[Any, Any]:
        lines, terms = x.shape
        height, width = (_BLOCK if is_right else 1, _BLOCK) if in_blocks else (1, terms)
        tiles = x.contiguous().view(lines // height, height, terms // width, width)
        scale = tiles.abs().amax((1, 3), keepdim=True).float() / _E4M3_LIMIT
        values = (tiles / scale).to(torch.float8_e4m3fn).view(lines, terms)
        scale = scale.view(lines // height, terms // width)
        return values, scale.t().contiguous().t() if in_blocks and not is_right else scale

    def product(a: Any, b: Any) -> Any:
        (a, a_scale), (b, b_scale) = quantized(a, False), quantized(b, True)
        return _scaled_mm(torch, a, b, a_scale, b_scale)

    return product(x, w.t()), product(cotangent, w), product(cotangent.t(), x.t()).t()


def quantized_rows() -> list[Row]:
    llama, few_rows = Shape(8192, 14336, 4096), Shape(16, 14336, 4096)
    rows = [
        block_row(llama),
        line_row(E4M3, llama),
        *(tensor_row(shape) for shape in (llama, few_rows)),
        tensor_row(llama, has_fast_sums=True),
        *(line_row(I8, shape) for shape in (llama, few_rows)),
        *(weight_only_row(shape) for shape in (llama, few_rows)),
        *(training_row(recipe, llama) for recipe in ("fp8_row", "fp8_block")),
    ]
    return [dataclasses.replace(row, rounds=_ROUNDS) for row in rows]
