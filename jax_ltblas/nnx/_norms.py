"""Flax's batch and group norm layers, on this package's normalisation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ltblas._core.options import Implementation, resolve_options
from jax_ltblas._ops.batch_norm.api import Activation, Arguments, batch_norm, batch_norm_inference
from jax_ltblas._ops.batch_norm.group_norm import in_groups
from jax_ltblas._ops.batch_norm.reference import Moments


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with its state and promotion, and a fused activation and residual.

    Args:
        activation: `None`, `"relu"` or `"silu"`.
        implementation: as in `options`; `None` takes it from there at each call.

    `use_fast_variance` has no effect: the variance is accurate at a large mean either way.
    """

    __module__ = "jax_ltblas.nnx"

    def __init__(
        self,
        num_features: int,
        *,
        activation: Activation = None,
        implementation: Implementation | None = None,
        **flax_arguments: Any,
    ) -> None:
        Arguments("BatchNorm").activation(activation)
        resolve_options(implementation)
        super().__init__(num_features, **flax_arguments)
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Gives `activation(normalised * scale + bias + residual)`. Training updates moments."""
        running = Moments(self.mean[...], self.var[...])
        scale, bias = _scale_and_bias(self)
        # The moments only take part in the promotion. A variance can exceed f16's range.
        x, _, _, scale, bias = self.promote_dtype((x, *running, scale, bias), dtype=self.dtype)
        x = x.astype(_result_type(self, x, scale, bias, residual))
        shared: dict[str, Any] = {
            "axis": self.axis,
            "epsilon": self.epsilon,
            "residual": residual,
            "mask": mask,
            "activation": self.activation,
            "implementation": self.implementation,
        }
        if self._uses_running_average(use_running_average):
            return batch_norm_inference(x, scale, bias, running, **shared)
        y, updated = batch_norm(
            x,
            scale,
            bias,
            running=running,
            momentum=self.momentum,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            **shared,
        )
        for variable, new, old in zip((self.mean, self.var), updated, running, strict=True):
            variable[...] = jax.lax.stop_gradient(new).astype(old.dtype)
        return y

    def _uses_running_average(self, argument: bool | None) -> bool:
        chosen = self.use_running_average if argument is None else argument
        if chosen is None:
            raise ValueError(
                "BatchNorm: use_running_average is None in both the constructor and the call. "
                "Pass it to one, or call train() or eval() on the model."
            )
        return chosen


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with its arguments, state and promotion, and a fused activation.

    Args:
        activation: `None`, `"relu"` or `"silu"`.
        implementation: as in `options`; `None` takes it from there at each call.

    `use_fast_variance` has no effect: the variance is accurate at a large mean either way.
    """

    __module__ = "jax_ltblas.nnx"

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        activation: Activation = None,
        implementation: Implementation | None = None,
        **flax_arguments: Any,
    ) -> None:
        Arguments("GroupNorm").activation(activation)
        resolve_options(implementation)
        super().__init__(num_features, num_groups, group_size, **flax_arguments)
        self.activation = activation
        self.implementation = implementation

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Gives `activation(normalised * scale + bias)`."""
        scale, bias = _scale_and_bias(self)
        x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        if x.shape[-1:] != (features := self.num_groups * self.group_size,):
            raise ValueError(f"GroupNorm: x {x.shape} must have {features} channels last")
        reduced = self.reduction_axes
        if reduced is not None:
            # Flax takes the last of them for the channels, whichever it names.
            reduced = sorted({axis % x.ndim for axis in np.atleast_1d(reduced).tolist()})[:-1]
        return in_groups(
            "GroupNorm",
            x.astype(_result_type(self, x, scale, bias)),
            scale,
            bias,
            self.num_groups,
            self.epsilon,
            self.activation,
            self.implementation,
            reduction_axes=reduced,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
        )


def _scale_and_bias(layer: BatchNorm | GroupNorm) -> list[Any]:
    return [None if each is None else each[...] for each in (layer.scale, layer.bias)]


def _result_type(
    layer: BatchNorm | GroupNorm, x: jax.Array, scale: Any, bias: Any, residual: Any = None
) -> np.dtype:
    """Promotes as in Flax's `norm(x) + residual`, where our functions would keep x's type."""
    terms = (scale, bias, residual) if layer.dtype is None else (residual,)
    return jnp.result_type(layer.dtype or x, *(each for each in terms if each is not None))
