"""What a lowering rule can learn of an operand from the program that made it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ltblas._core.dtypes import is_fp8
from jax_ltblas._core.jax_internals import ir
from jax_ltblas._op.flow import Value

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
_UNFUSED = ("stablehlo.convolution", "stablehlo.dot_general", "stablehlo.custom_call")


class Origin(NamedTuple):
    """What the program says of an operand's memory."""

    # These are the axes longer than one, from major to minor before any transposes.
    order: tuple[int, ...]
    # An argument of the program belongs to the caller, and must survive, unless it is donated.
    belongs_to_caller: bool
    # Only an argument of the whole program can be donated.
    is_donated: bool = False
    # This marks a product's factor that comes from an FP8 array, perhaps converted and scaled.
    is_widened_fp8: bool = False


class Stored(NamedTuple):
    """A value that holds an operand's elements in memory."""

    value: ir.Value
    # These are the operand's axes that are longer than one, from major to minor in `value`.
    order: tuple[int, ...]

    def shape(self, operand_shape: Sequence[Any]) -> tuple[Any, ...]:
        """Gives the shape of `value`, whose own type would not name symbolic sizes."""
        sizes = (operand_shape[axis] for axis in self.order)
        return tuple(1 if size == 1 else next(sizes) for size in shape_of(self.value))


def shape_of(value: ir.Value) -> tuple[int, ...]:
    return tuple(ir.RankedTensorType(value.type).shape)


def _long_axes(value: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(value)) if size != 1]


def _long_sizes(value: ir.Value) -> list[int]:
    return [size for size in shape_of(value) if size != 1]


def look_through_transposes(value: ir.Value) -> Stored:
    """Follows a value back through transposes, and through whatever moves no element."""
    order = _long_axes(value)
    while isinstance(value, ir.OpResult):
        maker = value.owner.operation
        if maker.name == "stablehlo.transpose":
            permutation = list(ir.DenseI64ArrayAttr(maker.attributes["permutation"]))
            sources = [permutation[axis] for axis in _long_axes(value)]
            order = [axis for _, axis in sorted(zip(sources, order, strict=True))]
        elif not _moves_nothing(maker, value):
            break
        value = maker.operands[0]
    return Stored(value, tuple(order))


def _moves_nothing(maker: ir.Operation, result: ir.Value) -> bool:
    if maker.name == "stablehlo.broadcast_in_dim":
        axes = list(ir.DenseI64ArrayAttr(maker.attributes["broadcast_dimensions"]))
        if axes != sorted(axes):
            return False
    elif maker.name not in ("stablehlo.reshape", "sdy.sharding_constraint"):
        return False
    return _long_sizes(maker.operands[0]) == _long_sizes(result)


def stored_terms(value: Any) -> list[ir.Value]:
    """Gives the two arrays whose sum this is, if XLA must write both to memory, or else none."""
    if _maker_name(value) != "stablehlo.add":
        return []
    terms = list(value.owner.operation.operands)
    return terms if all(map(_is_written, terms)) else []


def _maker_name(value: ir.Value) -> str | None:
    return value.owner.operation.name if isinstance(value, ir.OpResult) else None


def _is_written(value: Any) -> bool:
    while _maker_name(value) == "stablehlo.reshape":
        value = value.owner.operation.operands[0]
    return _maker_name(value) in _UNFUSED


def belongs_to_caller(value: ir.Value) -> bool:
    """Says whether a value is an argument that was not donated, and so must survive the program."""
    return _is_argument(value) and not is_donated(value)


def is_donated(value: Any) -> bool:
    if not _is_argument(value) or "arg_attrs" not in (attributes := _function_of(value).attributes):
        return False
    marks = ir.DictAttr(ir.ArrayAttr(attributes["arg_attrs"])[value.arg_number])
    return any(mark in marks for mark in _DONATION_MARKS)


def _function_of(argument: Any) -> Any:
    return argument.owner.owner.operation


def _is_argument(value: ir.Value) -> bool:
    """Says whether a value is an argument of the whole program, not of an inner function."""
    if not isinstance(value, ir.BlockArgument) or _function_of(value).name != "func.func":
        return False
    return ir.StringAttr(_function_of(value).attributes["sym_name"]).value == "main"


# XLA moves a conversion, and a scale for the whole array, past these primitives.
_MOVES = frozenset(
    (
        *("convert_element_type", "transpose", "reshape", "squeeze", "broadcast_in_dim", "pad"),
        *("slice", "dynamic_slice", "copy", "copy_p", "name", "stop_gradient", "all_gather"),
        *("sharding_constraint", "reshard", "pvary"),
    )
)
_MOST_STEPS = 12


def is_widened_fp8(value: Value, steps: int = _MOST_STEPS) -> bool:
    if is_fp8(value.aval.dtype):
        return True
    if not steps or (maker := value.maker) is None:
        return False
    if maker.name in ("mul", "div"):
        sources = [each for each in maker.operands if not _is_uniform(each)]
    elif maker.name == "select_n":
        sources = [each for each in maker.operands[1:] if not _is_uniform(each)]
    else:
        sources = maker.operands[:1] if maker.name in _MOVES else []
    return len(sources) == 1 and is_widened_fp8(sources[0], steps - 1)


def _is_uniform(value: Value) -> bool:
    while (maker := value.maker) and maker.name in ("broadcast_in_dim", "convert_element_type"):
        value = maker.operands[0]
    return math.prod(value.aval.shape) == 1
