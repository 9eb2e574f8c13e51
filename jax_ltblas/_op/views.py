"""Says which steps XLA can turn into a view of an array's memory, and where such a view starts."""

import math
from collections.abc import Iterator

import jax

from jax_ltblas._op.flow import Step, Value

# These steps leave the values in their order if their result is as large as their first operand.
_RESHAPES = (
    *("reshape", "squeeze", "expand_dims", "broadcast_in_dim"),
    *("slice", "tile", "stack", "unstack", "concatenate"),
)
_ANNOTATIONS = ("sharding_constraint", "reshard", "name", "pvary", "stop_gradient", "copy")
TAKING = ("slice", "split", "dynamic_slice")

# The libraries need pointers aligned to this many bytes, at least for their fast kernels.
_ALIGNMENT = 16


def relabels(step: Step) -> bool:
    if step.name == "bitcast_convert_type":
        return True
    if step.name == "pad":
        return all(each == 0 for sides in step.params["padding_config"] for each in sides)
    if step.name == "rev":
        return set(step.params["dimensions"]).isdisjoint(_long_axes(step.results[0]))
    if step.name not in (*_RESHAPES, *_ANNOTATIONS, "transpose", "convert_element_type"):
        return False
    before, after = step.operands[0].aval, step.results[0].aval
    return (before.dtype, before.size) == (after.dtype, after.size) and not _gathers(step)


def _gathers(step: Step) -> bool:
    """Says whether a step may gather. Under Auto axes, only a constraint to replicate shows it."""
    if step.name == "reshard":
        return bool(step.operands[0].aval.sharding != step.results[0].aval.sharding)
    wanted = step.params.get("sharding") if step.name == "sharding_constraint" else None
    return isinstance(wanted, jax.NamedSharding) and wanted.mesh.size > 1 and not any(wanted.spec)


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.aval.shape) if size != 1]


def behind_relabelling(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    """Gives the value as it was made, and its long axes' order then, if they are still whole."""
    order: list[int] | None = _long_axes(value)
    is_merged = False
    while (maker := value.maker) and relabels(maker):
        value, result = maker.operands[0], maker.results[0]
        if maker.name == "transpose":
            sources = [maker.params["permutation"][axis] for axis in _long_axes(result)]
            if order is not None and sources != sorted(sources):
                order = (
                    None if is_merged else [x for _, x in sorted(zip(sources, order, strict=True))]
                )
        else:
            sizes = [
                [each.aval.shape[axis] for axis in _long_axes(each)] for each in (value, result)
            ]
            is_merged |= sizes[0] != sizes[1]
    return value, None if order is None else tuple(order)


def relabellings(value: Value) -> Iterator[Value]:
    """Yields the value in each form that shares its memory."""
    for alias in value.aliases():
        yield alias
        for step in filter(relabels, alias.readers()):
            yield from relabellings(step.results[0])


def is_update(step: Step, part: Value) -> bool:
    """Says whether `step` puts `part` into a larger array, where XLA may have it written."""
    if step.name == "scatter":
        return step.operands[2].atom is part.atom and _has_one_window(step)
    if step.name != "dynamic_update_slice":
        return False
    whole, update, *_ = step.operands
    return update.atom is part.atom and is_contiguous(step, whole, update)


def is_contiguous(step: Step, whole: Value, part: Value) -> bool:
    if any(stride != 1 for stride in step.params.get("strides") or ()):
        return False
    shape = part.aval.shape
    cut = [axis for axis, size in enumerate(whole.aval.shape) if size != shape[axis]]
    return math.prod(shape[: max(cut, default=0)]) == 1


def is_aligned(step: Step, whole: Value, part: Value) -> bool:
    """Says whether a slice starts aligned. XLA checks only a contiguous slice's size."""
    starts = list(step.params.get("start_indices") or [None] * whole.aval.ndim)
    if step.name == "split":
        place = step.equation.outvars.index(part.source.atom)
        starts[step.params["axis"]] = sum(step.params["sizes"][:place])
    for axis, (size, start) in enumerate(zip(whole.aval.shape, starts, strict=True)):
        offset = _stride(whole, axis) * (1 if start is None else start)
        if size != part.aval.shape[axis] and offset % _ALIGNMENT:
            return False
    return True


def _stride(array: Value, axis: int) -> int:
    stride: int = math.prod(array.aval.shape[axis + 1 :]) * array.aval.dtype.itemsize
    return stride


def _indexed_axes(step: Step) -> tuple[int, ...]:
    numbers = step.params["dimension_numbers"]
    is_gather = step.name == "gather"
    return tuple(numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims)


def _has_one_window(step: Step) -> bool:
    return bool(step.operands[1].aval.size == len(_indexed_axes(step)))


def _axes_cut_in_disguise(step: Step) -> tuple[int, ...]:
    """Gives the axes with an offset, if XLA may rewrite this step as a slice or its update."""
    if step.name == "pad":
        lows = enumerate(low for low, *_ in step.params["padding_config"])
        return tuple(axis for axis, low in lows if jax.export.is_symbolic_dim(low) or low < 0)
    if step.name in ("gather", "scatter") and _has_one_window(step):
        return _indexed_axes(step)
    return (step.params["axis"],) if step.name == "unstack" else ()


def may_become_unaligned_slice(step: Step) -> bool:
    axes = _axes_cut_in_disguise(step)
    return any(_stride(step.operands[0], axis) % _ALIGNMENT for axis in axes)


def may_be_unaligned(value: Value) -> bool:
    """Follows an operand back through all the slices that XLA may merge into one."""
    while maker := (part := behind_relabelling(value)[0]).maker:
        if maker.name in TAKING:
            if not is_aligned(maker, maker.operands[0], part):
                return True
        elif maker.name == "scatter" or not _axes_cut_in_disguise(maker):
            break
        elif may_become_unaligned_slice(maker):
            return True
        value = maker.operands[0]
    return False
