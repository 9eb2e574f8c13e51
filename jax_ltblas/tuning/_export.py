"""Turns a table's entries into FasterTransformer's rows."""

import re

import numpy as np

from jax_ltblas._choice.surroundings import STACK_MARK
from jax_ltblas._choice.task import StaleError
from jax_ltblas._core.jax_internals import resolve_precision
from jax_ltblas._ops.matmul.call import MAX_WORKSPACE_BYTES
from jax_ltblas._ops.matmul.key import problem_key
from jax_ltblas._ops.matmul.problem import Problem
from jax_ltblas._ops.matmul.product import Product
from jax_ltblas._ops.matmul.settings import GEMV, configuration_in
from jax_ltblas._table.entry import Entry
from jax_ltblas.tuning._conventions import RESULT_DTYPES, SHARED_FIELDS, operand_shapes
from jax_ltblas.tuning._fastertransformer import Row


def row_of(entry: Entry) -> Row:
    """Raises ValueError, with the cause, where the format cannot say what the entry does."""
    way, problem = entry.first("ffi"), entry.key.problem.partition(STACK_MARK)[0]
    sizes = {name: int(size) for name, size in re.findall(r"\b([bmnk])=([1-9]\d{0,9})\b", problem)}
    batch, m, n, k = (sizes.get(name, 1) for name in "bmnk")
    dtypes = [dtype for dtype in RESULT_DTYPES if _plain_key(batch, m, n, k, dtype) == problem]
    if entry.key.operation != "matmul" or not dtypes:
        raise ValueError("the format has only plain products [M,K] @ [K,N]")
    if way is None or way.settings == GEMV:
        raise ValueError("it has no algorithm of cuBLASLt's")
    if set(way.settings) != {"algorithm"}:
        raise ValueError("its algorithm is for padded or transposed operands")
    try:
        configuration = configuration_in(way.settings)
    except StaleError as error:
        raise ValueError(str(error)) from None
    return Row(
        *(batch, m, n, k, dtypes[0], configuration.id),
        sparse=False,
        milliseconds=way.microseconds / 1000,
        # A table does not record what is needed. FasterTransformer has this much, too.
        workspace_bytes=MAX_WORKSPACE_BYTES,
        **{name: getattr(configuration, name) for name in SHARED_FIELDS},
    )


def _plain_key(batch: int, m: int, n: int, k: int, dtype: np.dtype) -> str:
    labels = (0, 1, 3), (0, 3, 2), (0, 1, 2)
    product = Product(*labels, RESULT_DTYPES[dtype], resolve_precision("default"))
    operands = operand_shapes(batch, m, n, k, dtype)
    return problem_key(Problem.of(product, operands, [range(3), range(3)]))
