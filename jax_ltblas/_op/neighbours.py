"""Finds the operations beside a problem that XLA can fuse into its own kernel, but not ours.

Slices get most attention, such as a layer's weight in a stack, since XLA may copy them or use them
in place. `benchmarks/stack_copies.py` checks these facts against a version's own compiler.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import jaxlib.version
from jax.extend.core import Jaxpr

from jax_ltblas._autotune.samples import count_bytes
from jax_ltblas._autotune.surroundings import Neighbour, XlaPays
from jax_ltblas._op.flow import Scope, Step, Value, paired
from jax_ltblas._op.views import (
    TAKING,
    behind_relabelling,
    is_aligned,
    is_contiguous,
    is_update,
    may_be_unaligned,
    may_become_unaligned_slice,
    relabellings,
    relabels,
)

_CONVERT = "convert_element_type"
_EPILOGUES = (_CONVERT, "add", "add_any", "sub", "mul", "max")

# Before jaxlib 0.12.1, XLA copies a sliced factor out before a product, unless its offset is
# constant.
XLA_COPIES_FACTORS = jaxlib.version.__version_info__ < (0, 12, 1)
# From jaxlib 0.11.1, XLA gives a custom call a pointer into the larger array, if it can predict the
# offset.
CALLS_READ_IN_PLACE = jaxlib.version.__version_info__ >= (0, 11, 1)

# The host spends these microseconds on such a call, and on each turn of a loop that has any.
_CALL, _TURN, _CALL_OUTSIDE_A_LOOP = 8, 14, 11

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
    origin, true_order = behind_relabelling(value)
    if (maker := origin.maker) is None:
        return _scanned_layer(origin, is_factor, true_order == order)
    if maker.name in TAKING:
        outer = behind_relabelling(maker.operands[0])[0].maker
        return _taken_slice(origin, is_factor, true_order == order, outer)
    if may_be_unaligned(origin):
        return Neighbour(XlaPays.NOTHING, True, must_be_copied=CALLS_READ_IN_PLACE)
    if maker.name == _CONVERT and not maker.operands[0].is_literal:
        source = behind_relabelling(maker.operands[0])[0].maker
        if source is None:
            return Neighbour()
        if source.name in TAKING and not (is_factor and _is_copied_by_xla(source)):
            return Neighbour()
    return None


def _after(value: Value) -> Neighbour | None:
    views = list(relabellings(value))
    reads = [(step, view) for view in views for step in view.readers() if not relabels(step)]
    writes = [(step, view) for step, view in reads if is_update(step, view)]
    if CALLS_READ_IN_PLACE and (writes or any(map(_is_stacked_by_scan, views))):
        uses = len({step for step, _ in reads}) + sum(view.times_returned for view in views)
        # To write in place a result that has another use, XLA would run the handler twice.
        if uses > 1:
            return _COPIED_RESULT
        if writes and (written := _written_slice(*writes[0])):
            return written
    return Neighbour() if any(step.name in _EPILOGUES for step, _ in reads) else None


def _is_copied_by_xla(step: Step) -> bool:
    return XLA_COPIES_FACTORS and not _is_constant(step)


def _taken_slice(part: Value, is_factor: bool, is_as_stored: bool, outer: Step | None) -> Neighbour:
    """Describes an operand that is a slice. `outer` made the array that it is cut from."""
    step = part.maker
    assert step is not None
    is_nested = outer is not None and outer.name in TAKING
    is_in_slice_of_stack = outer is not None and is_nested and not _is_constant(outer)
    xla_copies = XLA_COPIES_FACTORS and (is_in_slice_of_stack or not _is_constant(step))
    copied = Neighbour(XlaPays.A_COPY if is_factor and xla_copies else XlaPays.NOTHING, True)
    if not is_contiguous(step, step.operands[0], part):
        return copied
    if is_nested or may_be_unaligned(part):
        return copied._replace(must_be_copied=CALLS_READ_IN_PLACE)
    if _is_constant(step):
        fixed = _CALL_OUTSIDE_A_LOOP if is_as_stored and CALLS_READ_IN_PLACE else None
        return copied._replace(fixed_microseconds=fixed)
    if not (is_as_stored and _follows_a_counter(step.operands[1:])):
        return copied
    fixed_in_loop = _fixed_in_loop(part, _bytes_sliced_in(step.scope.region))
    return copied._replace(fixed_microseconds=fixed_in_loop, is_stacked=is_factor)


def _scanned_layer(value: Value, is_factor: bool, is_as_stored: bool) -> Neighbour | None:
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


def _is_stacked_by_scan(value: Value) -> bool:
    scope, atom = value
    if not scope.is_scanned or scope.holder is None:
        return False
    pairs = paired(scope.jaxpr.outvars, scope.holder.results)
    return any(var is atom and _rank(stack.aval) > _rank(var.aval) for var, stack in pairs)


def _written_slice(step: Step, update: Value) -> Neighbour | None:
    """Describes a result whose only use is that `step` puts it into a larger array."""
    whole, _, *indices = step.operands
    # XLA drops an update of the whole array, and so reaches whatever uses that.
    if whole.aval.size == update.aval.size:
        return _COPIED_RESULT
    if step.name == "scatter":
        return _COPIED_RESULT if may_become_unaligned_slice(step) else None
    if not is_aligned(step, whole, update):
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


def _rank(aval: Any) -> int:
    return len(getattr(aval, "shape", ()))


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
