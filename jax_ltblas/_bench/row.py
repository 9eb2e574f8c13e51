"""What an operation tells the benchmark."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_ltblas._bench.timing import ROUNDS
from jax_ltblas._choice.data import Operand


class Kind(NamedTuple):
    """A type of arithmetic, which has its own ceiling on a card."""

    dtype: np.dtype
    precision: str
    result_dtype: np.dtype
    # The largest relative distance between two right results.
    tolerance: float


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    kind: Kind
    operands: tuple[Operand, ...]
    flops: int
    # What a user would write without this package.
    baseline: Callable[..., Any]
    # The same through this package, under whichever options the benchmark sets.
    ours: Callable[..., Any]
    # The same on PyTorch's tensors; its first argument is the `torch` module.
    pytorch: Callable[..., Any] | None
    # If so, its first result is a loss, and the others are gradients, far from one in size.
    is_training_step: bool = False
    # If so, two right results may differ outright in the few elements at a ReLU's kink.
    has_kinks: bool = False
    # With kinks, a tolerance for each result in place of the kind's.
    tolerances: tuple[float, ...] | None = None
    # What must be read again, beyond each operand and result moving once; less any that is unread.
    reread_bytes: int = 0
    rounds: int = ROUNDS
    # If so, the GPU's own clock times it, however long it takes.
    by_device: bool = False
    # Why "ffi" is not timed, if it is not.
    without_ffi: str | None = None
    # Makes one set of pytrees in place of `operands`. A whole model leaves nothing useful in L2.
    make_operands: Callable[[], tuple[Any, ...]] | None = None
