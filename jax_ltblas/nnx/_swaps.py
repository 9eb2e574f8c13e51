"""What `convert` would make of one layer. Nothing here changes a model."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import lax

from jax_ltblas._ops.products import dot_general
from jax_ltblas._ops.training.api import QuantizedDotGeneral
from jax_ltblas.nnx._frozen import Freezing, matrix_shape
from jax_ltblas.nnx._obstacles import (
    COUNTERPARTS,
    NEW_ATTRIBUTES,
    Freezable,
    has_kernel,
    obstacle_to_8_bits,
    obstacle_to_swapping,
)
from jax_ltblas.nnx._placement import frozen_variable
from jax_ltblas.nnx._request import Request


class Swap(NamedTuple):
    action: str
    reason: str
    new_class: type
    attributes: dict[str, Any]


class Planner:
    def __init__(self, request: Request, freezable: Freezable) -> None:
        self._request, self._freezable = request, freezable
        # Layers that share a kernel go on sharing it.
        self._frozen: dict[Any, nnx.Variable] = {}

    def plan(self, layer: Any, is_selected: bool) -> Swap:
        if obstacle := obstacle_to_swapping(layer):
            return Swap("skipped", obstacle, type(layer), {})
        new_class = COUNTERPARTS.get(type(layer), type(layer))
        attributes = {} if new_class is type(layer) else dict(NEW_ATTRIBUTES[new_class])
        if has_kernel(layer) and layer.dot_general in (None, lax.dot_general):
            attributes["dot_general"] = dot_general
        freezing, product = self._request.freezing, getattr(layer, "dot_general", None)
        if is_selected and not self._request.is_empty:
            obstacle = self._freezable.obstacle(layer) if freezing else None
            if obstacle := obstacle_to_8_bits(layer) or obstacle:
                return Swap("swapped", f"its weight is skipped: {obstacle}", new_class, attributes)
            if self._request.precision is not None:
                attributes["precision"] = self._request.precision
            if freezing:
                return self._frozen_swap(layer, freezing, new_class, attributes)
            product = attributes["dot_general"] = self._request.training_product
        if isinstance(product, QuantizedDotGeneral):
            return Swap("trainable", repr(product), new_class, attributes)
        return Swap("swapped", "", new_class, attributes)

    def _frozen_swap(
        self, layer: Any, freezing: Freezing, new_class: type, attributes: dict[str, Any]
    ) -> Swap:
        kernel = self._frozen_kernel(layer, freezing)
        attributes |= {
            "kernel": kernel,
            "param_dtype": layer.kernel.get_value().dtype,
            "quantizes_inputs": self._request.quantizes_inputs,
            "_ltblas_was_frozen": True,
        }
        reason = repr(kernel.get_value()) + ", inputs quantised" * self._request.quantizes_inputs
        return Swap("sparse" if freezing.sparsifies else "quantized", reason, new_class, attributes)

    def _frozen_kernel(self, layer: Any, freezing: Freezing) -> nnx.Variable:
        shape, value = matrix_shape(layer), layer.kernel.get_value()

        def freeze(kernel: jax.Array) -> Any:
            return freezing.apply(kernel.reshape(shape), layer.dtype)

        key = id(layer.kernel), shape, layer.dtype if freezing.dtype is None else None
        if key not in self._frozen:
            is_abstract = isinstance(value, jax.ShapeDtypeStruct)
            frozen = jax.eval_shape(freeze, value) if is_abstract else freeze(layer.kernel[...])
            self._frozen[key] = frozen_variable(layer, frozen)
        return self._frozen[key]
