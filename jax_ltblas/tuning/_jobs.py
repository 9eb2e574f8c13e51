"""Finds the problems in a function, and what stands beside each."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from jax_ltblas._choice.recorder import Decision, Recording, record
from jax_ltblas._choice.surroundings import Surroundings
from jax_ltblas._choice.task import Candidate, Task, key_of
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._table.entry import Key


@dataclasses.dataclass(eq=False)
class Job:
    """A distinct problem."""

    problem: str
    task: Task
    gpu: Any | None
    uses_x64: bool
    # Of each use.
    surroundings: list[Surroundings]

    @property
    def stacked(self) -> tuple[int, ...]:
        """The operands that its loop takes from stacks."""
        return self.surroundings[0].stacked

    @property
    def key(self) -> Key:
        """Raises UnsupportedError."""
        if self.gpu is None:
            raise UnsupportedError("only a GPU of this process can be tuned for")
        key = key_of(self.task, self.gpu)
        return key._replace(problem=key.problem + self.surroundings[0].key_suffix)

    def added_microseconds(self, candidate: Candidate, measured: float) -> float:
        """An estimate, for the average use, of what its neighbours add to that time."""

        def total(use: Surroundings) -> float:
            if candidate.implementation == "xla":
                return use.xla_microseconds(measured)
            return use.handler_microseconds(measured, candidate.bare_arrays)

        return statistics.mean(
            total(use.after_timing_in_loop()) - measured for use in self.surroundings
        )


def find_jobs(
    f: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None = None
) -> tuple[list[Job], list[Decision]]:
    """Also the problems for which there is nothing to choose."""
    record(recording := Recording(collects_uses=True), f, args, kwargs)
    jobs: dict[tuple[str, str], Job] = {}
    for problem, task, gpu, uses_x64, surroundings in recording.uses:
        key = task.operation, task.key + surroundings.key_suffix
        job = jobs.setdefault(key, Job(problem, task, gpu, uses_x64, []))
        job.surroundings.append(surroundings)
    return list(jobs.values()), list(dict.fromkeys(recording.decisions))
