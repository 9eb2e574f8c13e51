"""Turns FasterTransformer's rows into a table's entries."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._choice.recorder import Decision
from jax_ltblas._choice.report import Report
from jax_ltblas._choice.task import StaleError
from jax_ltblas._core.dtypes import F32
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.listing import sizes_text
from jax_ltblas._ops.matmul.call import Configuration
from jax_ltblas._ops.products import matmul
from jax_ltblas._ops.sparse.api import sparsify
from jax_ltblas._ops.sparse.container import Sparse
from jax_ltblas._table.entry import Settings
from jax_ltblas.tuning._conventions import RESULT_DTYPES, SHARED_FIELDS, operand_shapes
from jax_ltblas.tuning._fastertransformer import NOTHING_RAN, Row
from jax_ltblas.tuning._jobs import Job, find_jobs
from jax_ltblas.tuning._tuner import Tuner


@dataclasses.dataclass(frozen=True)
class Import:
    """What became of one row."""

    _HEADINGS: ClassVar[tuple[str, ...]] = ("line", "row was", "winner", "problem, and why")

    line: int
    status: str  # "imported", "tuned afresh", "skipped" or "failed"
    implementation: str | None
    problem: str
    reason: str

    def _cells(self) -> tuple[str, ...]:
        return str(self.line), self.status, self.implementation or "-", self.problem


def import_rows(rows: Sequence[Row], tuner: Tuner) -> Report[Import]:
    # As in FasterTransformer, the first dense row of a problem counts, and the last sparse one.
    ranked = [*(row for row in rows if not row.sparse), *(row for row in rows[::-1] if row.sparse)]
    counted = {_describe(row): row.line for row in reversed(ranked)}
    wanted, imports = [], {}
    for row in rows:
        if (line := counted[_describe(row)]) != row.line:
            why = f"line {line} has the same problem, and comes {'last' if row.sparse else 'first'}"
        elif row.sparse and row.dtype == F32:
            why = "cuSPARSELt has no 2:4 product of float32"
        else:
            wanted.append(row)
            continue
        imports[row.line] = Import(row.line, "skipped", None, _describe(row), why)
    with tuner.working_on(wanted) as progress:
        for row in progress:
            imports[row.line] = _import_row(row, tuner)
    return Report((imports[row.line] for row in rows), tuner.summary)


def _describe(row: Row) -> str:
    sizes = sizes_text(row.batch, row.m, row.n, row.k)
    return f"{sizes} {'2:4 ' * row.sparse}product, {row.dtype}"


def _as_sparse(x: jax.Array, w: jax.Array) -> tuple[Any, Sparse]:
    if x.dtype.itemsize > 1:
        return x, sparsify(w, implementation="ffi")
    return Quantized(x, 1.0), sparsify(Quantized(w, 1.0), implementation="ffi")


def _jobs_of(row: Row) -> tuple[list[Job], list[Decision]]:
    """Raises UnsupportedError if it is sparse, and cuSPARSELt cannot serve."""
    multiply = functools.partial(matmul, precision="default", implementation="ffi")
    operands = operand_shapes(row.batch, row.m, row.n, row.k, row.dtype)
    if row.sparse:
        return find_jobs(multiply, jax.eval_shape(_as_sparse, *operands))
    return find_jobs(multiply, operands, {"preferred_element_type": RESULT_DTYPES[row.dtype]})


def _import_row(row: Row, tuner: Tuner) -> Import:
    became = functools.partial(Import, row.line, problem=_describe(row))
    try:
        jobs, settled = _jobs_of(row)
    except UnsupportedError as error:
        return became("failed", None, reason=str(error))
    if not jobs:
        return became("failed", None, reason=settled[0].reason)
    if tuner.has_tuned(jobs[0]):
        return became("skipped", None, reason="the table has a tuned entry for it")
    try:
        winner, reason = _try_algorithm(row, jobs[0], tuner)
        return became("imported", winner, reason=reason)
    except StaleError as error:
        outcome = tuner.measure(jobs[0])
        if outcome.ffi_microseconds is None and outcome.xla_microseconds is None:
            return became("failed", None, reason=f"{error}; {outcome.reason}")
        return became("tuned afresh", outcome.implementation, reason=str(error))


def _settings_of(row: Row) -> Settings:
    """Raises StaleError."""
    if row.milliseconds >= NOTHING_RAN:
        raise StaleError("no algorithm ran when the file was written")
    if row.sparse:
        if row.algo_id == -1:
            raise StaleError("the file names no configuration, as dense was faster")
        return {"configuration": row.algo_id}
    if row.stages == -1:
        raise StaleError(f"{row.algo_id} is an id of cublasGemmEx, which cuBLASLt cannot replay")
    values = {name: getattr(row, name) or 0 for name in SHARED_FIELDS}
    if values["split_k"] in (0, 1):
        values |= {"split_k": 1, "reduction_scheme": 0}
    return {"algorithm": Configuration(row.algo_id, **values).without_defaults()}


def _try_algorithm(row: Row, job: Job, tuner: Tuner) -> tuple[str, str]:
    """Stores it and says how it did, or raises StaleError."""
    outcome = tuner.measure(job, only=_settings_of(row))
    if len(outcome.candidates) < 2:
        raise StaleError(f"algorithm {row.algo_id} could not be tried")
    xla, tried = outcome.candidates
    if tried.dropped:
        raise StaleError(f"algorithm {row.algo_id} is dropped, as {tried.dropped}")
    times = f"{tried.microseconds:.1f} µs, and XLA {xla.microseconds:.1f} µs"
    return outcome.implementation, f"algorithm {row.algo_id} is accurate here; it takes {times}"
