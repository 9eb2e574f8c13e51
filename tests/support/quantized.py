"""Quantised operands, and references for them in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltblas as lt
from jax_ltblas._core.options import resolve_options
from jax_ltblas._ops.recipes.evening import token_sizes

from support.numbers import wide

E4M3, E5M2, INT8 = "float8_e4m3fn", "float8_e5m2", "int8"
LIMITS = {E4M3: 448, E5M2: 57344, INT8: 127}
RECIPES = ("fp8_tensor", "fp8_row", "fp8_block", "int8_row")
MATRICES = (((1,), (0,)), ((), ()))

TENSOR, ROW, COLUMN = (None, None), (1, None), (None, 1)
ALONG_ROW, ALONG_COLUMN, SQUARE = (1, 128), (128, 1), (128, 128)


def _block_indices(shape, block):
    return [
        np.arange(length) // (extent or max(length, 1))
        for length, extent in zip((1, *shape)[-2:], block, strict=True)
    ]


def per_element(scale, shape, block):
    rows, columns = _block_indices(shape, block)
    return np.asarray(scale)[..., rows[:, None], columns].reshape(shape)


def dequantized(x):
    """In float64, from its public parts. A dense array is only widened."""
    if not isinstance(x, lt.Quantized):
        return wide(x)
    zero = 0 if x.zero_point is None else per_element(x.zero_point, x.shape, x.block)
    return (wide(x.values) - zero) * wide(per_element(x.scale, x.shape, x.block))


def numpy_quantize(x, dtype, block):
    """The values and the scale, in f32's arithmetic."""
    x, limit = np.asarray(x).astype(np.float32), LIMITS[dtype]
    maxima = np.abs(np.atleast_2d(x))
    for axis, indices in zip((-2, -1), _block_indices(x.shape, block), strict=True):
        maxima = np.maximum.reduceat(maxima, np.unique(indices, return_index=True)[1], axis)
    scale = np.where(maxima == 0, 1, maxima * np.float32(1 / limit))
    values = np.clip(x * per_element(1 / scale, x.shape, block), -limit, limit)
    return (np.rint(values) if dtype == INT8 else values).astype(jnp.dtype(dtype)), scale


def rounded(x, dtype, block):
    """Quantised and dequantised, in float64."""
    values, scale = numpy_quantize(x, dtype, block)
    return wide(values) * wide(per_element(scale, values.shape, block))


def uneven(shape, dtype="float32", seed=0):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape)
    for axis, length in enumerate(shape):
        sizes = (
            2 ** rng.uniform(-1.5, 1.5, length)
            * 2 ** rng.uniform(-1, 1, length).repeat(128)[:length]
        )
        x *= sizes.reshape(-1, *[1] * (len(shape) - axis - 1))
    return x.astype(jnp.dtype(dtype))


def exact(shape, dtype=E4M3, block=TENSOR, axis=None, seed=0):
    """Small integers with scales that are powers of two: only a wrong layout can give an error."""
    rng = np.random.default_rng([seed, *shape])
    counts = [
        indices.max(initial=-1) + 1 if extent else 1
        for indices, extent in zip(_block_indices(shape, block), block, strict=True)
    ]
    scale = 2.0 ** rng.integers(-2, 2, (*shape[:-2], *counts))
    values = rng.integers(-3, 4, shape).astype(jnp.dtype(dtype))
    return lt.Quantized(values, scale.astype(np.float32), block, contracting_axis=axis)


def step(dot, numbers=MATRICES):
    def run(x, w, dy):
        y, pullback = jax.vjp(lambda x, w: dot(x, w, numbers), x, w)
        return y, *pullback(dy)

    return run


def reference_step(recipe, x, w, dy, evens_out_tokens=True):
    """On matrices. The blocks are of each product's left operand, and of its right."""
    dtype, dy_dtype, left, right = {
        "fp8_tensor": (E4M3, E5M2, TENSOR, TENSOR),
        "fp8_row": (E4M3, E4M3, ROW, COLUMN),
        "fp8_block": (E4M3, E4M3, ALONG_ROW, SQUARE),
        "int8_row": (INT8, INT8, ROW, COLUMN),
    }[recipe]

    def evened(lines, cotangent, has_line_scales):
        sizes = np.ones((*lines.shape[:-1], 1), "float32")
        if evens_out_tokens and has_line_scales:
            options = resolve_options("xla")
            sizes[..., 0] = token_sizes(jnp.asarray(lines), dtype, (lines.ndim - 1,), 1, options)
        return wide(lines) / np.where(sizes, sizes, 1), wide(cotangent) * sizes

    even_x, even_dy = evened(x, dy, left != TENSOR)
    even_wt, even_dyt = evened(w.mT, dy.mT, recipe == "int8_row")
    return (
        rounded(x, dtype, left) @ rounded(w, dtype, right),
        rounded(even_dyt.mT, dy_dtype, left) @ rounded(even_wt, dtype, right),
        (rounded(even_dy.mT, dy_dtype, left) @ rounded(even_x, dtype, right)).mT,
    )
