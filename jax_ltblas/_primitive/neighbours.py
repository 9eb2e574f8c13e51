"""Finds the operations beside a problem that XLA would fuse into its own kernel, but not into ours.

A lowering rule cannot see what will read its results. So it marks them, and its operands, and the
finished module is searched for the marks.
"""

import collections
from collections.abc import Callable, Iterator, Sequence

from jax.interpreters.mlir import ir

_OPERANDS, _RESULTS = "jax_ltblas.operands_of", "jax_ltblas.results_of"
_RELABELLING = ("stablehlo.reshape", "stablehlo.transpose", "sdy.sharding_constraint")
_SLICES = ("stablehlo.slice", "stablehlo.dynamic_slice")
_CONVERT = "stablehlo.convert"
_EPILOGUES = (_CONVERT, *(f"stablehlo.{x}" for x in ("add", "subtract", "multiply", "maximum")))


def lower_marked(
    use: int, lower: Callable[..., Sequence[ir.Value]], operands: Sequence[ir.Value]
) -> Sequence[ir.Value]:
    def marked(name: str, values: Sequence[ir.Value]) -> list[ir.Value]:
        barrier = ir.Operation.create(
            "stablehlo.optimization_barrier",
            results=[value.type for value in values],
            operands=list(values),
            attributes={name: ir.StringAttr.get(str(use))},
        )
        return list(barrier.results)

    return marked(_RESULTS, lower(*marked(_OPERANDS, operands)))


def fusible_arrays(module: ir.Module) -> dict[int, set[int]]:
    """For each use, the arrays that have such a neighbour.

    Arrays are numbered through the operands and then the results.
    """
    flow, marks = _Flow(module), collections.defaultdict[int, dict[str, ir.Operation]](dict)
    for operation in flow.operations:
        for name in (_OPERANDS, _RESULTS):
            if name in operation.attributes:
                marks[int(ir.StringAttr(operation.attributes[name]).value)][name] = operation
    found = {}
    for use, mark in marks.items():
        arrays = [flow.is_read_from_memory(value) for value in mark[_OPERANDS].operands]
        arrays += [flow.has_epilogue(value) for value in mark[_RESULTS].results]
        found[use] = {index for index, fusible in enumerate(arrays) if fusible}
    return found


def _name_of(operation: ir.Operation) -> str | None:
    """None for what only relabels the elements."""
    if operation.name == _CONVERT and operation.operands[0].type == operation.results[0].type:
        return None
    return None if operation.name in _RELABELLING else operation.name


class _Flow:
    """Follows values through calls, in both directions."""

    def __init__(self, module: ir.Module) -> None:
        self.operations: list[ir.Operation] = []

        def visit(operation: ir.Operation) -> ir.WalkResult:
            self.operations.append(operation)
            return ir.WalkResult.ADVANCE

        module.operation.walk(visit)
        self._bodies: dict[str, ir.Block] = {}
        self._calls = collections.defaultdict[str, list[ir.Operation]](list)
        for operation in self.operations:
            if operation.name == "func.func":
                self._bodies[self._symbol(operation)] = operation.regions[0].blocks[0]
            elif operation.name == "func.call":
                self._calls[self._symbol(operation)].append(operation)

    def is_read_from_memory(self, value: ir.Value) -> bool:
        """Whether it is a slice, or a stored array converted. Other makers write it for free."""
        for maker in self._makers(value):
            if maker and maker.name in _SLICES:
                return True
            if maker and maker.name == _CONVERT:
                sources = self._makers(maker.operands[0])
                if any(source is None or source.name in _SLICES for source in sources):
                    return True
        return False

    def has_epilogue(self, value: ir.Value) -> bool:
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            for use in value.uses:
                reader, index = use.owner.operation, use.operand_number
                name = _name_of(reader)
                if name is None:
                    pending.append(reader.results[0])
                elif name == "func.call":
                    pending.append(self._bodies[self._symbol(reader)].arguments[index])
                elif name == "func.return":
                    pending += [call.results[index] for call in self._calls_of(reader.parent)]
                elif name in _EPILOGUES:
                    return True
        return False

    def _makers(self, value: ir.Value) -> Iterator[ir.Operation | None]:
        """None stands for an argument of the program, or of a loop."""
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if isinstance(value, ir.BlockArgument):
                calls = self._calls_of(value.owner.owner.operation)
                pending += [call.operands[value.arg_number] for call in calls]
                if not calls:
                    yield None
            elif isinstance(value, ir.OpResult):
                maker = value.owner.operation
                if (name := _name_of(maker)) is None:
                    pending.append(maker.operands[0])
                elif name == "func.call":
                    *_, returned = self._bodies[self._symbol(maker)].operations
                    pending.append(returned.operands[value.result_number])
                else:
                    yield maker

    def _calls_of(self, function: ir.Operation | None) -> list[ir.Operation]:
        if function is None or function.name != "func.func":
            return []
        return self._calls[self._symbol(function)]

    @staticmethod
    def _symbol(operation: ir.Operation) -> str:
        if operation.name == "func.call":
            return ir.FlatSymbolRefAttr(operation.attributes["callee"]).value
        return ir.StringAttr(operation.attributes["sym_name"]).value
