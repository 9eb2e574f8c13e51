"""What `convert` would make of one layer. Nothing here changes a model."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import lax

from jax_ltblas._core.dtypes import is_real_float
from jax_ltblas._ops.products import dot_general
from jax_ltblas._ops.training.api import QuantizedDotGeneral
from jax_ltblas.nnx._batch_norm import BatchNorm
from jax_ltblas.nnx._frozen import Freezing, is_frozen
from jax_ltblas.nnx._linear import Linear, LinearGeneral
from jax_ltblas.nnx._request import Request

_COUNTERPARTS: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.BatchNorm: BatchNorm,
}
_NEW_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Linear: {"activation": None, "implementation": None, "quantizes_inputs": False},
    LinearGeneral: {"implementation": None, "quantizes_inputs": False},
    BatchNorm: {"activation": None, "implementation": None},
}


class Swap(NamedTuple):
    action: str
    reason: str
    # None leaves the layer as it is.
    new_class: type | None = None
    attributes: dict[str, Any] | None = None


def has_kernel(layer: Any) -> bool:
    return isinstance(layer, nnx.Linear | nnx.LinearGeneral)


class Planner:
    def __init__(self, request: Request) -> None:
        self._request = request
        # Layers that share a kernel go on sharing it.
        self._frozen: dict[Any, nnx.Variable] = {}

    def plan(self, layer: Any, is_selected: bool) -> Swap:
        if obstacle := _obstacle_to_swapping(layer):
            return Swap("skipped", obstacle)
        new_class = _COUNTERPARTS.get(type(layer), type(layer))
        attributes = {} if new_class is type(layer) else dict(_NEW_ATTRIBUTES[new_class])
        if has_kernel(layer) and layer.dot_general in (None, lax.dot_general):
            attributes["dot_general"] = dot_general
        if not is_selected or self._request.is_empty:
            return Swap("swapped", "", new_class, attributes)
        if obstacle := self._obstacle_to_request(layer):
            return Swap("swapped", f"its weight is skipped: {obstacle}", new_class, attributes)
        if (freezing := self._request.freezing) is None:
            product = self._request.training_product
            return Swap(
                "trainable", repr(product), new_class, attributes | {"dot_general": product}
            )
        kernel = self._frozen_kernel(layer, freezing)
        attributes |= {
            "kernel": kernel,
            "param_dtype": layer.kernel.get_value().dtype,
            "quantizes_inputs": self._request.quantizes_inputs,
        }
        reason = repr(kernel.get_value()) + ", inputs quantised" * self._request.quantizes_inputs
        return Swap("sparse" if freezing.sparsifies else "quantized", reason, new_class, attributes)

    def _obstacle_to_request(self, layer: Any) -> str | None:
        if not is_real_float(dtype := layer.kernel.get_value().dtype) or dtype.itemsize < 2:
            return f"it is {dtype}"
        if self._request.freezing and getattr(layer, "batch_axis", None):
            return "it has batch axes"
        return None

    def _frozen_kernel(self, layer: Any, freezing: Freezing) -> nnx.Variable:
        """No `Param`, so that gradients and optimisers pass it by."""
        kernel = layer.kernel.get_value()
        shape = _matrix_shape(layer, kernel.shape)

        def freeze(kernel: jax.Array) -> Any:
            return freezing.apply(kernel.reshape(shape), layer.dtype)

        if isinstance(kernel, jax.ShapeDtypeStruct):
            freeze = functools.partial(jax.eval_shape, freeze)
        key = id(layer.kernel), shape, layer.dtype
        if key not in self._frozen:
            self._frozen[key] = nnx.Variable(freeze(kernel))
        return self._frozen[key]


def _obstacle_to_swapping(layer: Any) -> str | None:
    if type(layer) not in (*_COUNTERPARTS, *_COUNTERPARTS.values()):
        if isinstance(layer, tuple(_COUNTERPARTS)):
            return "it is a subclass, which may compute something else"
        return "this package has no such layer"
    if not has_kernel(layer):
        types = layer.param_dtype, layer.dtype or layer.param_dtype
        return None if all(map(is_real_float, map(np.dtype, types))) else "it is not real"
    if is_frozen(layer):
        return "its weight is already quantised or sparse"
    product = layer.dot_general
    is_known = product in (None, lax.dot_general, dot_general) or isinstance(
        product, QuantizedDotGeneral
    )
    if not is_known or getattr(layer, "dot_general_cls", None):
        return "it has a dot_general of its own"
    return None


def _matrix_shape(layer: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Leading axes, as of layers that `nnx.vmap` has stacked, stay."""
    if isinstance(layer, nnx.Linear):
        return shape
    columns = len(shape) - len(layer.out_features)
    rows = columns - len(layer.in_features)
    return *shape[:rows], math.prod(shape[rows:columns]), math.prod(shape[columns:])
