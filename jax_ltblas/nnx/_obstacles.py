"""Why `convert` must leave a layer, or its weight, as it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax

from jax_ltblas._core.dtypes import is_real_float
from jax_ltblas._ops.products import dot_general
from jax_ltblas._ops.training.api import QuantizedDotGeneral
from jax_ltblas.nnx._batch_norm import BatchNorm
from jax_ltblas.nnx._frozen import is_frozen, matrix_shape
from jax_ltblas.nnx._linear import Linear, LinearGeneral

COUNTERPARTS: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.BatchNorm: BatchNorm,
}
NEW_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Linear: {"activation": None, "implementation": None, "quantizes_inputs": False},
    LinearGeneral: {"implementation": None, "quantizes_inputs": False},
    BatchNorm: {"activation": None, "implementation": None},
}


def has_kernel(layer: Any) -> bool:
    return isinstance(layer, nnx.Linear | nnx.LinearGeneral)


def obstacle_to_swapping(layer: Any) -> str | None:
    if type(layer) not in (*COUNTERPARTS, *COUNTERPARTS.values()):
        if isinstance(layer, tuple(COUNTERPARTS)):
            return "it is a subclass, which may compute something else"
        return "this package has no such layer"
    if type(layer) in COUNTERPARTS and (
        taken := NEW_ATTRIBUTES[COUNTERPARTS[type(layer)]].keys() & vars(layer)
    ):
        return f"it has an attribute {min(taken)} of its own"
    if not has_kernel(layer):
        types = layer.param_dtype, layer.dtype or layer.param_dtype
        return None if all(map(is_real_float, map(np.dtype, types))) else "it is not real"
    if is_frozen(layer):
        return "its weight is already quantised or sparse"
    product = layer.dot_general
    is_ours = product is dot_general or isinstance(product, QuantizedDotGeneral)
    if not (is_ours or product in (None, lax.dot_general)) or vars(layer).get("dot_general_cls"):
        return "it has a dot_general of its own"
    return None


def obstacle_to_8_bits(layer: Any) -> str | None:
    dtype = layer.kernel.get_value().dtype
    return None if is_real_float(dtype) and dtype.itemsize > 1 else f"it is {dtype}"


class Freezable:
    """Knows the whole model, as other parts of it may need a kernel to stay a dense parameter."""

    def __init__(self, nodes: Sequence[Any], selected: Sequence[Any]) -> None:
        """`nodes` are all that `nnx.iter_graph` gives: modules, containers and variables."""
        frozen = {
            id(layer)
            for layer in selected
            if not (obstacle_to_swapping(layer) or _obstacle_to_freezing(layer))
        }
        self._needed: dict[int, str] = {}
        for node in nodes:
            name = type(node).__name__
            if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm):
                inner = (each for _, each in nnx.iter_graph(node))
                self._needed |= dict.fromkeys(map(id, inner), f"a {name} rewrites it at each call")
            holder = "dense " * isinstance(node, nnx.Module) + name
            for value in _children(node, but="kernel" if id(node) in frozen else None):
                self._needed.setdefault(id(value), f"it is tied to a {holder}'s")

    def obstacle(self, layer: Any) -> str | None:
        return _obstacle_to_freezing(layer) or self._needed.get(id(layer.kernel))


def _children(node: Any, but: str | None) -> list[Any]:
    if isinstance(node, nnx.Pytree):
        return [value for name, value in vars(node).items() if name != but]
    if isinstance(node, Mapping):
        return list(node.values())
    return [each for each in jax.tree.leaves(node, lambda x: x is not node) if each is not node]


def _obstacle_to_freezing(layer: Any) -> str | None:
    if getattr(layer, "batch_axis", None):
        return "it has batch axes"
    if layer.promote_dtype is not promote_dtype:
        return "the layer has a promote_dtype of its own, which may change it"
    if matrix_shape(layer) is None:
        return "its last axes are not the layer's features; stack layers along axis 0"
    return None


def refuse_if_lent_to_a_transform(modules: Sequence[Any]) -> None:
    """On leaving, the transform would empty the caller's model, and then fail on the new types."""
    # Flax has no public way to ask, so a release without these names only loses the check.
    context = getattr(getattr(nnx, "graphlib", None), "GRAPH_CONTEXT", None)
    for stack in getattr(context, "update_context_stacks", {}).values():
        lent = [getattr(each, "inner_ref_outer_index", None) or () for each in stack]
        if any(module in each for each in lent for module in modules):
            raise ValueError(
                "convert: the model is an argument of nnx.jit or another NNX transform, which "
                "cannot change a layer's type. Convert it outside, or convert and return "
                "nnx.clone(model)."
            )
