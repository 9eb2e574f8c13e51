"""Finds the algorithm for a call on first compile, and keeps it for the process."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ltblas._choice.search import Trial, run_search
from jax_ltblas._ops.matmul.call import MAX_WORKSPACE_BYTES, Algorithm, MatmulCall
from jax_ltblas._runtime.gpu import free_bytes

_REMEMBERED_CALLS = 8192
# Beyond one set of operands: further sets for small problems, the L2 eviction buffer, workspace.
_SEARCH_OVERHEAD_BYTES = 768 * 2**20

_lock = threading.Lock()


class Finding(NamedTuple):
    # None if the library cannot run the call.
    algorithm: Algorithm | None
    how: str


def find_algorithm(call: MatmulCall, gpu: Any, library_version: int, timed: bool) -> Finding:
    # Threads that meet a new problem together wait for one search, and share its winner.
    with _lock:
        return _find(call, gpu, library_version, timed)


@functools.lru_cache(maxsize=_REMEMBERED_CALLS)
def _find(call: MatmulCall, gpu: Any, library_version: int, timed: bool) -> Finding:
    trials = _timed_trials(call, gpu) if timed else None
    was_timed = trials is not None
    if trials is None:
        trials = _trials(call, gpu, timed=False)
    working = [trial for trial in trials if not trial.failure]
    if not working:
        return Finding(None, trials[0].failure)
    if not was_timed:
        why = ", for want of memory to search" if timed else ""
        return Finding(Algorithm(), f"the heuristic's algorithm{why}")
    best = min(working, key=lambda trial: trial.microseconds)
    return Finding(
        Algorithm(best.algorithm, library_version, best.workspace_bytes),
        f"the fastest of {len(working)} algorithms, at {best.microseconds:.0f} µs",
    )


def _trials(call: MatmulCall, gpu: Any, timed: bool) -> list[Trial]:
    attributes = {**call.attributes(), "timed": timed, "workspace_bytes": MAX_WORKSPACE_BYTES}
    return run_search(gpu, "ltblas_matmul_search", attributes)


def _timed_trials(call: MatmulCall, gpu: Any) -> list[Trial] | None:
    """None if the device has no room for the search's operands."""
    # Asked first, since XLA's allocator waits many seconds before it refuses.
    room = free_bytes(gpu)
    if room is not None and room < _operand_bytes(call) + _SEARCH_OVERHEAD_BYTES:
        return None
    try:
        return _trials(call, gpu, timed=True)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def _operand_bytes(call: MatmulCall) -> int:
    a, b, d = (
        matrix.rows * matrix.columns * (call.batch if matrix.batch_stride else 1)
        for matrix in (call.a, call.b, call.d)
    )
    results = d * (1 + call.has_addend + call.keeps_preactivation)
    return (a + b) * np.dtype(call.input_type).itemsize + results * np.dtype(
        call.output_type
    ).itemsize
