"""An inverse with its sizes and type."""

from typing import NamedTuple

import numpy as np

from jax_ltblas._core.listing import sizes_text


class Problem(NamedTuple):
    batch: int
    order: int
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.order, self.order

    @property
    def key(self) -> str:
        """As in `float32[1024,4,4]`. Tables depend on it."""
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def __str__(self) -> str:
        return f"{sizes_text(self.batch, self.order, self.order)} inverse, {self.dtype}"
