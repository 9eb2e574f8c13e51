"""Checks what `convert` is asked to do to the selected weights."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jax_ltblas._arrays.arguments import Block, as_block, check_type
from jax_ltblas._core.jax_internals import resolve_precision
from jax_ltblas._ops.training.api import QuantizedDotGeneral, quantized_dot_general
from jax_ltblas.nnx._frozen import Freezing

_BY_COLUMN = (None, 1)


class Request(NamedTuple):
    freezing: Freezing | None
    quantizes_inputs: bool
    training_product: QuantizedDotGeneral | None
    precision: Any

    @property
    def is_empty(self) -> bool:
        return self.freezing is None and self.training_product is None


def checked_request(
    quantize: DTypeLike | None,
    block: Block | None,
    quantize_inputs: bool,
    sparsify: bool,
    prune: bool,
    recipe: Any,
    precision: Any,
) -> Request:
    dtype = None if quantize is None else _as_8_bit_type(quantize)
    freezes = dtype is not None or sparsify
    conflicts = {
        "block needs quantize": block is not None and dtype is None,
        "quantize_inputs needs quantize": quantize_inputs and dtype is None,
        "precision goes with quantize, sparsify or recipe": (
            precision is not None and recipe is None and not freezes
        ),
        "prune needs sparsify=True": prune and not sparsify,
        "recipe is for training, so goes with neither quantize nor sparsify": (
            recipe is not None and freezes
        ),
        "an 8-bit sparse weight needs quantize_inputs=True, or each call would expand it": (
            sparsify and dtype is not None and not quantize_inputs
        ),
    }
    if conflict := next((text for text, holds in conflicts.items() if holds), None):
        raise ValueError(f"convert: {conflict}")
    resolve_precision(precision)
    block = _BY_COLUMN if block is None else as_block("convert", block)
    return Request(
        Freezing(dtype, block, bool(prune), bool(sparsify)) if freezes else None,
        bool(quantize_inputs),
        None if recipe is None else quantized_dot_general(recipe),
        precision,
    )


def _as_8_bit_type(quantize: Any) -> np.dtype:
    try:
        dtype = np.dtype(quantize)
    except TypeError:
        raise TypeError(
            f"convert: quantize must be int8, float8_e4m3fn or float8_e5m2, not {quantize!r}"
        ) from None
    check_type("convert", "quantize", dtype)
    return dtype
