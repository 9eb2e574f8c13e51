"""Measures one problem's candidates whole: compiles them, checks their results and times them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ltblas._choice import data
from jax_ltblas._choice.accuracy import distance
from jax_ltblas._choice.budget import Budget
from jax_ltblas._choice.data import OperandSet
from jax_ltblas._choice.task import PLAIN, Candidate, Computation, Contest
from jax_ltblas._choice.timing import PAUSE_SECONDS, WALL_CLOCK_FLOOR_SECONDS, Contender, Race
from jax_ltblas._table.entry import rounded

# XLA reports some of a handler's errors as ValueError.
LAUNCH_ERRORS = (jax.errors.JaxRuntimeError, ValueError)

_MIN_ROUNDS, _MAX_ROUNDS = 3, 9
_MAX_CALLS = 16
# Longer turns than this tell no more.
_TURN_SECONDS = 0.02
# What the profiler adds, to each call and to a session.
_CALL_OVERHEAD_SECONDS, _SESSION_SECONDS = 150e-6, 0.04
# The cost of a race is only an estimate.
_SHARE_OF_WHAT_IS_LEFT = 0.75
# Drawing a set costs the host about as much as a call.
_MAX_SETS = 256
_MAX_TURNS = 4


class Result(NamedTuple):
    candidate: Candidate
    microseconds: float | None = None
    # Why it cannot win.
    dropped: str | None = None


class Results(NamedTuple):
    # XLA's comes first.
    results: list[Result]
    # False if the clock measured the host more than the device.
    are_comparable: bool


def run_contest(
    contest: Contest, candidates: Sequence[Candidate], budget: Budget, stacked: Sequence[int] = ()
) -> Results:
    """Raises if the plain definition cannot run, since nothing can be checked then.

    With `stacked` operands, the times are those of a turn of a loop that takes them from stacks.
    """

    # One at a time: XLA times kernels as it compiles, and other compilations would disturb that.
    def compiled(run: Computation, operands: Sequence[Any] = contest.operands) -> Any:
        with budget.compiling():
            return jax.jit(run).lower(*data.shapes_of(operands)).compile()

    plain = compiled(contest.plain)
    checker = _Checker(contest, plain, budget)
    # XLA is timed even if it is wrong, as the others' times are given against it.
    results, programs = [Result(PLAIN, dropped=checker.fault_of(plain))], {0: plain}
    for index, candidate in enumerate(candidates, 1):
        try:
            dropped = checker.fault_of(program := compiled(candidate.run or contest.plain))
        except LAUNCH_ERRORS as failure:
            # That says nothing about the candidate.
            if "RESOURCE_EXHAUSTED" in str(failure):
                raise
            dropped = f"it failed: {str(failure).strip()}"
        results.append(Result(candidate, dropped=dropped))
        if not dropped:
            programs[index] = program

    supply = checker.supply
    del checker  # Its hard cases take memory.
    sets = list(itertools.islice(supply, min(data.rotation_length(contest.operands), _MAX_SETS)))
    turns = min(len(sets), _MAX_TURNS) if stacked else 1
    if stacked:
        with budget.compiling():
            sets = _in_stacks(sets, stacked, turns)
        for index in programs:
            run = results[index].candidate.run or contest.plain
            programs[index] = compiled(functools.partial(_in_loop, run, stacked), sets[0])
    jax.block_until_ready(programs[0](*sets[-1]))
    contenders = {index: Contender.of(program, sets) for index, program in programs.items()}
    seconds, are_comparable = _time(Race(contenders, len(sets)), budget)
    for index, time in seconds.items():
        results[index] = results[index]._replace(microseconds=rounded(time / turns * 1e6))
    return Results(results, are_comparable)


def _in_stacks(sets: Sequence[OperandSet], stacked: Sequence[int], turns: int) -> list[OperandSet]:
    groups = (
        zip(*sets[i : i + turns], strict=True) for i in range(0, len(sets) - turns + 1, turns)
    )
    return [
        tuple(jnp.stack(each) if index in stacked else each[0] for index, each in enumerate(group))
        for group in groups
    ]


def _in_loop(run: Computation, stacked: Sequence[int], *operands: jax.Array) -> list[jax.Array]:
    """Gives the last turn's results."""

    def turn(number: Any, _: Any) -> list[jax.Array]:
        return list(run(*(x[number] if i in stacked else x for i, x in enumerate(operands))))

    blank = [jax.lax.empty(each.shape, each.dtype) for each in jax.eval_shape(turn, 0, None)]
    return jax.lax.fori_loop(0, len(operands[stacked[0]]), turn, blank)


class _Checker:
    """Holds programs to the hard cases, and on random operands to the first that passed those."""

    def __init__(self, contest: Contest, plain: Any, budget: Budget) -> None:
        self._plain, self._tolerance = plain, contest.tolerance
        self._reference: Any = None
        with budget.compiling():
            self._distance = distance.lower(*[data.shapes_of(plain.out_info)] * 2).compile()
            self.supply = data.drawn_sets(contest.operands)
            self._hard_cases = contest.hard_cases(next(self.supply))

    def fault_of(self, program: Any) -> str | None:
        errors = [self._error(program, self._plain, *case) for case in self._hard_cases]
        if self._reference is not None:
            # New ones, so that no buffer that the program is given can hold the right answer.
            operands = next(self.supply)
            errors.append(self._error(program, self._reference, operands, operands))
        if (worst := max(errors, default=0)) > self._tolerance:
            return f"its result is off by {worst:.1e}"
        self._reference = self._reference or program
        return None

    def _error(self, program: Any, reference: Any, operands: Any, its_operands: Any) -> float:
        return float(self._distance(list(program(*operands)), list(reference(*its_operands))))


def _time(race: Race, budget: Budget) -> tuple[dict[int, float], bool]:
    estimates = list(race.by_wall_clock(1, 1).values())
    call_of_each = sum(estimates) + len(estimates) * _CALL_OVERHEAD_SECONDS
    pauses = len(estimates) * 1.3 * PAUSE_SECONDS

    def rounds_and_calls() -> tuple[int, int]:
        seconds = _SHARE_OF_WHAT_IS_LEFT * budget.left - _SESSION_SECONDS
        rounds = min(max(int(seconds / (2 * call_of_each + pauses)), _MIN_ROUNDS), _MAX_ROUNDS)
        affordable = (seconds / rounds - pauses) / call_of_each
        return rounds, max(int(min(affordable, _TURN_SECONDS / min(estimates), _MAX_CALLS)), 1)

    if race.has_device_clock() and (by_device := race.by_device(*rounds_and_calls())):
        return by_device, True
    by_wall = race.by_wall_clock(*rounds_and_calls())
    return by_wall, min(by_wall.values()) >= WALL_CLOCK_FLOOR_SECONDS
