"""Groups a problem's axes into one strided batch of matrices, copying as little as it can."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_ltblas._ops.matmul.arithmetic import Arithmetic
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Labels, among

# The labels that merge into each of the batch, m, n and k axes, under the keys "b", "m", "n", "k".
Groups = dict[str, Labels]


class Storage(NamedTuple):
    """How the library sees one array."""

    # Its groups from major to minor, as in "bmk". An operand that the batch shares has no "b".
    order: str
    # Whether that is not how the problem has it.
    transposed: bool


class Grouping(NamedTuple):
    groups: Groups
    lhs: Storage
    rhs: Storage
    out: Storage
    # Which of "lhs" and "rhs" had to be contiguous along K, whatever that costs.
    k_contiguous: tuple[str, ...]

    def labels(self, order: str) -> Labels:
        return _joined(self.groups, order)


def group_axes(problem: Problem, arithmetic: Arithmetic, k_contiguous: tuple[str, ...]) -> Grouping:
    product = problem.product

    def arranged(groups: Groups) -> Grouping:
        return Grouping(
            groups,
            _storage(groups, product.lhs, "mk", "lhs" in k_contiguous),
            _storage(groups, product.rhs, "nk", "rhs" in k_contiguous),
            _storage(groups, product.out, "mn", False),
            k_contiguous,
        )

    def cost(grouping: Grouping) -> tuple[int, int]:
        operands = grouping.lhs.transposed * problem.size(product.lhs)
        operands += grouping.rhs.transposed * problem.size(product.rhs)
        result = grouping.out.transposed * problem.size(product.out)
        copied = operands * arithmetic.input.itemsize + result * arithmetic.output.itemsize
        return copied, problem.size(grouping.groups["b"])

    return min(map(arranged, _candidates(problem)), key=cost)


def _candidates(problem: Problem) -> Iterator[Groups]:
    """A group takes its order from one of the arrays that have it: any other would copy all."""
    product = problem.product
    lhs, rhs, out = product.lhs, product.rhs, product.out
    orders = (
        dict.fromkeys(among(array, labels) for array in arrays)
        for labels, arrays in (
            (product.batch, (out, lhs, rhs)),
            (product.lhs_free, (out, lhs)),
            (product.rhs_free, (out, rhs)),
            (product.contracted, (lhs, rhs)),
        )
    )
    for b, m, n, k in itertools.product(*orders):
        groups = {"b": b, "m": m, "n": n, "k": k}
        yield groups
        if b:
            continue
        # One operand's outer axes can be the batch instead, with the other at stride zero.
        for free in "mn":
            for split in range(1, len(groups[free])):
                yield {**groups, "b": groups[free][:split], free: groups[free][split:]}


def _joined(groups: Groups, order: str) -> Labels:
    return tuple(label for group in order for label in groups[group])


def _storage(groups: Groups, labels: Labels, matrix: str, fixed_minor: bool) -> Storage:
    """BLAS needs one axis of a matrix to be contiguous, so the batch is never the minor one."""
    major, minor = tuple(matrix)
    b = "b" if among(groups["b"], labels) else ""
    orders = [b + major + minor, b + minor + major, major + b + minor, minor + b + major]
    for order in orders[::2] if fixed_minor else orders:
        if _joined(groups, order) == labels:
            return Storage(order, transposed=False)
    return Storage(orders[0], transposed=True)
