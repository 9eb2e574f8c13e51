"""Recognises an operand that XLA would multiply as the FP8 array that it was made from."""

import math

from jax_ltblas._core.dtypes import is_fp8
from jax_ltblas._primitive.flow import Value

# XLA moves a conversion, and a scale for the whole array, past these.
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
