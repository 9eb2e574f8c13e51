"""`Linear`, and what `convert` makes of Flax's `LinearGeneral` and `LoRALinear`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax

from jax_ltblas._core.options import Implementation, options, resolve_options
from jax_ltblas._ops.matmul.arguments import Request, check_activation
from jax_ltblas._ops.matmul.product import ACTIVATIONS, Activation
from jax_ltblas._ops.products import dot_general, linear
from jax_ltblas._ops.recipes.dense import QuantizedDotGeneral
from jax_ltblas.nnx._frozen import frozen_product, is_frozen, promoted, refuse_if_thawed


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, with its arguments, state and promotion, and a fused activation.

    Args:
        activation: `None`, `"relu"`, `"silu"` or `"gelu"` (the tanh form).
        implementation: as in `options`; `None` takes it from there at each call.

    A `quantized_dot_general` fuses the bias. With any other `dot_general`, XLA adds it.
    """

    __module__ = "jax_ltblas.nnx"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **flax_arguments: Any,
    ) -> None:
        check_activation("Linear", activation)
        resolve_options(implementation)
        flax_arguments.setdefault("dot_general", dot_general)
        super().__init__(in_features, out_features, **flax_arguments)
        self.activation = activation
        self.implementation = implementation
        self.quantizes_inputs = False

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        with options(implementation=self.implementation):
            if is_frozen(self):
                kernel = self.kernel.get_value()
                return frozen_product(
                    self, inputs, kernel, self.bias, self.activation, out_sharding
                )
            refuse_if_thawed(self)
            if self.dot_general is dot_general and (operands := self._fusable_operands(inputs)):
                return linear(
                    *operands,
                    activation=self.activation,
                    precision=self.precision,
                    preferred_element_type=self.preferred_element_type,
                    out_sharding=out_sharding,
                )
            if trains_in_8_bits(self):
                axes = [inputs.ndim - 1]
                y = trained_product(self, inputs, self.kernel[...], self.bias, axes, out_sharding)
            else:
                y = super().__call__(inputs, out_sharding)
        return y if self.activation is None else ACTIVATIONS[self.activation](y)

    def _fusable_operands(self, inputs: jax.Array) -> tuple[Any, Any, Any] | None:
        """Gives the operands if `linear`, whose bias never widens the result, has Flax's type."""
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = self.promote_dtype((inputs, self.kernel[...], bias), dtype=self.dtype)
        product = jnp.dtype(self.preferred_element_type or x.dtype)
        fits = bias is None or jnp.promote_types(bias.dtype, product) == product
        return (x, kernel, bias) if x.dtype == kernel.dtype and fits else None


class LoRALinear(nnx.LoRALinear, Linear):
    """Flax's layer, whose call reaches our `Linear` for the base product. `convert` makes it."""


class LinearGeneral(nnx.LinearGeneral):
    """Flax's layer on this package's products. `convert` makes it."""

    implementation: Implementation | None
    quantizes_inputs: bool

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        with options(implementation=self.implementation):
            if not is_frozen(self):
                refuse_if_thawed(self)
                if trains_in_8_bits(self) and not self.batch_axis:
                    axes = sorted(axis % inputs.ndim for axis in self.axis)
                    return trained_product(
                        self, inputs, self.kernel[...], self.bias, axes, out_sharding
                    )
                return super().__call__(inputs, out_sharding)
            rows, sharding = self._as_rows(inputs), self._merged(inputs, out_sharding)
            y = frozen_product(self, rows, self.kernel.get_value(), self.bias, None, sharding)
        return lax.reshape(y, (*y.shape[:-1], *self.out_features), out_sharding=out_sharding)

    def _merged(self, inputs: jax.Array, sharding: Any) -> Any:
        """Gives the result's sharding while its features are one axis, split as the first is."""
        rank = inputs.ndim - len(self.axis) + 1
        if isinstance(sharding, jax.NamedSharding):
            return sharding.update(spec=self._merged(inputs, sharding.spec))
        return None if sharding is None else sharding.update(partitions=tuple(sharding)[:rank])

    def _as_rows(self, inputs: jax.Array) -> jax.Array:
        """Merges the contracted axes, which Flax pairs with the kernel's in ascending order."""
        axes = sorted(axis + inputs.ndim if axis < 0 else axis for axis in self.axis)
        x = jnp.moveaxis(inputs, axes, range(-len(axes), 0))
        if x.shape[-len(axes) :] != self.in_features:
            raise ValueError(
                f"LinearGeneral: the axes {self.axis} of inputs {inputs.shape} must have the sizes "
                f"{self.in_features}"
            )
        return lax.collapse(x, x.ndim - len(axes))


def trains_in_8_bits(layer: Any) -> bool:
    is_usual = layer.promote_dtype is promote_dtype and not vars(layer).get("dot_general_cls")
    return isinstance(layer.dot_general, QuantizedDotGeneral) and is_usual


def trained_product(
    layer: Any,
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    axes: list[int],
    out_sharding: Any = None,
) -> jax.Array:
    """Takes the steps that the layer would take if it were frozen, so both give the same bits."""
    x, bias, dtype = promoted(layer, x, kernel.dtype, bias)
    numbers = (axes, list(range(len(axes)))), ((), ())
    request = Request.of(layer.precision, dtype, out_sharding)
    return layer.dot_general.with_bias(x, kernel, bias, numbers, request)
