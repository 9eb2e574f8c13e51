"""`linear_cross_entropy`."""

import functools
import math
import numbers
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core import jax_internals
from jax_ltblas._core.dtypes import is_wide_float, scale_dtype
from jax_ltblas._core.errors import naming_operands
from jax_ltblas._core.operands import (
    as_int32,
    as_operand,
    dispatch_trees,
    sharding_like_x,
    with_auto_axes,
)
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.cross_entropy.chunks import Arrays, Head
from jax_ltblas._ops.cross_entropy.op import CROSS_ENTROPY, TOTAL, weighted
from jax_ltblas._ops.invariant.steadying import steadily
from jax_ltblas._ops.quantized_products import checked_operand

Reduction = Literal["mean", "sum", "none"]

_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    soft_cap: float | None = None,
    z_loss: ArrayLike = 0.0,
    reduction: Reduction = "mean",
    precision: lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Gives the cross-entropy of the logits `x[..., K] @ w[K, V] + bias`, and never holds them all.

    A token's loss is `weights * (logsumexp - its label's logit + z_loss * logsumexp**2)`, in f32.

    Args:
        w: A tied `embedding.T` is not copied. A `Quantized` one is dequantised.
        labels: Integers `[...]`. One outside `[0, V)` makes its loss NaN, unless it is ignored.
        weights: These broadcast to the labels.
        ignore_index: A token with this label has no loss and does not count. `None` ignores none.
        soft_cap: With it, the logits become `soft_cap * tanh(logits / soft_cap)`.
        reduction: `"mean"` divides the sum by the weights of the tokens that count, and is zero if
            none does. `"sum"` does not divide, and `"none"` gives each token's loss.
        implementation: As in `options`. `None` takes it from there.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{_NAME}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if soft_cap is not None and not (
        isinstance(soft_cap, numbers.Real) and 0 < soft_cap < math.inf
    ):
        raise ValueError(f"{_NAME}: soft_cap must be a positive number or None, not {soft_cap!r}")
    if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
        raise TypeError(f"{_NAME}: ignore_index must be an integer or None, not {ignore_index!r}")
    has_z_loss = not (isinstance(z_loss, numbers.Real) and z_loss == 0)
    optional = {"bias": bias, "weights": weights, "z_loss": z_loss if has_z_loss else None}
    given = {
        name: as_operand(_NAME, name, each) for name, each in optional.items() if each is not None
    }
    given |= {"x": as_operand(_NAME, "x", x), "labels": as_operand(_NAME, "labels", labels)}
    given["w"] = checked_operand(_NAME, "w", w)
    head = Head(jax_internals.resolve_precision(precision), soft_cap and float(soft_cap))
    ignored = None if ignore_index is None else operator.index(ignore_index)
    return dispatch_trees(
        _checked, (head, ignored, reduction, resolve_options(implementation)), given
    )


def _checked(
    head: Head, ignored: int | None, reduction: Reduction, options: Options, given: dict[str, Any]
) -> jax.Array:
    x, w, labels = given["x"], given["w"], given["labels"]
    with naming_operands(_NAME, **given):
        if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[0] or w.shape[1] == 0:
            raise ValueError("x must be [..., K], and w [K, V] with at least one column")
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise TypeError("labels must be integers")
        for name, shape in {"labels": x.shape[:-1], "bias": w.shape[1:], "z_loss": ()}.items():
            if name in given and given[name].shape != shape:
                raise ValueError(f"{name} must have the shape {shape}")
        if (
            "weights" in given
            and jnp.broadcast_shapes(given["weights"].shape, labels.shape) != labels.shape
        ):
            raise ValueError("weights must broadcast to the labels")
        dtype = x.dtype if isinstance(w, Quantized) else jnp.result_type(x, w)
        if not is_wide_float(dtype):
            raise TypeError(f"x and w must give a real float of 16 bits or more, not {dtype}")
        if any(jnp.iscomplexobj(given.get(name, 0)) for name in ("bias", "weights", "z_loss")):
            raise TypeError("bias, weights and z_loss must be real")
    if (sharding := sharding_like_x((x, given))) is not None:
        tokens = sharding.spec.partitions[:-1] if reduction == "none" else ()
        sharding = sharding.update(spec=jax.P(*tokens))
    loss = functools.partial(steadily, options, _loss, head, ignored, reduction, options, dtype)
    return with_auto_axes(loss, sharding, given)


def _loss(
    head: Head,
    ignored: int | None,
    reduction: Reduction,
    options: Options,
    dtype: np.dtype,
    given: dict[str, Any],
) -> jax.Array:
    x, w, labels, wide = given["x"], given["w"], given["labels"], scale_dtype(dtype)
    w = w.dequantize() if isinstance(w, Quantized) else w
    limits = np.iinfo(labels.dtype)
    counts = jnp.ones(labels.shape, bool)
    if ignored is not None and limits.min <= ignored <= limits.max:
        counts = labels != np.asarray(ignored, labels.dtype)
    labels = as_int32(labels)
    weights = jnp.broadcast_to(jnp.asarray(given.get("weights", 1), wide), labels.shape)
    share = weights = jnp.where(counts, weights, 0)
    if reduction == "mean":
        count = weights.sum()
        share = jnp.where(count == 0, 0, weights / jnp.where(count == 0, 1, count))
    # Zero over zero makes the NaN, so that `jax_debug_nans` meets none unless a label is bad.
    is_sound = (~counts | ((labels >= 0) & (labels < w.shape[1]))).astype(wide)
    share = share * is_sound / is_sound
    squared = [share * given["z_loss"].astype(wide)] if "z_loss" in given else []
    shares = jnp.stack([share, *[jnp.zeros_like(share)] * 2, *squared], -1)
    # An ignored token may hold anything, and zero times a NaN would reach w's gradient.
    x = jnp.where(counts[..., None], x.astype(dtype), 0)
    bias = given["bias"].astype(wide) if "bias" in given else None
    arrays = Arrays(x, w.astype(dtype), bias, labels)
    if reduction == "none":
        return weighted(shares, *CROSS_ENTROPY.on(arrays, head, options))
    return TOTAL.on(arrays._replace(shares=shares), head, options)[0]
