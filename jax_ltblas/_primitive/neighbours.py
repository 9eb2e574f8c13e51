"""Finds the operations beside a problem that XLA can fuse into its own kernel, but not ours."""

from collections.abc import Collection, Iterator, Sequence

import jax

from jax_ltblas._choice.surroundings import Neighbour
from jax_ltblas._primitive import slices
from jax_ltblas._primitive.flow import Step, Value

_RESHAPES = ("reshape", "squeeze", "expand_dims", "broadcast_in_dim")
_ANNOTATIONS = ("sharding_constraint", "reshard", "name", "pvary", "stop_gradient", "copy")
_CONVERT = "convert_element_type"
_EPILOGUES = (_CONVERT, "add", "add_any", "sub", "mul", "max")


def neighbours_of(
    uses: Sequence[Step], orders: Sequence[tuple[int, ...]], factors: Collection[int]
) -> dict[int, Neighbour]:
    """By array, through the operands and then the results.

    `orders` are those in which the operands' axes were taken to be stored. `factors` are the
    operands that XLA would give to a kernel for matrix products.
    """
    found = [_neighbours_of_one(step, orders, factors) for step in dict.fromkeys(uses)]
    # One lowering serves all the uses. That in a loop runs most often, and none may fail.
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
    """A slice, or a stored array converted. Other makers write the operand for free."""
    origin, true_order = _behind_relabelling(value)
    if (maker := origin.maker) is None:
        return slices.scanned(origin, is_factor, true_order == order)
    if maker.name in slices.TAKING:
        outer = _behind_relabelling(maker.operands[0])[0].maker
        return slices.taken(origin, is_factor, true_order == order, outer)
    if maker.name == _CONVERT and not maker.operands[0].is_literal:
        source = _behind_relabelling(maker.operands[0])[0].maker
        if source is None:
            return Neighbour()
        if source.name in slices.TAKING and not (is_factor and slices.is_copied_by_xla(source)):
            return Neighbour()
    return None


def _after(value: Value) -> Neighbour | None:
    readers = list(_readers_past_relabelling(value))
    if stacked := next(filter(None, (slices.put(*each) for each in readers)), None):
        return stacked
    return Neighbour() if any(reader.name in _EPILOGUES for reader, _ in readers) else None


def _relabels(step: Step) -> bool:
    if step.name not in (*_RESHAPES, *_ANNOTATIONS, "transpose", _CONVERT):
        return False
    before, after = step.operands[0].aval, step.results[0].aval
    return (before.dtype, before.size) == (after.dtype, after.size) and not _gathers(step)


def _gathers(step: Step) -> bool:
    """Under Auto axes, only a constraint to be whole on every device says that it may."""
    if step.name == "reshard":
        return bool(step.operands[0].aval.sharding != step.results[0].aval.sharding)
    wanted = step.params.get("sharding") if step.name == "sharding_constraint" else None
    return isinstance(wanted, jax.NamedSharding) and wanted.mesh.size > 1 and not any(wanted.spec)


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.aval.shape) if size != 1]


def _behind_relabelling(value: Value) -> tuple[Value, tuple[int, ...] | None]:
    """The value as it was made, and the order of its long axes then, if they are still whole."""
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


def _readers_past_relabelling(value: Value) -> Iterator[tuple[Step, Value]]:
    for reader in value.readers():
        if _relabels(reader):
            yield from _readers_past_relabelling(reader.results[0])
        else:
            yield reader, value
