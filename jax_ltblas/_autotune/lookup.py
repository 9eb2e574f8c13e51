"""Chooses a problem's candidate from the options, the tables and the operation's heuristic."""

import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from jax_ltblas._autotune.candidates import (
    KERNEL,
    REFERENCE,
    Candidate,
    Estimate,
    Problem,
    StaleError,
    Verdict,
    XlaRole,
    check_routine,
    ffi_takes_library,
    key_of,
    main_refusal,
    offers_for,
    restore,
    routines_for,
)
from jax_ltblas._autotune.entries import DROPPED, Config, Entry, Key, StoredCandidate
from jax_ltblas._autotune.store import Source, cache_path, must_choose_alike, sources_for, store_at
from jax_ltblas._autotune.surroundings import Surroundings
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.options import Options
from jax_ltblas._core.reports import printable
from jax_ltblas._runtime.gpu import Card
from jax_ltblas._runtime.target import Target

if TYPE_CHECKING:
    from jax_ltblas._op.op import Op

# Older cards lack the tensor cores and the shared memory that the heuristics rest on.
_OLDEST_HEURISTIC_CAPABILITY = (8, 0)
# A lead over XLA this wide comes from padding, layout or fusion, and so outlasts its algorithm.
_LASTING_LEAD = 1.2

IS_EMPTY = "it is empty, so there is nothing to compute"

Outlook = Literal["reference", "missing", "other"]
# A proposal is a config that is worth trying, and the reason for it.
_Proposal = tuple[Config, str | None]


class Choice(NamedTuple):
    reason: str
    candidate: Candidate = REFERENCE
    # This is true if only implementation="kernel" would force this candidate.
    is_kernel_only: bool = False

    @property
    def implementation(self) -> Literal["ffi", "kernel", "xla"]:
        return "kernel" if self.is_kernel_only else self.candidate.implementation


def choose(
    op: "Op", problem: Problem, options: Options, target: Target, surroundings: Surroundings
) -> Choice:
    """Chooses the candidate that runs a problem.

    It raises UnsupportedError if no handler can serve, and TuningMissError if on_miss="error" and
    no table has the problem.
    """
    lookup = _Lookup(op, problem, options, target, surroundings)
    choice = lookup.choose()
    return choice._replace(reason="; ".join([choice.reason, *lookup.ignored]))


def preview(
    op: "Op", problem: Problem, options: Options, target: Target, surroundings: Surroundings
) -> Outlook:
    """Says whether `choose` would take the reference or meet a miss. It searches nothing."""
    if problem.is_empty:
        return "reference"
    try:
        choice = _Preview(op, problem, options, target, surroundings).choose()
    except UnsupportedError:
        return "other" if options.forces_handler else "reference"
    except TuningMissError:
        return "missing"
    return "reference" if choice.candidate is REFERENCE else "other"


def choose_for_any_size(op: "Op", problem: Problem, options: Options, target: Target) -> Choice:
    """Chooses for symbolic sizes, which no table and no heuristic knows."""
    if problem.is_empty:
        return Choice(IS_EMPTY)
    refusals = {}
    for routine in routines_for(op, problem, options.implementation):
        try:
            check_routine(op, routine, target)
            candidate = op.for_any_size(problem, routine, target)
        except UnsupportedError as error:
            refusals[routine] = error
            continue
        if options.on_miss == "error":
            raise TuningMissError("no table holds symbolic shapes, so export concrete ones")
        reason = f"its shapes are symbolic; {candidate.description}"
        return Choice(reason, candidate, options.implementation == "kernel")
    raise main_refusal(op, refusals)


def why_no_heuristic_holds(card: Card | None) -> str | None:
    if card is None:
        return "the card is unknown, or the program has several kinds, and XLA runs on any"
    if card.capability < _OLDEST_HEURISTIC_CAPABILITY:
        return f"no measured rule covers the {card.name}"
    return None


def _demand_for_handler(xla_role: XlaRole, options: Options) -> str | None:
    if xla_role is XlaRole.BASELINE:
        return "only the library knows this format"
    if options.forces_handler:
        return f'implementation="{options.implementation}" was asked for'
    if xla_role is XlaRole.UNSAFE:
        return "XLA can pick a faulty kernel here, which the handler avoids"
    if options.deterministic and xla_role is XlaRole.AUTOTUNED:
        return "deterministic=True rules out XLA, which picks its kernels by timing them"
    return None


