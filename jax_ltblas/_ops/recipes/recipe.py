"""The recipes for training in 8 bits, and the base of the products that users make from them."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from jax_ltblas._core.dtypes import E4M3, E5M2, I8
from jax_ltblas._core.options import Implementation


class Recipe(NamedTuple):
    dtype: np.dtype
    cotangent_dtype: np.dtype
    # These say how many share a scale, with None for all: terms of a sum, and lines of each side of
    # the products `x @ w`, `dy @ w.T` and `dy.T @ x`.
    terms: int | None
    left_lines: int | None
    right_lines: int | None


RECIPES = {
    "fp8_tensor": Recipe(E4M3, E5M2, None, None, None),
    "fp8_row": Recipe(E4M3, E4M3, None, 1, 1),
    # With 1×128 on both sides, cuBLASLt takes a quarter longer.
    "fp8_block": Recipe(E4M3, E4M3, 128, 1, 128),
    "int8_row": Recipe(I8, I8, None, 1, 1),
}
GROUPED_RECIPES = "fp8_row", "fp8_block"


def check_recipe(operation: str, recipe: Any, allowed: Collection[str]) -> None:
    if not isinstance(recipe, str) or recipe not in allowed:
        names = ", ".join(map(repr, allowed))
        raise ValueError(f"{operation}: recipe must be one of {names}, not {recipe!r}")


@dataclasses.dataclass(frozen=True)
class RecipeProduct:
    """A product that is equal by value. Its text and its pickle name only the public function."""

    _recipe: str
    _implementation: Implementation | None

    @property
    def _public_function(self) -> Callable[..., Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        keyword = f", implementation={self._implementation!r}" if self._implementation else ""
        return f"{self._public_function.__name__}({self._recipe!r}{keyword})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(self._public_function, implementation=self._implementation)
        return make, (self._recipe,)
