"""The candidates that an operation offers for a problem, and its heuristic's verdict on them."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import jax

from jax_ltblas._autotune.entries import Config, Key
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import Implementation
from jax_ltblas._runtime import kernels
from jax_ltblas._runtime.target import Target

if TYPE_CHECKING:
    from jax_ltblas._op.op import Op

Computation = Callable[..., Sequence[jax.Array]]

# The routine that runs a kernel of this package. Every other routine calls a library.
KERNEL = "kernel"


class Problem(Protocol):
    """The shapes, types and static parameters of one call on one device.

    A problem is hashable, and `str` describes it for users.
    """

    @property
    def key(self) -> str:
        """Names the problem in tables, so it must never change between releases."""

    @property
    def is_empty(self) -> bool:
        """Says whether there is nothing to compute."""


class StaleError(Exception):
    """A stored config does not hold for this problem, card or library. The message says why."""


class Candidate(NamedTuple):
    """One complete implementation of a problem, ready to run."""

    implementation: Literal["ffi", "xla"]
    # A table stores this, and `restore` makes the candidate from it again.
    config: Config
    description: str
    # This is None for the reference.
    run: Computation | None = None
    # The handler touches these arrays with no copy in between, so XLA cannot fuse their neighbours
    # into anything. Arrays are numbered through the operands and then the results.
    direct_arrays: frozenset[int] = frozenset()
    # This does what `run` does, but takes two arrays in place of the first operand, their sum.
    run_on_sum: Computation | None = None


REFERENCE = Candidate("xla", {}, "plain JAX")


class Measurement(NamedTuple):
    candidate: Candidate
    # This is None unless the candidate was timed.
    microseconds: float | None = None
    # This says why the candidate cannot win.
    dropped: str | None = None


class XlaRole(enum.Enum):
    # XLA picks its kernels by timing them, so its bits can differ between processes.
    AUTOTUNED = enum.auto()
    DETERMINISTIC = enum.auto()
    # XLA can give a wrong result or crash, through a faulty kernel that our handler avoids.
    UNSAFE = enum.auto()
    # XLA cannot read the operands. The tuner times it on dense ones, to say what the handler gains.
    BASELINE = enum.auto()


class Estimate(NamedTuple):
    """Rough microseconds for a problem that stands alone."""

    xla: float
    handler: float
    # These are the `direct_arrays` of the handler's candidate.
    direct_arrays: frozenset[int]
    # This says why the handler is the faster, if it is.
    reason: str


class Verdict(NamedTuple):
    prefers_handler: bool
    reason: str
    # With an estimate, neighbours can tip a verdict for XLA, and slices can tip any verdict.
    estimate: Estimate | None = None


def routines_for(op: "Op", problem: Problem, implementation: Implementation) -> list[str]:
    """Lists the routines that an implementation may use, best first. Raises UnsupportedError."""
    routines = list(op.ranked_routines(problem))
    if implementation == "kernel":
        if KERNEL not in routines:
            raise UnsupportedError("this package has no kernel of its own for it")
        return [KERNEL]
    if implementation == "ffi" and op.ffi_prefers_library:
        routines.sort(key=lambda routine: routine == KERNEL)
    return routines


def ffi_takes_library(op: "Op", offered: Iterable[str]) -> bool:
    """Says whether implementation="ffi" passes over our kernel, if these routines can serve."""
    return op.ffi_prefers_library and any(routine != KERNEL for routine in offered)


def check_routine(op: "Op", routine: str, target: Target) -> None:
    """Raises UnsupportedError if the routine is a kernel that cannot be built for the target."""
    if routine == KERNEL and op.kernel:
        op.kernel.check_target(target)
    elif routine == KERNEL and target.gpu is not None:
        kernels.compiler_for(target.gpu)


def main_refusal(op: "Op", refusals: Mapping[str, UnsupportedError]) -> UnsupportedError:
    """Picks the cause to report when no routine serves. The first routine is the most general."""
    return next(refusals[routine] for routine in op.routines if routine in refusals)


class Offers(NamedTuple):
    """What each routine says of a problem."""

    # Routines come in order of preference, and each has at least one config.
    configs: dict[str, Sequence[Config]]
    refusals: dict[str, UnsupportedError]


def offers_for(
    op: "Op", problem: Problem, target: Target, implementation: Implementation = "auto"
) -> Offers:
    """Asks the routines for their configs. Raises UnsupportedError if none has any."""
    offers = Offers({}, {})
    for routine in routines_for(op, problem, implementation):
        try:
            configs = op.configs(problem, routine, target)
            check_routine(op, routine, target)
        except UnsupportedError as error:
            offers.refusals[routine] = error
        else:
            offers.configs[routine] = configs
    if not offers.configs:
        raise main_refusal(op, offers.refusals)
    return offers


def restore(
    op: "Op", problem: Problem, implementation: str, config: Config, target: Target
) -> Candidate:
    """Makes the candidate of a stored config. Raises StaleError."""
    if implementation == "xla":
        if op.xla_role(problem) is XlaRole.BASELINE:
            raise StaleError("XLA cannot run this problem")
        return op.xla_candidate(problem, config)
    try:
        check_routine(op, op.routine_of(config), target)
        return op.candidate(problem, config, target)
    except UnsupportedError as error:
        raise StaleError(str(error)) from None


def key_of(op: "Op", problem: Problem, gpu: Any) -> Key:
    """Gives the problem's key in tables. Raises UnsupportedError if its library is unavailable."""
    return Key(op.name, problem.key, gpu.device_kind, op.library(problem, gpu))
