"""How a row of FasterTransformer's corresponds to a product of ours."""

import jax
import numpy as np

from jax_ltblas._core.dtypes import BF16, E4M3, F16, F32, I8, I32
from jax_ltblas._ops.matmul.call import Configuration

RESULT_DTYPES = {F32: F32, F16: F16, BF16: BF16, I8: I32, E4M3: BF16}
# The fields of a row that have their names in a configuration too.
SHARED_FIELDS = Configuration._fields[1:]


def operand_shapes(
    batch: int, m: int, n: int, k: int, dtype: np.dtype
) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in ((batch, m, k), (batch, k, n))]
