"""Runs a quantisation on our kernels."""

import itertools
import math

import jax
from jax import lax

from jax_ltblas._arrays.blocks import block_counts
from jax_ltblas._ops.quantize.call import Call, call_find_maxima, call_quantize
from jax_ltblas._ops.quantize.quantization import Quantization


def execute(
    quantization: Quantization, is_flipped: bool, call: Call, x: jax.Array, *given: jax.Array
) -> list[jax.Array]:
    """XLA cancels the transposes here against those that made x, or that read the scales."""
    shape, pairs = x.shape, list(zip(quantization.layouts, call.layouts, strict=True))
    x = lax.transpose(x, quantization.ordered(range(x.ndim), is_flipped))
    x = x.reshape(call.batch, call.rows, call.columns)

    unmeasured = [each for layout, each in pairs if each.has_maxima and not layout.is_measured]
    first_pass = call._replace(layouts=tuple(unmeasured))
    supplied = iter(given)
    with_weights = [each for each in call.layouts if each.weighted]
    weights = [next(supplied).reshape(call.batch, -1) for _ in with_weights]
    first_weights = itertools.compress(weights, (each in unmeasured for each in with_weights))
    found = iter(call_find_maxima(first_pass, x, *first_weights) if unmeasured else ())
    maxima = []
    for layout, each in pairs:
        if layout.is_measured:
            groups = quantization.groups(block_counts(shape, layout.extents))
            merged = next(supplied).reshape([math.prod(group) for group in groups])
            maxima.append(merged.mT if each.scale_transposed != is_flipped else merged)
        elif each.has_maxima:
            maxima.append(next(found))

    results = list(call_quantize(call, x, *weights, *maxima))
    for index, each in enumerate(call.layouts):
        if each.scale_transposed != each.transposed:
            results[2 * index + 1] = results[2 * index + 1].mT
    return list(map(lax.reshape, results, quantization.result_shapes(shape)))
