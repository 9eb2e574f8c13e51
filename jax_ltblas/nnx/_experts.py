"""Stacks of experts' weights that a module of the user's own holds as bare parameters."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas.nnx._frozen import Freezing, frozen_variable, rewrapped
from jax_ltblas.nnx._layout import Layout, has_weight
from jax_ltblas.nnx._swaps import Swap, children, obstacle_to_8_bits


class FrozenExperts(nnx.Variable):
    """Holds a `Quantized`, which the module's code goes on reading as `variable[...]`."""

    def __getitem__(self, index: Any) -> Any:
        return self.get_value() if index is ... else self.get_value()[index]


def stacks_of(module: Any) -> dict[str, nnx.Param]:
    if has_weight(module) or type(module).__module__.startswith("flax."):
        return {}
    return {
        name: held
        for name, held in vars(module).items()
        if isinstance(held, nnx.Param) and len(getattr(held.get_value(), "shape", ())) > 2
    }


def plan_experts(
    layers: dict[Any, Any], nodes: Sequence[Any], experts: Any, freezing: Freezing
) -> Iterator[tuple[Any, Any, Swap]]:
    """Gives the path, the module and the swap of each stack that the filter `experts` selects."""
    selects = nnx.filterlib.to_predicate(experts)
    holders = collections.Counter(id(child) for node in nodes for child in children(node))
    for path, module in layers.items():
        for name, held in stacks_of(module).items():
            if not selects((*path, name), held):
                continue
            value = held.get_value()
            tie = "it is tied to another weight" if holders[id(held)] > 1 else None
            if isinstance(value, Quantized) and not tie:
                variable = rewrapped(held, value, FrozenExperts)
                swap = Swap("quantized", f"{value!r}, adopted", type(module), {name: variable})
            elif obstacle := tie or obstacle_to_8_bits(value):
                swap = Swap("skipped", obstacle, type(module), {})
            else:
                layout = Layout(value.shape[-2:], (), (0,), (1,))
                frozen = freezing.apply(held, layout, None)
                variable = frozen_variable(held, frozen, layout, FrozenExperts)
                swap = Swap("quantized", repr(frozen), type(module), {name: variable})
            yield (*path, name), module, swap
