"""Finds the problems in a function, and what stands beside each."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_ltblas._choice.costs import pass_microseconds
from jax_ltblas._choice.recorder import Decision, Recording, record
from jax_ltblas._choice.task import Candidate, Task, key_of
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._primitive.neighbours import fusible_arrays
from jax_ltblas._table.entry import Key


@dataclasses.dataclass(eq=False)
class Job:
    """A distinct problem."""

    problem: str
    task: Task
    gpu: Any | None
    uses_x64: bool
    # For each use, the bytes of the arrays whose neighbour XLA could fuse, by index.
    fusible: list[Mapping[int, int]] = dataclasses.field(default_factory=list)

    @property
    def key(self) -> Key:
        """Raises UnsupportedError."""
        if self.gpu is None:
            raise UnsupportedError("only a GPU of this process can be tuned for")
        return key_of(self.task, self.gpu)

    def lost_fusion_microseconds(self, candidate: Candidate) -> float:
        """An estimate, for the average use, of the passes that the candidate would add."""
        lost = (n for use in self.fusible for i, n in use.items() if i in candidate.bare_arrays)
        return sum(map(pass_microseconds, lost)) / len(self.fusible)


def find_jobs(
    f: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None = None
) -> tuple[list[Job], list[Decision]]:
    """Also the problems for which there is nothing to choose."""
    recording = Recording(collects_uses=True)
    module: Any = record(recording, f, args, kwargs).compiler_ir()
    fusible = fusible_arrays(module)
    jobs: dict[tuple[str, str], Job] = {}
    for problem, task, gpu, uses_x64, mark, array_bytes in recording.uses:
        job = jobs.setdefault((task.operation, task.key), Job(problem, task, gpu, uses_x64))
        job.fusible.append({i: n for i, n in array_bytes.items() if i in fusible.get(mark, ())})
    return list(jobs.values()), list(dict.fromkeys(recording.decisions))
