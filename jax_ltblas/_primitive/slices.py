"""What XLA does with a part of a larger array, such as a layer's weight in a stack.

`tests/scripts/stack_copies.py` checks this against a version's own compiler.
"""

import math
import weakref
from collections.abc import Sequence

import jaxlib.version
from jax.extend.core import Jaxpr

from jax_ltblas._choice.data import count_bytes
from jax_ltblas._choice.surroundings import Neighbour, XlaPays
from jax_ltblas._primitive.flow import Scope, Step, Value

TAKING = ("slice", "split", "dynamic_slice")

# Whether XLA copies a factor whose place is not constant before it multiplies by it.
XLA_COPIES_FACTORS = jaxlib.version.__version_info__ < (0, 12, 1)
# Whether it gives a custom call a pointer into the larger array, where it can foresee the place.
CALLS_READ_IN_PLACE = jaxlib.version.__version_info__ >= (0, 11, 1)

# The host's microseconds for such a call, and for each turn of a loop that has any.
_CALL, _TURN, _CALL_OUTSIDE_A_LOOP = 8, 14, 11

_sliced_bytes = weakref.WeakKeyDictionary[Jaxpr, int]()


def is_copied_by_xla(step: Step) -> bool:
    return XLA_COPIES_FACTORS and not _is_constant(step)


def taken(step: Step, is_factor: bool, is_as_stored: bool) -> Neighbour:
    """For an operand that `step` slices."""
    xla_pays = XlaPays.A_COPY if is_factor and is_copied_by_xla(step) else XlaPays.NOTHING
    whole, part = step.operands[0], step.results[0]
    is_reachable = is_as_stored and _is_contiguous(step, whole, part)
    if _is_constant(step):
        fixed = _CALL_OUTSIDE_A_LOOP if is_reachable and CALLS_READ_IN_PLACE else None
        return Neighbour(xla_pays, True, fixed)
    if not (is_reachable and _follows_a_counter(step.operands[1:])):
        return Neighbour(xla_pays, True)
    return Neighbour(xla_pays, True, _fixed_in_loop(step, part), is_stacked=is_factor)


def put(step: Step, part: Value) -> Neighbour | None:
    """For a result that `step` reads. None unless it writes that into a stack."""
    if step.name != "dynamic_update_slice" or not CALLS_READ_IN_PLACE:
        return None
    whole, update, *indices = step.operands
    if update.source.atom is not part.source.atom or not _is_contiguous(step, whole, update):
        return None
    if not _follows_a_counter(indices):
        return None
    return Neighbour(XlaPays.AS_MUCH, True, _fixed_in_loop(step, update))


def _fixed_in_loop(step: Step, part: Value) -> float | None:
    """The more else a turn moves, the more of the host's time it hides."""
    share = count_bytes([part.aval]) / max(_bytes_sliced_in(step.scope.region), 1)
    return round(_CALL + _TURN * min(share, 1), 1) if CALLS_READ_IN_PLACE else None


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
        operands = operands[1:]
    elif maker.name == "mul":
        if not any(map(_is_known, operands)):
            return False
    elif maker.name not in ("add", "sub", "neg", "convert_element_type", "pvary"):
        return False
    return all(_is_affine_in_counter(each, steps - 1) for each in operands)


def _is_counter(value: Value) -> bool:
    """Whether it grows by a constant in each turn of a loop whose end is constant."""
    scope, atom = value
    loop, body = scope.holder, scope.jaxpr
    if loop is None or loop.name != "while":
        return False
    test = loop.params["cond_jaxpr"].jaxpr
    comparison = Value(Scope(test, loop), test.outvars[0]).maker
    if comparison is None or not any(each.is_literal for each in comparison.operands):
        return False
    carried = zip(body.invars[::-1], body.outvars[::-1], strict=False)
    update = next((Value(scope, after).maker for before, after in carried if before is atom), None)
    if update is None or update.name not in ("add", "sub"):
        return False
    varying = [each.source.atom for each in update.operands if not _is_known(each)]
    return varying == [atom]
