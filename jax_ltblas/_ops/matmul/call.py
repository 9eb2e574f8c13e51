"""One call of cuBLASLt, as plain data in its column-major terms."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ltblas._runtime.extension import scale_attributes, workspace_result

# NVIDIA's advice for Hopper; no algorithm is allowed more.
MAX_WORKSPACE_BYTES = 32 * 2**20
VAST_ROW_BYTES = 2**31


class MatrixLayout(NamedTuple):
    """A batch of column-major matrices as they are stored. Distances count elements."""

    rows: int
    columns: int
    leading: int
    batch_stride: int


class BatchAxes(NamedTuple):
    """Which axis of each buffer is the batch, or -1 for none."""

    a: int
    b: int
    d: int
    bias: int


@dataclasses.dataclass(frozen=True)
class MatmulCall:
    """`D = activation(alpha * op(A) @ op(B) + beta * C + bias)`, with a bias along D's rows."""

    a: MatrixLayout
    b: MatrixLayout
    d: MatrixLayout
    transpose_a: bool
    transpose_b: bool
    batch: int
    input_type: str
    output_type: str
    tf32: bool
    has_addend: bool
    has_bias: bool
    bias_stride: int
    activation: str
    keeps_preactivation: bool
    scales_on_device: bool
    # Only with symbolic sizes, which the handler then reads from the buffers.
    batch_axes: BatchAxes | None = None
    # Only with FP8 operands that have scales. `input_type` is then A's.
    b_type: str | None = None
    a_scaling: str | None = None
    b_scaling: str | None = None
    # True only with FP8 operands, whose sums then stay in the tensor cores' short accumulator.
    fast_sums: bool | None = None

    @property
    def has_vast_rows(self) -> bool:
        """Some versions of cuBLAS have an algorithm that misaddresses rows of 2 GiB."""
        types = self.input_type, self.input_type, self.output_type
        pairs = zip((self.a, self.b, self.d), types, strict=True)
        return any(x.leading * np.dtype(name).itemsize >= VAST_ROW_BYTES for x, name in pairs)

    def attributes(self) -> dict[str, Any]:
        left_out = ("a", "b", "d", "batch", "bias_stride") if self.batch_axes else ()
        return {
            name: value._asdict() if isinstance(value, MatrixLayout | BatchAxes) else value
            for name, value in vars(self).items()
            if name not in left_out and value is not None
        }


class Configuration(NamedTuple):
    """An algorithm's attributes, in the order of cublasLtMatmulAlgoConfigAttributes_t."""

    id: int
    tile: int = 0
    split_k: int = 1
    reduction_scheme: int = 0
    swizzle: int = 0
    custom_option: int = 0
    stages: int = 0
    inner_shape: int = 0
    cluster_shape: int = 0

    @classmethod
    def from_text(cls, text: str) -> "Configuration":
        return cls(*map(int, text.split()))

    def as_text(self) -> str:
        """As the handlers read it."""
        return " ".join(map(str, self))

    def without_defaults(self) -> dict[str, int]:
        defaults = self._field_defaults
        return {name: v for name, v in self._asdict().items() if v != defaults.get(name)}


class Algorithm(NamedTuple):
    """By default, whatever cuBLASLt's heuristic prefers when the program first runs."""

    configuration: Configuration | None = None
    library_version: int = 0
    workspace_bytes: int = MAX_WORKSPACE_BYTES

    def __str__(self) -> str:
        if self.configuration is None:
            return "the heuristic's algorithm"
        values = self.configuration.without_defaults()
        return "algorithm " + ", ".join(f"{name} {value}" for name, value in values.items())


def call_library(
    call: MatmulCall,
    algorithm: Algorithm,
    operands: Sequence[jax.Array],
    *,
    result_shape: tuple[int, ...],
    alpha: complex,
    beta: complex,
    overwrite_addend: bool,
) -> Sequence[jax.Array]:
    """`(A, B, [C], [bias], [alpha, beta], [A's scale, B's]) -> (D, [pre-activation])`."""
    result = jax.ShapeDtypeStruct(result_shape, np.dtype(call.output_type))
    workspace = workspace_result(algorithm.workspace_bytes)
    *results, _ = jax.ffi.ffi_call(
        "ltblas_matmul",
        [result] * (1 + call.keeps_preactivation) + [workspace],
        input_output_aliases={2: 0} if overwrite_addend else {},
    )(
        *operands,
        **call.attributes(),
        **scale_attributes(alpha, beta),
        algorithm=algorithm.configuration.as_text() if algorithm.configuration else "",
        library_version=algorithm.library_version,
    )
    return results
