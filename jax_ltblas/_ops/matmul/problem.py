"""A product with its sizes and types, reduced to what decides how it runs."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_ltblas._core.dtypes import C64, F32
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._ops.matmul.product import Labels, Product, Terms, among


def _stand_together(major: int, minor: int, labels: Labels) -> bool:
    return (major, minor) in itertools.pairwise(labels) or not among((major, minor), labels)


@dataclasses.dataclass(frozen=True)
class ProductProblem:
    """A product reduced to what decides how it runs.

    Axes of length one are gone, axes that always stand together are merged, and the operands'
    labels are in the order of their memory.
    """

    product: Product
    sizes: tuple[int, ...]  # A label is an index into these.
    lhs_dtype: np.dtype
    rhs_dtype: np.dtype
    # An addend that belongs to the caller must survive, so XLA would copy it before an overwrite.
    addend_must_survive: bool = False
    # If both operands were widened from FP8 arrays, XLA would multiply those in their place.
    is_widened_fp8: bool = False

    @classmethod
    def of(
        cls, product: Product, avals: Sequence[Any], orders: Sequence[Sequence[int]]
    ) -> "ProductProblem":
        """Reduces a product. `orders` lists each operand's axes from major to minor."""
        lhs, rhs = avals[:2]
        sizes = dict(zip(product.lhs + product.rhs, lhs.shape + rhs.shape, strict=True))
        stored_lhs = tuple(product.lhs[axis] for axis in orders[0])
        stored_rhs = tuple(product.rhs[axis] for axis in orders[1])
        kept = [label for label in dict.fromkeys(product.out + stored_lhs) if sizes[label] != 1]
        arrays = (stored_lhs, stored_rhs, product.out, *product.terms.array_labels)
        for major, minor in reversed(list(itertools.pairwise(kept))):
            if all(_stand_together(major, minor, among(labels, kept)) for labels in arrays):
                sizes[major] *= sizes[minor]
                kept.remove(minor)

        def renamed(labels: Any) -> Any:
            if not isinstance(labels, tuple):
                return labels
            return tuple(kept.index(label) for label in labels if label in kept)

        reduced = product.replace(
            lhs=renamed(stored_lhs),
            rhs=renamed(stored_rhs),
            out=renamed(product.out),
            terms=Terms(*map(renamed, product.terms)),
            out_sharding=None,
            rhs_first=False,
            remark="",
        )
        if reduced.lhs_free and reduced.rhs_free:
            reduced = reduced.replace(prefers_gemv=False)
        return cls(reduced, tuple(sizes[label] for label in kept), lhs.dtype, rhs.dtype)

    def shape(self, labels: Labels) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in labels)

    def size(self, labels: Labels) -> int:
        return math.prod(self.shape(labels))

    @property
    def mnk(self) -> tuple[int, int, int]:
        product = self.product
        return (
            self.size(product.lhs_free),
            self.size(product.rhs_free),
            self.size(product.contracted),
        )

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes

    @property
    def key(self) -> str:
        return _key(self)

    @property
    def forbids_tf32(self) -> bool:
        """Says whether the highest precision is asked for, in a type to which that matters."""
        precision, types = (
            self.product.precision,
            {self.lhs_dtype, self.rhs_dtype, self.product.dtype},
        )
        is_highest = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
        return is_highest and bool(types & {F32, C64})

    def __str__(self) -> str:
        product = self.product
        sizes = sizes_text(self.size(product.batch), *self.mnk)
        parts = [
            f"{sizes} product, {self.lhs_dtype}"
            f"{self._axes(product.lhs)} by {self.rhs_dtype}{self._axes(product.rhs)} to "
            f"{product.dtype}{self._axes(product.out)}",
            *self._precision(),
            *product.epilogue_steps,
            *(["pre-activation kept"] if product.keeps_preactivation else []),
            *(["summed in order"] if product.keeps_order else []),
            *(["as gemv"] if product.prefers_gemv else []),
        ]
        return ", ".join(parts)

    def role(self, label: int) -> str:
        product = self.product
        roles = {"b": product.batch, "m": product.lhs_free, "n": product.rhs_free}
        return next((role for role, labels in roles.items() if label in labels), "k")

    def _axes(self, labels: Labels) -> str:
        return f"[{','.join(map(self.role, labels)).upper()}]"

    def _precision(self) -> list[str]:
        precision = self.product.precision
        if not isinstance(precision, tuple):
            return [f"precision {precision}"]
        return ["highest precision"] if self.forbids_tf32 else []


def _key(problem: ProductProblem) -> str:
    """Gives a key such as `float16[m,k] @ float16[k,n] -> float16[m,n]; m=8 n=16 k=32; gelu`."""
    product = problem.product
    roles = [problem.role(label) for label in range(len(problem.sizes))]
    names = [
        f"{role}{roles[: label + 1].count(role)}" if roles.count(role) > 1 else role
        for label, role in enumerate(roles)
    ]

    def axes(labels: Labels) -> str:
        return f"[{','.join(names[label] for label in labels)}]"

    # A constant scale's value makes no difference to the speed.
    extras = [
        name + (axes(term) if isinstance(term, tuple) else "")
        for name, term in product.terms._asdict().items()
        if term is not None
    ]
    extras += [product.activation] if product.activation else []
    extras += ["preactivation"] if product.keeps_preactivation else []
    extras += ["ordered"] if product.keeps_order else []
    extras += ["gemv"] if product.prefers_gemv else []
    parts = (
        f"{problem.lhs_dtype}{axes(product.lhs)} @ {problem.rhs_dtype}{axes(product.rhs)} -> "
        f"{product.dtype}{axes(product.out)}",
        " ".join(f"{name}={size}" for name, size in zip(names, problem.sizes, strict=True)),
        " ".join(extras),
        _precision(problem),
    )
    return "; ".join(filter(None, parts))


def _precision(problem: ProductProblem) -> str:
    precision = problem.product.precision
    if isinstance(precision, tuple):
        return "highest" if problem.forbids_tf32 else ""
    return "" if precision == lax.DotAlgorithmPreset.DEFAULT else getattr(precision, "name", "")
