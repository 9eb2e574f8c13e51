"""`tune`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_ltblas._choice.report import NO_OPERATIONS, Report
from jax_ltblas._core.files import PathLike
from jax_ltblas._core.options import resolve_options
from jax_ltblas._table.sources import user_table_path
from jax_ltblas.tuning._jobs import find_jobs
from jax_ltblas.tuning._outcome import Outcome
from jax_ltblas.tuning._tuner import Tuner


class TuningReport(Report[Outcome]):
    def __init__(self, outcomes: Sequence[Outcome], tuner: Tuner) -> None:
        super().__init__(outcomes, tuner.summary if outcomes else NO_OPERATIONS)
        self.table = tuner.table
        self._is_saved = tuner.is_saved


def tune(
    f: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    budget: float = 3.0,
    table: PathLike | None = None,
) -> TuningReport:
    """Measures each distinct problem in `f(*args, **kwargs)`, and stores the fastest way to run it.

    `f` is lowered, not run, and takes its arguments as in `explain`. Jitted functions use the
    winners from their next call. Ctrl-C keeps the problems that are finished.

    Args:
        budget: seconds a problem, not counting XLA's compile time.
        table: a file to add the winners to, in place of the cache. `options(table=...)` reads it.

    Returns:
        A sequence that prints as a table, and has `.as_dicts()` and the new entries as `.table`.
        Each entry has `.problem`, `.implementation`, `.reason`, `.xla_microseconds`,
        `.ffi_microseconds`, `.speedup`, `.seconds`, `.compile_seconds` and `.candidates`.
    """
    tuner = Tuner(budget, table)
    jobs, settled = find_jobs(f, args, kwargs)
    if jobs and table is None and user_table_path(resolve_options(None)) != tuner.path:
        warnings.warn(
            "The winners go to the cache, which is not read under the options `table` and "
            "`deterministic`. Pass table=path to tune, and the same path to lt.options.",
            stacklevel=2,
        )
    # New problems go first, so that a run that was interrupted gets further the next time.
    with tuner.working_on(jobs, order=tuner.has_tuned) as progress:
        outcomes = {job: tuner.measure(job) for job in progress}
    listed = [outcomes[job] for job in jobs]
    listed += [Outcome(each.problem, each.implementation, each.reason) for each in settled]
    return TuningReport(listed, tuner)
