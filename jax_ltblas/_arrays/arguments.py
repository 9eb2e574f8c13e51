"""Checks what `Quantized` and `quantize` are given."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.blocks import Shape
from jax_ltblas._core.dtypes import E4M3, E5M2, I8, is_real_float

Block = tuple[int | None, int | None]


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_type(operation: str, name: str, dtype: np.dtype) -> None:
    if dtype not in (I8, E4M3, E5M2):
        raise TypeError(f"{operation}: {name} must be {I8}, {E4M3} or {E5M2}, not {dtype}")


def check_scale_type(operation: str, scale: Any) -> None:
    if jnp.issubdtype(scale.dtype, jnp.complexfloating):
        raise TypeError(f"{operation}: scale must be real, not {scale.dtype}")
    if not is_real_float(scale.dtype):
        raise TypeError(
            f"{operation}: scale must be a float, not {scale.dtype}. If these are the exponent "
            "bytes of a microscaling format, pass scale.view(jnp.float8_e8m0fnu). If they are the "
            "scales themselves, pass scale.astype(jnp.float32)."
        )


def as_block(operation: str, block: Any) -> Block:
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(e is None or (_is_integer(e) and e > 0) for e in block):
        raise ValueError(
            f"{operation}: block must be a pair, each a positive integer or None, not {block!r}"
        )
    rows, columns = (extent and int(extent) for extent in block)
    return rows, columns


def stores_transposed(operation: str, contracting_axis: Any, shape: Shape) -> bool:
    if not (rank := len(shape)):
        raise ValueError(f"{operation} needs a vector or matrices, not a scalar")
    if contracting_axis is None:
        return False
    allowed = (-1, 0) if rank == 1 else (-1, -2, rank - 1, rank - 2)
    if not _is_integer(contracting_axis) or contracting_axis not in allowed:
        raise ValueError(
            f"{operation}: contracting_axis must be {'-1' if rank == 1 else '-1 or -2'} for an "
            f"array of shape {shape}, not {contracting_axis!r}"
        )
    return bool(contracting_axis % rank == rank - 2)
