"""`batch_norm` and `batch_norm_inference`."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from jax_ltblas._core.operands import dispatch
from jax_ltblas._core.options import Implementation, Options, resolve_options
from jax_ltblas._ops.batch_norm.arguments import Arguments, Fitter
from jax_ltblas._ops.batch_norm.combining import across_devices, updated
from jax_ltblas._ops.batch_norm.derivatives import infer, infer_under_mask, measure, train
from jax_ltblas._ops.batch_norm.moments import count_values
from jax_ltblas._ops.batch_norm.norm import Axes, Moments, Norm
from jax_ltblas._primitive.declare import takes_plain_definition


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    *,
    running: Moments | None = None,
    momentum: ArrayLike = 0.99,
    unbiased: bool = False,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: Literal["relu"] | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalises `x` over every axis but `axis`, by the batch's own statistics.

    Args:
        scale, bias: one value a channel, or `None`. With several axes, in the order that x has.
        running: moments to blend with, as `momentum * running + (1 - momentum) * batch`. They come
            back unchanged where the batch has no valid element.
        unbiased: multiply the batch variance by n / (n - 1), as PyTorch does, in the returned
            moments only.
        mask: broadcasts to x, and is true for the elements that count in the statistics.
        axis_name, axis_index_groups: also take the statistics over this mapped axis.
        implementation: `"auto"`, `"ffi"` or `"xla"`; `None` takes it from `options`.

    Returns:
        `activation(normalised * scale + bias + residual)` in x's type, and moments in at least f32.
    """
    given = Arguments("batch_norm")
    layer, arrays = _layer(given, x, scale, bias, residual, epsilon, axis, activation)
    statistics = _Statistics(
        bool(unbiased),
        tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        given.groups(axis_index_groups, axis_name),
    )
    return dispatch(
        _batch_norm,
        layer,
        statistics,
        resolve_options(implementation),
        given.optional("mask", mask),
        given.scalar("momentum", momentum, most=1),
        *((None, None) if running is None else given.moments("running", running)),
        *arrays,
    )


def batch_norm_inference(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    moments: Moments,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    residual: ArrayLike | None = None,
    activation: Literal["relu"] | None = None,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)`, in x's type.

    The arguments are `batch_norm`'s. `mask` only keeps a NaN in the padding out of the gradients.
    """
    given = Arguments("batch_norm_inference")
    layer, arrays = _layer(given, x, scale, bias, residual, epsilon, axis, activation)
    options = resolve_options(implementation)
    mask = given.optional("mask", mask)
    return dispatch(_inference, layer, options, mask, *given.moments("moments", moments), *arrays)


class _Layer(NamedTuple):
    axes: Axes
    has_relu: bool


class _Statistics(NamedTuple):
    unbiased: bool
    axis_name: Any
    groups: Any


def _layer(
    given: Arguments,
    x: Any,
    scale: Any,
    bias: Any,
    residual: Any,
    epsilon: Any,
    axis: Any,
    activation: Any,
) -> tuple[_Layer, Sequence[Any]]:
    """What is static, and the arguments of a `_Step`."""
    x = given.array("x", x)
    optional = map(given.optional, ("scale", "bias", "residual"), (scale, bias, residual))
    layer = _Layer(given.axes(axis, x), given.has_relu(activation))
    return layer, (x, *optional, given.scalar("epsilon", epsilon))


class _Step:
    """What both functions do around their primitive."""

    def __init__(self, operation: str, layer: _Layer, options: Options, *arguments: Any) -> None:
        x, scale, bias, residual, self._epsilon = arguments
        self.fit = fit = Fitter(operation, x, layer.axes)
        self._operands = (
            fit.x,
            fit.to_channels("scale", 1 if scale is None else scale),
            fit.to_channels("bias", 0 if bias is None else bias),
        )
        residuals = () if residual is None else (fit.to_x("residual", residual),)
        # cuDNN adds a residual only before a ReLU. XLA fuses any other with what comes next.
        self._fused = residuals if layer.has_relu else ()
        self._added = () if layer.has_relu else residuals
        self.has_traced_epsilon = not isinstance(self._epsilon, float)
        self.norm = Norm(
            layer.axes,
            0.0 if self.has_traced_epsilon else self._epsilon,
            "add_relu" if self._fused else "relu" if layer.has_relu else "none",
        )
        is_plain = takes_plain_definition(options, *map(jax.typeof, self._operands))
        self._options = None if is_plain else options

    def train(self) -> tuple[jax.Array, Moments]:
        y, mean, variance, _ = train(self.norm, self._options, *self._operands, *self._fused)
        return sum(self._added, y), Moments(mean, variance)

    def infer(self, moments: Moments, obstacle: str | None, mask: Any = None) -> jax.Array:
        mean, variance = moments
        if self.has_traced_epsilon:
            variance += self._epsilon.astype(variance.dtype)
        norm = self.norm.replace(obstacle=obstacle)
        operands = (*self._operands, mean, variance, *self._fused)
        if mask is None:
            (y,) = infer(norm, self._options, *operands)
        else:
            (y,) = infer_under_mask(norm, self._options, mask, *operands)
        return sum(self._added, y)


def _batch_norm(
    layer: _Layer,
    statistics: _Statistics,
    options: Options,
    mask: jax.Array | None,
    momentum: Any,
    mean: jax.Array | None,
    variance: jax.Array | None,
    *arguments: Any,
) -> tuple[jax.Array, Moments]:
    step = _Step("batch_norm", layer, options, *arguments)
    fit, running = step.fit, None
    if mean is not None:
        running = Moments(
            fit.to_channels("running.mean", mean, may_be_wider=True),
            fit.to_channels("running.var", variance, may_be_wider=True),
        )
    mask = None if mask is None else fit.as_mask(mask)
    count = count_values(fit.x, mask, layer.axes)
    obstacles = {
        "named axis": statistics.axis_name is not None,
        "mask": mask is not None,
        "traced epsilon": step.has_traced_epsilon,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        batch = Moments(*measure(step.norm, fit.x, *(() if mask is None else (mask,))))
        if statistics.axis_name is not None:
            batch, count = across_devices(batch, count, statistics.axis_name, statistics.groups)
        y = step.infer(
            batch, f"cuDNN takes no {obstacle}, so it cannot compute these moments", mask
        )
    else:
        y, batch = step.train()
    return y, updated(batch, count, running, momentum, statistics.unbiased)


def _inference(
    layer: _Layer,
    options: Options,
    mask: jax.Array | None,
    mean: jax.Array,
    variance: jax.Array,
    *arguments: Any,
) -> jax.Array:
    step = _Step("batch_norm_inference", layer, options, *arguments)
    moments = Moments(
        step.fit.to_channels("moments.mean", mean), step.fit.to_channels("moments.var", variance)
    )
    # That option otherwise sends whatever it can to the handlers.
    stays = options.deterministic and options.implementation == "auto"
    obstacle = "XLA's kernel sums nothing, so is deterministic" if stays else None
    return step.infer(moments, obstacle, None if mask is None else step.fit.as_mask(mask))
