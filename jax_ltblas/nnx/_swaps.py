"""What `convert` would make of one layer, and why it must leave others as they are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax
from jax.typing import DTypeLike

from jax_ltblas._arrays.checks import TYPE_NAMES, as_block, check_type
from jax_ltblas._arrays.codes import Block
from jax_ltblas._core.dtypes import E2M1, FOUR_BITS, is_real_float
from jax_ltblas._core.jax_internals import resolve_precision
from jax_ltblas._ops.products import dot_general
from jax_ltblas._ops.recipes.dense import QuantizedDotGeneral, quantized_dot_general
from jax_ltblas.nnx._frozen import Freezing, frozen_variable, is_frozen, matrix_shape
from jax_ltblas.nnx._linear import Linear, LinearGeneral
from jax_ltblas.nnx._norms import BatchNorm, GroupNorm

_BY_COLUMN, _BY_GROUP, _MXFP4 = (None, 1), (128, 1), (32, 1)

COUNTERPARTS: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.BatchNorm: BatchNorm,
    nnx.GroupNorm: GroupNorm,
}
NEW_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Linear: {"activation": None, "implementation": None, "quantizes_inputs": False},
    LinearGeneral: {"implementation": None, "quantizes_inputs": False},
    BatchNorm: {"activation": None, "implementation": None},
    GroupNorm: {"activation": None, "implementation": None},
}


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
    dtype = None if quantize is None else _as_narrow_type(quantize)
    freezes = dtype is not None or sparsify
    is_four_bits = dtype is not None and dtype in FOUR_BITS
    conflicts = {
        "block needs quantize": block is not None and dtype is None,
        "quantize_inputs needs quantize": quantize_inputs and dtype is None,
        "precision goes with quantize, sparsify or recipe": (
            precision is not None and recipe is None and not freezes
        ),
        "4-bit weights go with neither quantize_inputs nor sparsify": (
            is_four_bits and (quantize_inputs or sparsify)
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
    if block is None:
        block = _BY_COLUMN if not is_four_bits else _MXFP4 if dtype == E2M1 else _BY_GROUP
    block = as_block("convert", block)
    return Request(
        Freezing(dtype, block, bool(prune), bool(sparsify)) if freezes else None,
        bool(quantize_inputs),
        None if recipe is None else quantized_dot_general(recipe),
        precision,
    )


def _as_narrow_type(quantize: Any) -> np.dtype:
    try:
        dtype = np.dtype(quantize)
    except TypeError:
        raise TypeError(f"convert: quantize must be {TYPE_NAMES}, not {quantize!r}") from None
    check_type("convert", "quantize", dtype)
    return dtype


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
    """Says which kernels may be frozen, as other parts of a model may need one to stay dense."""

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
            holder = f"dense {name}" if isinstance(node, nnx.Module) else name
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
    """Raises inside an NNX transform, which on leaving would empty the model and then fail."""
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
        reason = repr(kernel.get_value())
        if self._request.quantizes_inputs:
            reason += ", inputs quantised"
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
