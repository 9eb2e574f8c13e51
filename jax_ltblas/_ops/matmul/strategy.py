"""A way to put a problem on cuBLASLt: its grouping, its padding, and how much is fused."""

import dataclasses
import enum
import math

from jax_ltblas._core.dtypes import E4M3
from jax_ltblas._ops.matmul.arithmetic import Arithmetic, uses_tf32
from jax_ltblas._ops.matmul.call import BatchAxes, MatmulCall, MatrixLayout
from jax_ltblas._ops.matmul.grouping import Grouping, Storage
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Product, Terms, among


class Fusion(enum.IntEnum):
    """How far into the epilogue the library goes. XLA does the rest."""

    NOTHING = 0
    SCALES = 1  # alpha, and beta with the addend
    BIAS = 2
    ACTIVATION = 3


@dataclasses.dataclass(frozen=True)
class Strategy:
    problem: Problem
    arithmetic: Arithmetic
    grouping: Grouping
    # The length to which each group is padded with zeros.
    extents: dict[str, int]
    fusion: Fusion

    def replace(self, **changes: object) -> "Strategy":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def length(self, group: str) -> int:
        """Before padding."""
        return self.problem.size(self.grouping.groups[group])

    def shape(self, order: str) -> tuple[int, ...]:
        """After padding."""
        return tuple(self.extents[group] for group in order)

    def copies(self, storage: Storage) -> bool:
        return storage.transposed or any(self.extents[g] != self.length(g) for g in storage.order)

    @property
    def row_group(self) -> str:
        """The result's contiguous axis, which is the rows of the column-major D."""
        return self.grouping.out.order[-1]

    @property
    def bias_order(self) -> str:
        varies_by_batch = among(self.fused.terms.bias or (), self.grouping.groups["b"])
        return ("b" if varies_by_batch else "") + self.row_group

    @property
    def fused(self) -> Product:
        """The part of the product that the library computes."""
        product, terms = self.problem.product, self.problem.product.terms
        if self.fusion == Fusion.ACTIVATION:
            return product
        kept = [Terms(), terms._replace(bias=None), terms][self.fusion]
        return product.replace(terms=kept, activation=None, keeps_preactivation=False)

    @property
    def unfused(self) -> Product:
        """The epilogue that is left for XLA."""
        product, terms = self.problem.product, self.problem.product.terms
        if self.fusion == Fusion.ACTIVATION:
            return product.replace(terms=Terms(), activation=None, keeps_preactivation=False)
        return product.replace(terms=[terms, Terms(bias=terms.bias), Terms()][self.fusion])

    @property
    def call(self) -> MatmulCall:
        """Row-major memory is the column-major transpose, so the operand that has D's rows is A."""
        grouping, fused = self.grouping, self.fused
        a, b = (
            (grouping.rhs, grouping.lhs) if self.row_group == "n" else (grouping.lhs, grouping.rhs)
        )
        terms, orders = fused.terms, (a.order, b.order, grouping.out.order, self.bias_order)
        is_symbolic = not all(isinstance(extent, int) for extent in self.extents.values())
        return MatmulCall(
            a=self._layout(a.order),
            b=self._layout(b.order),
            d=self._layout(grouping.out.order),
            transpose_a=a.order[-1] == "k",
            transpose_b=b.order[-1] != "k",
            batch=self.extents["b"],
            input_type=self.arithmetic.input.name,
            output_type=self.arithmetic.output.name,
            tf32=uses_tf32(self.problem, self.arithmetic),
            has_addend=terms.addend is not None,
            has_bias=terms.bias is not None,
            bias_stride=self.extents[self.row_group] if "b" in self.bias_order else 0,
            activation=fused.activation or "none",
            keeps_preactivation=fused.keeps_preactivation,
            scales_on_device=isinstance(terms.alpha, tuple) or isinstance(terms.beta, tuple),
            batch_axes=BatchAxes(*(order.find("b") for order in orders)) if is_symbolic else None,
            fast_sums=(self.arithmetic.input == E4M3 and fused.allows_fast_sums) or None,
        )

    def _layout(self, order: str) -> MatrixLayout:
        stride = {group: math.prod(self.shape(order[i + 1 :])) for i, group in enumerate(order)}
        major, minor = (group for group in order if group != "b")
        return MatrixLayout(
            self.extents[minor], self.extents[major], stride[major], stride.get("b", 0)
        )

    @property
    def copy_notes(self) -> list[str]:
        grouping = self.grouping
        arrays = {"lhs": grouping.lhs, "rhs": grouping.rhs, "result": grouping.out}
        notes = [f"{name} transposed" for name, storage in arrays.items() if storage.transposed]
        return notes + [
            f"{group.upper()} padded to {self.extents[group]}"
            for group in "mnk"
            if self.extents[group] != self.length(group)
        ]

    def __str__(self) -> str:
        notes = self.copy_notes
        for product, place in ((self.fused, "fused"), (self.unfused, "left to XLA")):
            if steps := product.epilogue_steps:
                notes.append(f"{' and '.join(steps)} {place}")
        return ", ".join(notes) or "no copies"
