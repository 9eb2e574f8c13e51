"""A sum with its sizes and type, reduced to what decides how it runs."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_ltblas._core.listing import sizes_text
from jax_ltblas._ops.geam.summands import Form, Summand, join, swapped_if


class Term(NamedTuple):
    transposed: bool
    # A mapped scale differs between the matrices.
    scale: Literal["", "constant", "traced", "mapped"]

    @classmethod
    def of(cls, summand: Summand) -> "Term":
        # A vector's transpose moves nothing.
        transposed = summand.transposed and 1 not in summand.matrix.shape[-2:]
        if hasattr(summand.scale, "ndim"):
            return cls(transposed, "mapped" if summand.scale.ndim else "traced")
        return cls(transposed, "" if summand.scale is None else "constant")


class Problem(NamedTuple):
    # Of the result: its matrices, rows and columns.
    shape: tuple[int, int, int]
    dtype: np.dtype
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, form: Form, avals: Sequence[Any]) -> "Problem":
        *batch, rows, columns = swapped_if(form[0].transposed, avals[0].shape)
        terms = tuple(map(Term.of, join(form, avals)))
        return cls((math.prod(batch), rows, columns), avals[0].dtype, terms)

    @property
    def launches_each_matrix(self) -> bool:
        return any(term.transposed or term.scale == "mapped" for term in self.terms)

    @property
    def key(self) -> str:
        """As in `float32[1,8,16] = traced * a.T + b`. Tables depend on it."""
        return f"{self.dtype}[{','.join(map(str, self.shape))}] = {self._formula}"

    @property
    def _formula(self) -> str:
        return " + ".join(
            f"{scale} * " * bool(scale) + name + ".T" * transposed
            for name, (transposed, scale) in zip("ab", self.terms, strict=False)
        )

    def __str__(self) -> str:
        batch, rows, columns = self.shape
        matrices = sizes_text(batch, rows, columns)
        return f"{matrices} geam, {self.dtype}, {self._formula}"
