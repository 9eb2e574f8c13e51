"""Finds the operations beside a problem that XLA can fuse into its own kernel, but not ours.

Slices get most attention, such as a layer's weight in a stack, since XLA may copy them or use them
in place. `benchmarks/stack_copies.py` checks these facts against a version's own compiler.
"""

import math
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jaxlib.version
from jax.extend.core import Jaxpr

from jax_ltblas._autotune.samples import count_bytes
from jax_ltblas._autotune.surroundings import Neighbour, XlaPays
from jax_ltblas._op.flow import Scope, Step, Value, paired

_RESHAPES = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim", "slice")
_ANNOTATIONS = ("sharding_constraint", "reshard", "name", "pvary", "stop_gradient", "copy")
_CONVERT = "convert_element_type"
_EPILOGUES = (_CONVERT, "add", "add_any", "sub", "mul", "max")

TAKING = ("slice", "split", "dynamic_slice")

# Before jaxlib 0.12.1, XLA copies a sliced factor out before a product, unless its offset is
# constant.
XLA_COPIES_FACTORS = jaxlib.version.__version_info__ < (0, 12, 1)
# From jaxlib 0.11.1, XLA gives a custom call a pointer into the larger array, if it can predict the
# offset.
CALLS_READ_IN_PLACE = jaxlib.version.__version_info__ >= (0, 11, 1)

# The host spends these microseconds on such a call, and on each turn of a loop that has any.
_CALL, _TURN, _CALL_OUTSIDE_A_LOOP = 8, 14, 11
# The libraries need pointers aligned to this many bytes, at least for their fast kernels.
_ALIGNMENT = 16

_COPIED_RESULT = Neighbour(XlaPays.AS_MUCH, True, must_be_copied=True)
_sliced_bytes = weakref.WeakKeyDictionary[Jaxpr, int]()


def neighbours_of(
    call_sites: Sequence[Step], orders: Sequence[tuple[int, ...]], factors: Collection[int]
) -> dict[int, Neighbour]:
    """Gives each array's neighbour, numbered through the operands and then the results.

    `orders` are those in which the operands' axes were taken to be stored. `factors` are the
    operands that XLA would give to a kernel for matrix products.
    """
    found = [_neighbours_of_one(step, orders, factors) for step in dict.fromkeys(call_sites)]
    # One lowering serves all the call sites. The one in a loop runs most often, so it decides, but
    # an array that any of them must copy is copied.
    chosen = max(found, key=lambda each: sum(x.is_slice + x.is_stacked for x in each.values()))
    return chosen | {i: x for each in found for i, x in each.items() if x.must_be_copied}


def _neighbours_of_one(
    step: Step, orders: Sequence[tuple[int, ...]], factors: Collection[int]
) -> dict[int, Neighbour]:
    pairs = enumerate(zip(step.operands, orders, strict=True))
    found = [_before(value, order, index in factors) for index, (value, order) in pairs]
    found += map(_after, step.results)
    return {index: each for index, each in enumerate(found) if each}


def _before(value: Value, order: tuple[int, ...], is_factor: bool) -> Neighbour | None:
    """Finds a slice or a stored array's conversion. Other makers write the operand for free."""
    origin, true_order = _behind_relabelling(value)
    if (maker := origin.maker) is None:
        return scanned_layer(origin, is_factor, true_order == order)
    if maker.name in TAKING:
        outer = _behind_relabelling(maker.operands[0])[0].maker
        return taken_slice(origin, is_factor, true_order == order, outer)
    if maker.name in ("gather", "pad") and _may_become_unaligned_slice(maker):
        return Neighbour(XlaPays.NOTHING, True, must_be_copied=CALLS_READ_IN_PLACE)
    if maker.name == _CONVERT and not maker.operands[0].is_literal:
        source = _behind_relabelling(maker.operands[0])[0].maker
        if source is None:
            return Neighbour()
        if source.name in TAKING and not (is_factor and is_copied_by_xla(source)):
            return Neighbour()
    return None


def _after(value: Value) -> Neighbour | None:
    views = list(_relabellings(value))
    reads = [(step, view) for view in views for step in view.readers() if not _relabels(step)]
    writes = [(step, view) for step, view in reads if _is_update(step, view)]
    if CALLS_READ_IN_PLACE and (writes or any(map(_is_stacked_by_scan, views))):
        uses = len({step for step, _ in reads}) + sum(view.times_returned for view in views)
        # To write in place a result that has another use, XLA would run the handler twice.
        if uses > 1:
            return _COPIED_RESULT
        if writes and (written := _written_slice(*writes[0])):
            return written
    return Neighbour() if any(step.name in _EPILOGUES for step, _ in reads) else None


