"""`convert`, which swaps a model's layers for ours in place."""

import dataclasses
from typing import Any, ClassVar, NoReturn

from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jax_ltblas._arrays.codes import Block
from jax_ltblas._core.reports import Report
from jax_ltblas.nnx._experts import FrozenExperts, plan_experts, stacks_of
from jax_ltblas.nnx._layout import has_weight, weight_name
from jax_ltblas.nnx._swaps import (
    Freezable,
    Planner,
    Request,
    checked_request,
    refuse_if_lent_to_a_transform,
)


@dataclasses.dataclass(frozen=True)
class Conversion:
    _HEADINGS: ClassVar[tuple[str, ...]] = ("action", "layer", "path, and why")

    path: str
    layer: str
    action: str
    reason: str

    def _cells(self) -> tuple[str, ...]:
        return self.action, self.layer, self.path


class ConversionReport(Report[Conversion]):
    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("this is convert's report, not the model, which convert changes in place")


def convert(
    model: Any,
    *,
    weights: nnx.filterlib.Filter = ...,
    embeddings: bool = False,
    experts: nnx.filterlib.Filter = None,
    quantize: DTypeLike | None = None,
    block: Block | None = None,
    quantize_inputs: bool = False,
    sparsify: bool = False,
    prune: bool = False,
    recipe: str | None = None,
    precision: lax.PrecisionLike = None,
) -> Report[Conversion]:
    """Swaps a model's layers for ours, in place.

    It takes `Linear`, `LinearGeneral`, `LoRALinear`, `Einsum`, `Embed`, `BatchNorm` and
    `GroupNorm`. With no other argument, the weights stay as they are, and one that already is
    `Quantized` or `Sparse` is adopted. An error leaves the model unchanged.

    Args:
        weights: an NNX filter, such as `nnx.PathContains("mlp")`, for the kernels that the other
            arguments apply to.
        embeddings: let `weights` select the tables of `Embed` layers too.
        experts: a filter for bare parameters `[..., E, K, N]` of your own modules, to quantise
            too. Your code must multiply by them with `lt.moe`, `lt.ragged_dot` or `@`.
        quantize: a 4- or 8-bit type to store them in, for inference.
        block: as for `lt.quantize`, on a kernel seen as `[K, N]`. The default is a scale a column
            in 8 bits, groups of 128 in int4 and uint4, and MXFP4's groups of 32 in `float4_e2m1fn`.
        quantize_inputs: also quantise those layers' inputs at each call, to multiply in 8 bits.
        sparsify: compress them, for inference. They must be 2:4 already, unless `prune` is true.
        prune: first keep the two largest of each four, which costs accuracy without retraining.
        recipe: keep them dense, and train them through `lt.quantized_dot_general(recipe)`.
        precision: to give those layers, as a `..._FAST_ACCUM` preset. `None` keeps each one's own.

    Returns:
        A sequence that prints as a table, and has `.as_dicts()`. Each layer with variables has an
        entry with `.path`, `.layer`, `.reason` and `.action`: `"swapped"`, `"quantized"`,
        `"sparse"`, `"trainable"` or `"skipped"`.
    """
    request = checked_request(quantize, block, quantize_inputs, sparsify, prune, recipe, precision)
    graph = list(nnx.iter_graph(model))
    found = [each for each in graph if isinstance(each[1], nnx.Module)]
    if not (modules := [module for _, module in found]):
        raise TypeError(
            f"convert: model must be or hold a flax.nnx.Module, not {type(model).__name__}. For "
            "Linen and Equinox, use lt.accelerate."
        )
    refuse_if_lent_to_a_transform(modules)
    layers = {
        path: module for path, module in found if _has_variables(module) or has_weight(module)
    }
    selected = _select(layers, weights, embeddings, request)
    if not request.is_empty and not selected and experts is None:
        raise ValueError(
            f"convert: weights={weights!r} selects the kernel of no Linear, LinearGeneral or "
            "Einsum. To select by name, use nnx.PathContains(name). For an Embed, pass "
            "embeddings=True, and for bare parameters, experts."
        )

    nodes = [node for _, node in graph]
    planner = Planner(request, Freezable(nodes, list(selected.values()), sparsify))
    stacks = _planned_experts(layers, nodes, experts, request)
    plans = []
    for path, layer in layers.items():
        if own := [plan for plan in stacks if plan[1] is layer]:
            plans += own
            continue
        try:
            swap = planner.plan(layer, path in selected)
        except Exception as error:
            error.add_note(f"convert met this in {_name(path)}, and leaves the model unchanged.")
            raise
        if stacks_of(layer):
            swap = swap._replace(reason=f"{swap.reason}; experts= can select its stacked weights")
        plans.append((path, layer, swap))
    entries = [
        Conversion(_name(path), type(layer).__name__, swap.action, swap.reason)
        for path, layer, swap in plans
    ]

    paths = {*selected, *(path for path, _, _ in stacks)}
    chosen = [entry for plan, entry in zip(plans, entries, strict=True) if plan[0] in paths]
    if not request.is_empty and all(entry.action in ("skipped", "swapped") for entry in chosen):
        reasons = "".join(f"\n  {entry.path} ({entry.layer}): {entry.reason}" for entry in chosen)
        raise ValueError(
            f"convert: no selected weight can be converted, so the model is unchanged.{reasons}"
        )

    # The layers stay the same objects, so whatever else refers to them sees the change.
    for _, layer, swap in plans:
        for attribute, value in swap.attributes.items():
            setattr(layer, attribute, value)
        object.__setattr__(layer, "__class__", swap.new_class)
    skipped = sum(entry.action == "skipped" for entry in entries)
    footer = f"Layers converted: {len(entries) - skipped}. Skipped: {skipped}."
    return ConversionReport(entries, footer)


def _name(path: Any) -> str:
    return ".".join(map(str, path)) or "(the model)"


def _has_variables(module: Any) -> bool:
    return any(isinstance(value, nnx.Variable) for value in vars(module).values())


def _select(
    layers: dict[Any, Any], weights: Any, embeddings: bool, request: Request
) -> dict[Any, Any]:
    if request.is_empty and weights is not ...:
        raise ValueError("convert: weights goes with quantize, sparsify or recipe")
    if request.is_empty and embeddings:
        raise ValueError("convert: embeddings goes with quantize or recipe")
    selects = nnx.filterlib.to_predicate(weights)
    return {
        path: layer
        for path, layer in layers.items()
        if has_weight(layer)
        and (embeddings or not isinstance(layer, nnx.Embed))
        and selects((*path, weight_name(layer)), getattr(layer, weight_name(layer)))
    }


def _planned_experts(
    layers: dict[Any, Any], nodes: list[Any], experts: Any, request: Request
) -> list[Any]:
    if experts is None:
        return []
    if request.freezing is None or request.freezing.sparsifies:
        raise ValueError("convert: experts goes with quantize, and not with sparsify")
    if not (plans := list(plan_experts(layers, nodes, experts, request.freezing))):
        frozen = [
            _name((*path, name))
            for path, layer in layers.items()
            for name, held in vars(layer).items()
            if isinstance(held, FrozenExperts)
        ]
        already = f" These stacks are quantised already: {', '.join(frozen)}." if frozen else ""
        raise ValueError(
            f"convert: experts={experts!r} selects no nnx.Param of three axes or more in a module "
            f"of your own.{already} To select by name, use nnx.PathContains(name). For Flax's "
            "layers, stacked or not, use weights."
        )
    return plans