def _recency(entry: Entry) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in re.findall(r"\d+", entry.key.library)]


class _Stored(NamedTuple):
    entry: Entry
    source: Source


class _Lookup:
    """The state of one choice.

    A verdict on XLA comes from a tuned entry, else from what still holds of an outdated entry, else
    from the heuristic. A first compile's entry gives only an algorithm. An entry says nothing of a
    routine that it never met, so the heuristic still speaks for that routine.
    """

    def __init__(
        self,
        op: "Op",
        problem: Problem,
        options: Options,
        target: Target,
        surroundings: Surroundings,
    ) -> None:
        self._op, self._problem, self._options, self._target = op, problem, options, target
        self._surroundings = surroundings
        self._configs, self._refusals = offers_for(op, problem, target, options.implementation)
        self._xla_role = op.xla_role(problem)
        self._demand = _demand_for_handler(self._xla_role, options)
        self._key: Key | None = None
        # These say why tables and entries were passed over.
        self.ignored: list[str] = []
        self._stale: list[Entry] = []
        # These say why proposals failed, and why the heuristic made no more.
        self._failures: dict[str, UnsupportedError] = {}
        self._reason_for_xla: str | None = None

    def choose(self) -> Choice:
        if self._target.gpu is None:
            return self._without_gpu()
        self._key = key = key_of(self._op, self._problem, self._target.gpu)
        sources = sources_for(self._options)
        self.ignored += [f"a table is ignored: {each.damage}" for each in sources if each.damage]
        searched = None
        for entry, source in self._entries(key, sources):
            if choice := self._follow(entry, source):
                if entry.is_compared_with_xla:
                    return self._challenger(entry, source, choice.candidate) or choice
                searched = choice
                break

        outdated = self._latest_verdict(key, sources)
        # A choice of XLA names no algorithm, so it holds for any version of the library.
        chose_xla = outdated and outdated.entry.candidates[0].implementation == "xla"
        holds = chose_xla and not self._demand and not self._surroundings.stacked
        if outdated and holds and (choice := self._follow(*outdated, is_current=False)):
            choice = choice._replace(reason=f"{choice.reason}, with {outdated.entry.key.library}")
            return self._challenger(*outdated, choice.candidate) or choice
        if not searched:
            self._note_other_libraries(key, sources)
            if self._options.on_miss == "error":
                names = " or ".join(source.name for source in sources)
                absent = f"there is no entry in {names} for {key.gpu} and {key.library}"
                raise TuningMissError(printable("; ".join(self.ignored) or absent))
        return self._untuned(outdated, searched)

    def _without_gpu(self) -> Choice:
        """Chooses where no library can be asked whether it will run the problem."""
        may_choose = not self._options.forces_handler and self._xla_role is not XlaRole.BASELINE
        if may_choose and (reason := why_no_heuristic_holds(self._target.card)):
            return Choice(reason)
        return self._untuned(None, None)

    # These methods follow the tables.

    def _entries(self, key: Key, sources: list[Source]) -> Iterator[_Stored]:
        """Yields the key's entries, first those measured in a loop like this call site's."""
        in_loop = key._replace(problem=key.problem + self._surroundings.key_suffix)
        for each in dict.fromkeys((in_loop, key)):
            yield from (_Stored(entry, s) for s in sources if (entry := s.table._get(each)))

    def _follow(self, entry: Entry, source: Source, is_current: bool = True) -> Choice | None:
        if entry in self._stale:
            return None
        stored = self._best_allowed(entry) if self._demand else entry.candidates[0]
        if stored is None:
            # Version 1 kept only the best of all handlers, so the others may still serve.
            if entry.first("ffi") or any(each not in entry.compared for each in self._configs):
                return None
            raise UnsupportedError(f"{source.name} says that {entry.key.library} cannot run it")
        verdict = None
        try:
            if is_current and (verdict := self._weighed_again(entry, source)):
                stored = entry.first("ffi" if verdict.prefers_handler else "xla") or stored
            candidate = self._restore(stored)
        except StaleError as error:
            self._stale.append(entry)
            self.ignored.append(f"the entry in {source.name} is ignored, as {error}")
            warnings.warn(printable(f"For {self._problem.key}, {self.ignored[-1]}"), stacklevel=2)
            return None
        reason = verdict.reason if verdict and stored is not entry.candidates[0] else self._demand
        return self._chosen(candidate, reason, _describe(entry, source))

    def _restore(self, stored: StoredCandidate) -> Candidate:
        return restore(self._op, self._problem, stored.implementation, stored.config, self._target)

    def _best_allowed(self, entry: Entry) -> StoredCandidate | None:
        """Gives the entry's best handler among those that the implementation allows."""
        handlers = [each for each in entry.candidates if each.implementation == "ffi"]
        kernels = [each for each in handlers if self._op.routine_of(each.config) == KERNEL]
        if self._options.implementation == "kernel":
            handlers = kernels
        elif self._options.implementation == "ffi" and self._ffi_takes_library:
            libraries = [each for each in handlers if each not in kernels]
            has_met_all = all(routine in entry.compared for routine in self._configs)
            handlers = libraries or (kernels if has_met_all else [])
        return next(iter(handlers), None)

    @property
    def _ffi_takes_library(self) -> bool:
        return ffi_takes_library(self._op, self._configs)

    def _weighed_again(self, entry: Entry, source: Source) -> Verdict | None:
        """Weighs times that were taken in other surroundings. With None, the entry stands."""
        handler, xla = entry.first("ffi"), entry.first("xla")
        was_tuned_here = entry.key.problem != self._problem.key or not (
            self._surroundings.has_slices or source.is_shipped
        )
        if self._demand or was_tuned_here or handler is None or xla is None:
            return None
        # An XLA that lost although it was faster was also wrong, or is only a baseline.
        is_slower = handler.microseconds > xla.microseconds
        if xla.config == DROPPED or (entry.candidates[0] is handler and is_slower):
            return None
        direct_arrays = self._restore(handler).direct_arrays
        reason = "it has none of the neighbours that made XLA the faster"
        return self._surroundings.weigh(
            Estimate(xla.microseconds, handler.microseconds, direct_arrays, reason)
        )

    def _challenger(self, entry: Entry, source: Source, winner: Candidate) -> Choice | None:
        """Takes a routine that the entry never met, if it outranks the winner and beats XLA."""
        # With on_miss="error", a user asks for stored choices alone.
        if self._options.on_miss == "error" or why_no_heuristic_holds(self._target.card):
            return None
        unmet = []
        for routine in self._configs:
            if winner.implementation == "ffi" and routine == self._op.routine_of(winner.config):
                break
            if routine not in entry.compared:
                unmet.append(routine)
        if choice := self._first_accepted(self._proposals_of_heuristic(unmet)):
            self.ignored.append(f"the entry in {source.name} is ignored, as it never timed this")
        return choice

    @staticmethod
    def _latest_verdict(key: Key, sources: list[Source]) -> _Stored | None:
        for source in sources:
            if tuned := [e for e in source.table._for_any_library(key) if e.is_compared_with_xla]:
                return _Stored(max(tuned, key=_recency), source)
        return None

    def _note_other_libraries(self, key: Key, sources: list[Source]) -> None:
        for source in sources:
            if others := [e for e in source.table._for_any_library(key) if e.key != key]:
                self.ignored.append(
                    f"the algorithm in {source.name} is ignored, as it is for "
                    f"{max(others, key=_recency).key.library} and this is {key.library}"
                )

    # These methods choose for problems that have no current verdict.

    def _untuned(self, outdated: _Stored | None, searched: Choice | None) -> Choice:
        """Chooses without a tuned entry. `searched` is what a first compile's entry gives."""
        earlier = self._best_allowed(outdated.entry) if outdated else None
        proposals: Iterable[_Proposal]
        if self._demand:
            if searched:
                return searched
            configs = [config for each in self._configs.values() for config in each]
            proposals = [(each, None) for each in ([earlier.config] if earlier else []) + configs]
        elif outdated and earlier and self._has_lasting_lead(outdated.entry):
            entry, winner = outdated.entry, Candidate("ffi", earlier.config, "")
            if choice := self._challenger(*outdated, winner):
                return choice
            reason = f"tuned with {entry.key.library}, it led XLA by {entry.lead:.2f}×"
            default = self._configs.get(self._op.routine_of(earlier.config), [])[:1]
            configs = [searched.candidate.config] if searched else [earlier.config, *default]
            later = self._proposals_of_heuristic(self._configs)
            proposals = itertools.chain(((each, reason) for each in configs), later)
        elif obstacle := why_no_heuristic_holds(self._target.card):
            return Choice(obstacle)
        else:
            proposals = self._proposals_of_heuristic(self._configs, searched)
        if choice := self._first_accepted(proposals, searched):
            return choice
        if self._failures:
            raise main_refusal(self._op, self._failures)
        unknown = self._with_obstacle(
            "no handler is known to beat XLA here", next(iter(self._configs))
        )
        return Choice(self._reason_for_xla or unknown)

    def _has_lasting_lead(self, entry: Entry) -> bool:
        is_wide = entry.candidates[0].implementation == "ffi" and (entry.lead or 0) >= _LASTING_LEAD
        return is_wide and not self._surroundings.has_slices

    def _proposals_of_heuristic(
        self, routines: Iterable[str], searched: Choice | None = None
    ) -> Iterator[_Proposal]:
        """Yields the configs that beat XLA. A later one is weighed only if earlier ones fail."""
        for routine in routines:
            configs = self._configs[routine]
            if searched and self._op.routine_of(searched.candidate.config) == routine:
                configs = [searched.candidate.config]
            for config in configs:
                if (verdict := self._verdict(config)) is None:
                    break
                if not verdict.prefers_handler:
                    self._reason_for_xla = self._with_obstacle(verdict.reason, routine)
                    break
                yield config, verdict.reason

    def _verdict(self, config: Config) -> Verdict | None:
        verdict = self._op.beats_xla(self._problem, config, self._target)
        if verdict is None or verdict.estimate is None:
            return verdict
        may_lead_narrowly = not (verdict.prefers_handler or self._surroundings.is_partitioned)
        if self._surroundings.has_slices or may_lead_narrowly:
            return self._surroundings.weigh(verdict.estimate)
        return verdict

    def _first_accepted(
        self, proposals: Iterable[_Proposal], searched: Choice | None = None
    ) -> Choice | None:
        for config, reason in proposals:
            if searched and config is searched.candidate.config:
                return searched._replace(reason=f"{reason}; {searched.reason}")
            try:
                return self._search(config, reason)
            except StaleError:
                # The config comes from an outdated entry, and a default one follows it.
                continue
            except UnsupportedError as error:
                self._failures[self._op.routine_of(config)] = error
        return None

    def _search(self, config: Config, reason: str | None) -> Choice:
        timed = self._options.on_miss == "search" and not must_choose_alike(self._options)
        candidate, microseconds, _ = self._op.search(self._problem, config, self._target, timed)
        routine = self._op.routine_of(candidate.config)
        if self._key and microseconds is not None and self._options.table is None:
            stored = StoredCandidate("ffi", microseconds, candidate.config)
            self._remember(Entry(self._key, "search", (stored,), (routine,)))
        description = self._with_obstacle(candidate.description, routine)
        return self._chosen(candidate._replace(description=description), self._demand, reason)

    def _with_obstacle(self, text: str, routine: str) -> str:
        """Adds why a routine that outranks this one cannot serve, if there is such a routine."""
        routines = routines_for(self._op, self._problem, self._options.implementation)
        causes = self._refusals | self._failures
        better = [each for each in routines[: routines.index(routine)] if each in causes]
        return f"{text}, as {causes[better[0]]}" if better else text

    def _remember(self, entry: Entry) -> None:
        # A rival that we have not found stale was written meanwhile, and others may be using it.
        replaceable = [each for each in self._stale if each.origin == "search"]
        store_at(cache_path()).put(entry, replaceable.__contains__)

    def _chosen(self, candidate: Candidate, *reasons: str | None) -> Choice:
        candidate = self._surroundings.fitted(candidate)
        described = candidate.description if candidate.run else None
        is_kernel = (
            candidate.implementation == "ffi" and self._op.routine_of(candidate.config) == KERNEL
        )
        implementation = self._options.implementation
        ffi_differs = implementation == "auto" and self._ffi_takes_library
        return Choice(
            "; ".join(filter(None, (*reasons, described))),
            candidate,
            is_kernel and (implementation == "kernel" or ffi_differs),
        )


class _Preview(_Lookup):
    def _search(self, *_: Any) -> Choice:
        return Choice("", Candidate("ffi", {}, "to be searched"))


def _describe(entry: Entry, source: Source) -> str:
    times = (
        f"{name} {stored.microseconds:.1f} µs"
        for name, stored in (("ffi", entry.first("ffi")), ("XLA", entry.first("xla")))
        if stored
    )
    verb = {"search": "searched", "import": "imported", "tune": "tuned"}[entry.origin]
    return f"{verb} ({', '.join(times)}), from {source.name}"
