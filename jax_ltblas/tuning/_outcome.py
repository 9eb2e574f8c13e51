"""What tuning found for one problem, and the verdict that is stored."""

import dataclasses
import math
from typing import ClassVar

from jax_ltblas._choice.contest import Result, Results
from jax_ltblas._choice.task import PLAIN, XlaRole
from jax_ltblas._table.entry import DROPPED, Way
from jax_ltblas.tuning._jobs import Job

# Within the noise, the handler wins, as it compiles several times faster.
_HANDLER_WEIGHT = 0.99
# Copies around XLA's kernel hinder fusion in ways that are not estimated.
_ASSISTED_XLA_WEIGHT = 1.03


@dataclasses.dataclass(frozen=True)
class Timing:
    implementation: str
    description: str
    microseconds: float | None
    # Why it could not win.
    dropped: str | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Times are of the device. They are None for a problem that was not measured."""

    _HEADINGS: ClassVar[tuple[str, ...]] = (
        "winner",
        "XLA µs",
        "ffi µs",
        "gain",
        "problem, and why",
    )

    problem: str
    # "ffi" or "xla"; "unsupported" as in `explain`; "untuned" if no verdict was reached.
    implementation: str
    reason: str
    xla_microseconds: float | None = None
    ffi_microseconds: float | None = None
    # Plain XLA's time over the winner's.
    speedup: float | None = None
    # Spent measuring, which the budget bounds, and in XLA's compiler.
    seconds: float = 0.0
    compile_seconds: float = 0.0
    candidates: tuple[Timing, ...] = ()

    def _cells(self) -> tuple[str, ...]:
        times = (
            "-" if t is None else f"{t:.1f}" for t in (self.xla_microseconds, self.ffi_microseconds)
        )
        gain = "-" if self.speedup is None else f"{self.speedup:.2f}×"
        return self.implementation, *times, gain, self.problem


def judge(job: Job, measured: Results) -> tuple[Outcome, tuple[Way, ...]]:
    """The ways are in order of preference, and empty if there is nothing to store."""
    results = measured.results
    timings = tuple(
        Timing(candidate.implementation, candidate.description, microseconds, dropped)
        for candidate, microseconds, dropped in results
    )
    outcome = Outcome(job.problem, "untuned", "", results[0].microseconds, candidates=timings)
    finishers = [result for result in results if not result.dropped]
    if measured.are_comparable and finishers:
        winner = min(finishers, key=lambda result: _cost(job, result))
        # A runner-up serves programs that insist on it, whose neighbours are unknown.
        finishers.sort(key=lambda result: (result is not winner, result.microseconds))
    best = {result.candidate.implementation: result for result in reversed(finishers)}
    handler = best.get("ffi")

    handlers = [result for result in results if result.candidate.implementation == "ffi"]
    if not finishers or (handlers and not handler):
        # XLA may be the one at fault, so it does not win by default.
        first, *_ = handlers or results
        reason = f"no candidate ran and agreed with XLA; of the first, {first.dropped}"
        return dataclasses.replace(outcome, reason=reason), ()
    if handler and not measured.are_comparable:
        reason = (
            "it is too short for a wall clock, and JAX's profiler is busy or lacks CUPTI, so XLA "
            "could not be compared"
        )
        return dataclasses.replace(outcome, reason=reason, xla_microseconds=None), (_way(handler),)

    ways = tuple(_way(result) for result in finishers if result in best.values())
    if "xla" not in best:
        # Without it, the entry would leave the choice to the rules.
        ways += (_way(results[0])._replace(settings=dict(DROPPED)),)
    outcome = dataclasses.replace(
        outcome,
        implementation=ways[0].implementation,
        reason=_reason(job, finishers[0], handler, results),
        ffi_microseconds=handler.microseconds if handler else None,
        speedup=_way(results[0]).microseconds / ways[0].microseconds,
    )
    return outcome, ways


def _way(result: Result) -> Way:
    assert result.microseconds is not None
    return Way(result.candidate.implementation, result.microseconds, result.candidate.settings)


def _cost(job: Job, result: Result) -> float:
    candidate, time = result.candidate, _way(result).microseconds
    added = job.added_microseconds(candidate, time)
    if candidate.implementation == "ffi":
        return _HANDLER_WEIGHT * time + added
    if job.task.xla_role is XlaRole.YARDSTICK:
        return math.inf
    return added + (time if candidate is PLAIN else _ASSISTED_XLA_WEIGHT * time)


def _lost_by(job: Job, handler: Result) -> float:
    return job.added_microseconds(handler.candidate, _way(handler).microseconds)


def _reason(job: Job, winner: Result, handler: Result | None, results: list[Result]) -> str:
    reason = winner.candidate.description
    if handler is None:
        reason += "; the library has no algorithm for it"
    elif winner is not handler and (lost := _lost_by(job, handler)):
        reason += f", which here also saves about {lost:.1f} µs by fusing its neighbours"
    if job.task.xla_role is XlaRole.YARDSTICK and handler:
        gain = _way(results[0]).microseconds / _way(handler).microseconds
        verdict = "pays" if gain > 1 else "does not pay"
        reason += f"; sparsity {verdict}, at {gain:.2f}× the speed of XLA on the dense weight"
    if results[0].dropped:
        reason += f"; XLA is dropped, as {results[0].dropped}"
    dropped = sum(bool(result.dropped) for result in results[1:])
    return reason + (f"; candidates dropped: {dropped}" if dropped else "")
