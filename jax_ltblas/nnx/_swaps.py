"""What `convert` would make of one layer, and why it must leave others as they are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax
from jax.typing import DTypeLike

from jax_ltblas._arrays.checks import TYPE_NAMES, as_block, check_type
from jax_ltblas._arrays.codes import Block
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.dtypes import E2M1, FOUR_BITS, is_real_float
from jax_ltblas._core.jax_internals import resolve_precision
from jax_ltblas._ops.products import dot_general
from jax_ltblas._ops.recipes.dense import QuantizedDotGeneral, quantized_dot_general
from jax_ltblas._ops.sparse.container import Sparse
from jax_ltblas.nnx._einsum import Einsum, einsum
from jax_ltblas.nnx._embed import Embed
from jax_ltblas.nnx._frozen import Freezing, frozen_variable, is_frozen, rewrapped
from jax_ltblas.nnx._layout import ends_in, has_weight, layout_of, weight_name, weight_of
from jax_ltblas.nnx._linear import Linear, LinearGeneral, LoRALinear
from jax_ltblas.nnx._norms import BatchNorm, GroupNorm

_BY_COLUMN, _BY_GROUP, _MXFP4 = (None, 1), (128, 1), (32, 1)

COUNTERPARTS: dict[type, type] = {
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.LoRALinear: LoRALinear,
    nnx.Einsum: Einsum,
    nnx.Embed: Embed,
    nnx.BatchNorm: BatchNorm,
    nnx.GroupNorm: GroupNorm,
}
_OF_PRODUCTS = {"implementation": None, "quantizes_inputs": False}
NEW_ATTRIBUTES: dict[type, dict[str, Any]] = {
    Linear: {"activation": None, **_OF_PRODUCTS},
    LinearGeneral: _OF_PRODUCTS,
    LoRALinear: {"activation": None, **_OF_PRODUCTS},
    Einsum: {"dot_general": dot_general, "keeps_kernel_axes": False, **_OF_PRODUCTS},
    Embed: {
        "dot_general": dot_general,
        "precision": None,
        "preferred_element_type": None,
        **_OF_PRODUCTS,
    },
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


def obstacle_to_swapping(layer: Any) -> str | None:
    if type(layer) not in (*COUNTERPARTS, *COUNTERPARTS.values()):
        if isinstance(layer, tuple(COUNTERPARTS)):
            return "it is a subclass, which may compute something else"
        if isinstance(layer, nnx.LoRA):
            return "adapters stay dense, so that they train"
        return "this package has no such layer"
    if type(layer) in COUNTERPARTS and (
        taken := NEW_ATTRIBUTES[COUNTERPARTS[type(layer)]].keys() & vars(layer)
    ):
        return f"it has an attribute {min(taken)} of its own"
    if type(layer) is nnx.GroupNorm and layer.reduction_axes is not None:
        # Flax 0.12.12 mixes up the groups if two axes are not reduced, which depends on the input.
        return "it has reduction_axes, with which Flax's layer can give other numbers than ours"
    if not has_weight(layer):
        types = layer.param_dtype, layer.dtype or layer.param_dtype
        return None if all(map(is_real_float, map(np.dtype, types))) else "it is not real"
    if getattr(layer, "einsum_op", einsum) not in (einsum, jnp.einsum):
        return "it has an einsum_op of its own"
    product = getattr(layer, "dot_general", None)
    is_ours = product is dot_general or isinstance(product, QuantizedDotGeneral)
    if not (is_ours or product in (None, lax.dot_general)) or vars(layer).get("dot_general_cls"):
        return "it has a dot_general of its own"
    return _obstacle_to_adopting(layer) if is_frozen(layer) else None


def _obstacle_to_adopting(layer: Any) -> str | None:
    if getattr(layer, "_ltblas_was_frozen", False):
        return "its weight is already quantised or sparse"
    if obstacle := _obstacle_to_matrices(layer):
        return f"its quantised or sparse weight cannot be adopted: {obstacle}"
    weight, layout = weight_of(layer), layout_of(layer)
    assert layout is not None
    keeps_axes = isinstance(layer, nnx.Einsum | nnx.Embed)
    if keeps_axes and isinstance(weight, Sparse):
        return "it cannot adopt a Sparse"
    shape = layout.shape if keeps_axes else layout.matrix_shape
    return None if ends_in(weight, shape) else f"its {weight!r} must have the shape {shape}"


def obstacle_to_8_bits(weight: Any) -> str | None:
    dtype = weight.dtype
    return None if is_real_float(dtype) and dtype.itemsize > 1 else f"it is {dtype}"


class Freezable:
    """Says which kernels may be frozen, as other parts of a model may need one to stay dense."""

    def __init__(self, nodes: Sequence[Any], selected: Sequence[Any], sparsifies: bool) -> None:
        """`nodes` are all that `nnx.iter_graph` gives: modules, containers and variables."""
        self._sparsifies = sparsifies
        frozen = {
            id(layer)
            for layer in selected
            if not (obstacle_to_swapping(layer) or self._own_obstacle(layer))
        }
        self._needed: dict[int, str] = {}
        for node in nodes:
            name = type(node).__name__
            if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm):
                inner = (each for _, each in nnx.iter_graph(node))
                self._needed |= dict.fromkeys(map(id, inner), f"a {name} rewrites it at each call")
            holder = f"dense {name}" if isinstance(node, nnx.Module) else name
            for value in children(node, but=weight_name(node) if id(node) in frozen else None):
                self._needed.setdefault(id(value), f"it is tied to a {holder}'s")

    def obstacle(self, layer: Any) -> str | None:
        held = getattr(layer, weight_name(layer))
        return self._own_obstacle(layer) or self._needed.get(id(held))

    def _own_obstacle(self, layer: Any) -> str | None:
        if self._sparsifies and isinstance(layer, nnx.Embed):
            return "rows cannot be looked up in a sparse table"
        if obstacle := _obstacle_to_matrices(layer):
            return obstacle
        if (layout := layout_of(layer)) and not ends_in(weight_of(layer), layout.shape):
            return "its last axes are not the layer's features; stack layers along axis 0"
        return None


def children(node: Any, but: str | None = None) -> list[Any]:
    if isinstance(node, nnx.Pytree):
        return [value for name, value in vars(node).items() if name != but]
    if isinstance(node, Mapping):
        return list(node.values())
    return [each for each in jax.tree.leaves(node, lambda x: x is not node) if each is not node]


def _obstacle_to_matrices(layer: Any) -> str | None:
    if getattr(layer, "batch_axis", None):
        return "it has batch axes"
    if layer.promote_dtype is not promote_dtype:
        return "the layer has a promote_dtype of its own, which may change it"
    if layout_of(layer) is None:
        return f"{layer.einsum_str!r} is not a plain product of matrices"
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
        if getattr(layer, "dot_general", dot_general) in (None, lax.dot_general):
            attributes["dot_general"] = dot_general
        if new_class is Einsum:
            attributes["einsum_op"] = einsum
        if has_weight(layer) and is_frozen(layer):
            return self._adoption(layer, is_selected, new_class, attributes)
        freezing, product = self._request.freezing, getattr(layer, "dot_general", None)
        if is_selected and not self._request.is_empty:
            obstacle = self._freezable.obstacle(layer) if freezing else None
            if not freezing and new_class in (Einsum, Embed):
                obstacle = _obstacle_to_matrices(layer)
            if obstacle := obstacle_to_8_bits(weight_of(layer)) or obstacle:
                return Swap("swapped", f"its weight is skipped: {obstacle}", new_class, attributes)
            if self._request.precision is not None:
                attributes["precision"] = self._request.precision
            if freezing:
                return self._frozen_swap(layer, freezing, new_class, attributes)
            product = attributes["dot_general"] = self._request.training_product
        if isinstance(product, QuantizedDotGeneral):
            return Swap("trainable", repr(product), new_class, attributes)
        if new_class is Embed and not self._request.is_empty:
            reason = "its table is skipped: it needs embeddings=True, and weights to select it"
            return Swap("swapped", reason, new_class, attributes)
        return Swap("swapped", "", new_class, attributes)

    def _frozen_swap(
        self, layer: Any, freezing: Freezing, new_class: type, attributes: dict[str, Any]
    ) -> Swap:
        held, layout = getattr(layer, weight_name(layer)), layout_of(layer)
        assert layout is not None
        is_table = new_class is Embed
        key = id(held), layout, is_table, layer.dtype if freezing.dtype is None else None
        if key not in self._frozen:
            frozen = freezing.apply(held, layout, layer.dtype)
            # A table keeps a row for each token, as in a checkpoint.
            self._frozen[key] = frozen_variable(held, frozen.mT if is_table else frozen, layout)
        attributes["param_dtype"] = weight_of(layer).dtype
        attributes["quantizes_inputs"] = self._request.quantizes_inputs
        if new_class is Einsum:
            attributes["keeps_kernel_axes"] = False
        return _holding(layer, self._frozen[key], "", new_class, attributes)

    def _adoption(
        self, layer: Any, is_selected: bool, new_class: type, attributes: dict[str, Any]
    ) -> Swap:
        held, weight = getattr(layer, weight_name(layer)), weight_of(layer)
        if isinstance(held, nnx.Param) or not isinstance(held, nnx.Variable):
            held = self._frozen.setdefault(id(held), rewrapped(held, weight))
        if new_class is Einsum:
            attributes["keeps_kernel_axes"] = True
        elif is_selected and self._request.quantizes_inputs:
            is_8_bits = weight.dtype.itemsize == 1 and weight.dtype not in FOUR_BITS
            attributes["quantizes_inputs"] = is_8_bits
        if is_selected and self._request.precision is not None:
            attributes["precision"] = self._request.precision
        return _holding(layer, held, ", adopted", new_class, attributes)


def _holding(
    layer: Any, variable: nnx.Variable, note: str, new_class: type, attributes: dict[str, Any]
) -> Swap:
    """Gives the swap after which the layer holds a quantised or sparse weight."""
    weight = variable.get_value()
    attributes |= {weight_name(layer): variable, "_ltblas_was_frozen": True}
    if attributes.get("quantizes_inputs"):
        note += ", inputs quantised"
    action = "quantized" if isinstance(weight, Quantized) else "sparse"
    return Swap(action, f"{weight!r}{note}", new_class, attributes)