def _relabels(step: Step) -> bool:
    if step.name == "bitcast_convert_type":
        return True
    if step.name not in (*_RESHAPES, *_ANNOTATIONS, "transpose", _CONVERT):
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


def _behind_relabelling(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    """Gives the value as it was made, and its long axes' order then, if they are still whole."""
    order: list[int] | None = _long_axes(value)
    is_merged = False
    while (maker := value.maker) and _relabels(maker):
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


def _relabellings(value: Value) -> Iterator[Value]:
    """Yields the value in each form that shares its memory."""
    for alias in value.aliases():
        yield alias
        for step in filter(_relabels, alias.readers()):
            yield from _relabellings(step.results[0])


def is_copied_by_xla(step: Step) -> bool:
    return XLA_COPIES_FACTORS and not _is_constant(step)


def taken_slice(part: Value, is_factor: bool, is_as_stored: bool, outer: Step | None) -> Neighbour:
    """Describes an operand that is a slice. `outer` made the array that it is cut from."""
    step = part.maker
    assert step is not None
    is_nested = outer is not None and outer.name in TAKING
    is_in_slice_of_stack = outer is not None and is_nested and not _is_constant(outer)
    xla_copies = XLA_COPIES_FACTORS and (is_in_slice_of_stack or not _is_constant(step))
    copied = Neighbour(XlaPays.A_COPY if is_factor and xla_copies else XlaPays.NOTHING, True)
    if not _is_contiguous(step, step.operands[0], part):
        return copied
    if is_nested or not _is_aligned(step, step.operands[0], part):
        return copied._replace(must_be_copied=CALLS_READ_IN_PLACE)
    if _is_constant(step):
        fixed = _CALL_OUTSIDE_A_LOOP if is_as_stored and CALLS_READ_IN_PLACE else None
        return copied._replace(fixed_microseconds=fixed)
    if not (is_as_stored and _follows_a_counter(step.operands[1:])):
        return copied
    fixed_in_loop = _fixed_in_loop(part, _bytes_sliced_in(step.scope.region))
    return copied._replace(fixed_microseconds=fixed_in_loop, is_stacked=is_factor)


def scanned_layer(value: Value, is_factor: bool, is_as_stored: bool) -> Neighbour | None:
    """Describes an argument of a scan's body if it is a layer of a stack, or else gives None."""
    scope, atom = value.source
    if not scope.is_scanned or scope.holder is None:
        return None
    pairs = paired(scope.jaxpr.invars, scope.holder.operands)
    layers = [Value(scope, var) for var, given in pairs if _rank(given.aval) > _rank(var.aval)]
    if not any(layer.atom is atom for layer in layers):
        return None
    copied = Neighbour(
        XlaPays.A_COPY if is_factor and XLA_COPIES_FACTORS else XlaPays.NOTHING, True
    )
    if scope.holder.params["unroll"] != 1 or not is_as_stored:
        return copied._replace(must_be_copied=CALLS_READ_IN_PLACE and is_as_stored)
    fixed = _fixed_in_loop(value, count_bytes([layer.aval for layer in layers]))
    return copied._replace(fixed_microseconds=fixed, is_stacked=is_factor)


def _is_update(step: Step, part: Value) -> bool:
    """Says whether `step` puts `part` into a larger array, where XLA may have it written."""
    if step.name == "scatter":
        return step.operands[2].atom is part.atom and _has_one_window(step)
    if step.name != "dynamic_update_slice":
        return False
    whole, update, *_ = step.operands
    return update.atom is part.atom and _is_contiguous(step, whole, update)


def _is_stacked_by_scan(value: Value) -> bool:
    scope, atom = value
    if not scope.is_scanned or scope.holder is None:
        return False
    pairs = paired(scope.jaxpr.outvars, scope.holder.results)
    return any(var is atom and _rank(stack.aval) > _rank(var.aval) for var, stack in pairs)


def _written_slice(step: Step, update: Value) -> Neighbour | None:
    """Describes a result whose only use is that `step` puts it into a larger array."""
    if step.name == "scatter":
        return _COPIED_RESULT if _may_become_unaligned_slice(step) else None
    whole, _, *indices = step.operands
    if not _is_aligned(step, whole, update):
        return _COPIED_RESULT
    if not _follows_a_counter(indices):
        return None
    fixed = _fixed_in_loop(update, _bytes_sliced_in(step.scope.region))
    return Neighbour(XlaPays.AS_MUCH, True, fixed)


def _fixed_in_loop(part: Value, bytes_a_turn: int) -> float | None:
    """Estimates the host's time for a slice. All the slices of a turn divide that turn's cost."""
    fraction = count_bytes([part.aval]) / max(bytes_a_turn, 1)
    return round(_CALL + _TURN * min(fraction, 1), 1) if CALLS_READ_IN_PLACE else None


def _bytes_sliced_in(scope: Scope) -> int:
    if scope.jaxpr not in _sliced_bytes:
        steps = [Step(scope, equation) for equation in scope.jaxpr.eqns]
        parts = [step.results[0].aval for step in steps if step.name == "dynamic_slice"]
        inner = (_bytes_sliced_in(step.callee) for step in steps if step.callee)
        _sliced_bytes[scope.jaxpr] = count_bytes(parts) + sum(inner)
    return _sliced_bytes[scope.jaxpr]


def _is_constant(step: Step) -> bool:
    return step.name != "dynamic_slice" or all(map(_is_known, step.operands[1:]))


def _is_contiguous(step: Step, whole: Value, part: Value) -> bool:
    if any(stride != 1 for stride in step.params.get("strides") or ()):
        return False
    shape = part.aval.shape
    cut = [axis for axis, size in enumerate(whole.aval.shape) if size != shape[axis]]
    return math.prod(shape[: max(cut, default=0)]) == 1


def _rank(aval: Any) -> int:
    return len(getattr(aval, "shape", ()))


def _is_aligned(step: Step, whole: Value, part: Value) -> bool:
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


def _may_become_unaligned_slice(step: Step) -> bool:
    """XLA makes a slice of a negative pad, and of a gather or scatter that has one window."""
    if step.name == "pad":
        axes = tuple(i for i, (low, *_) in enumerate(step.params["padding_config"]) if low < 0)
    else:
        axes = _indexed_axes(step) if _has_one_window(step) else ()
    return any(_stride(step.operands[0], axis) % _ALIGNMENT for axis in axes)


def _is_known(value: Value, steps: int = 8) -> bool:
    if value.is_literal:
        return True
    maker = value.maker
    if not steps or maker is None or value.aval.shape or not maker.operands:
        return False
    return all(_is_known(each, steps - 1) for each in maker.operands)


def _follows_a_counter(indices: Sequence[Value]) -> bool:
    return not all(map(_is_known, indices)) and all(map(_is_affine_in_counter, indices))


def _is_affine_in_counter(value: Value, steps: int = 12) -> bool:
    if _is_known(value):
        return True
    if not steps or (maker := value.maker) is None:
        return _is_counter(value.source)
    operands = maker.operands
    if maker.name == "select_n":
        # JAX adds the length to an index that is negative.
        test, *operands = operands
        if test.maker is None or not all(
            _is_affine_in_counter(x, steps - 1) for x in test.maker.operands
        ):
            return False
    elif maker.name == "mul":
        if not any(map(_is_known, operands)):
            return False
    elif maker.name not in ("add", "sub", "neg", "convert_element_type", "pvary"):
        return False
    return all(_is_affine_in_counter(each, steps - 1) for each in operands)


def _is_counter(value: Value) -> bool:
    """Says whether the value grows by a constant in each turn of a loop whose end is constant."""
    scope, atom = value
    loop, body = scope.holder, scope.jaxpr
    if loop is None or loop.name != "while":
        return False
    test = loop.params["cond_jaxpr"].jaxpr
    comparison = Value(Scope(test, loop), test.outvars[0]).maker
    if comparison is None or not any(each.is_literal for each in comparison.operands):
        return False
    carried = paired(body.invars, body.outvars)
    update = next((Value(scope, after).maker for before, after in carried if before is atom), None)
    if update is None or update.name not in ("add", "sub"):
        return False
    starts = paired(body.invars, loop.operands)
    if not any(before is atom and _is_known(start) for before, start in starts):
        return False
    varying = [each.source.atom for each in update.operands if not _is_known(each)]
    return varying == [atom]
