"""Chooses how a problem runs: by a table, else by the operation's rule and a quick search."""

import re
import warnings
from typing import Any, NamedTuple

from jax_ltblas._choice.task import PLAIN, Candidate, StaleError, Task, key_of
from jax_ltblas._core.errors import TuningMissError, UnsupportedError
from jax_ltblas._core.listing import printable
from jax_ltblas._core.options import Options
from jax_ltblas._runtime.gpu import local_gpu
from jax_ltblas._table.entry import Entry, Key, Settings, Way
from jax_ltblas._table.sources import Source, cache_path, must_choose_alike, sources_for
from jax_ltblas._table.store import store_at

# A lead over XLA this wide comes from padding, layout or fusion, and so outlasts its algorithm.
_LASTING_LEAD = 1.2


class Choice(NamedTuple):
    reason: str
    candidate: Candidate = PLAIN


def choose(task: Task, options: Options) -> Choice:
    """Raises UnsupportedError where the handler cannot serve, and TuningMissError if asked to."""
    lookup = _Lookup(task, options, local_gpu())
    choice = lookup.choose()
    return choice._replace(reason="; ".join([choice.reason, *lookup.ignored]))


def _demand_for_handler(options: Options) -> str | None:
    if options.implementation == "ffi":
        return 'implementation="ffi" was asked for'
    if options.deterministic:
        return "deterministic=True rules out XLA, which picks its kernels by timing them"
    return None


def _chosen(candidate: Candidate, *reasons: str | None) -> Choice:
    described = candidate.description if candidate.run else None
    return Choice("; ".join(filter(None, (*reasons, described))), candidate)


def _recency(entry: Entry) -> tuple[Any, ...]:
    numbers = [(len(digits), digits) for digits in re.findall(r"\d+", entry.key.library)]
    return entry.is_compared_with_xla, numbers


def _has_lasting_verdict(entry: Entry) -> bool:
    return entry.ways[0].implementation == "xla" or (entry.lead or 0) >= _LASTING_LEAD


class _Lookup:
    def __init__(self, task: Task, options: Options, gpu: Any | None) -> None:
        self._task, self._options, self._gpu = task, options, gpu
        self._demand = _demand_for_handler(options)
        # Why entries were passed over.
        self.ignored: list[str] = []

    def choose(self) -> Choice:
        if self._gpu is None:
            return self._on_miss(None, None)
        key, sources = key_of(self._task, self._gpu), sources_for(self._options)
        outdated = None
        for source in sources:
            if (entry := source.table._get(key)) is not None:
                try:
                    return self._follow(entry, source)
                except StaleError as error:
                    self._refuse(source, error)
                    outdated = outdated or entry
        for source in sources if outdated is None else ():
            if others := source.table._for_any_library(key):
                outdated = max(others, key=_recency)
                if choice := self._follow_to_xla(outdated, source):
                    return choice
                self.ignored.append(
                    f"the algorithm in {source.name} is ignored, as it is for "
                    f"{outdated.key.library} and this is {key.library}"
                )
                break
        if self._options.on_miss == "error":
            searched = " or ".join(source.name for source in sources)
            absent = f"there is no entry in {searched} for {key.gpu} and {key.library}"
            raise TuningMissError(printable("; ".join(self.ignored) or absent))
        return self._on_miss(key, outdated)

    def _follow(self, entry: Entry, source: Source) -> Choice:
        way = entry.first("ffi") if self._demand else entry.ways[0]
        if way is None:
            raise UnsupportedError(f"{source.name} says that {entry.key.library} cannot run it")
        reason = self._demand
        if not reason and not entry.is_compared_with_xla:
            prefers_handler, reason = self._task.rule(self._gpu, way.settings)
            if not prefers_handler:
                return Choice(reason)
        candidate = self._task.restore(self._gpu, way.implementation, way.settings)
        return _chosen(candidate, reason, _describe(entry, source))

    def _follow_to_xla(self, entry: Entry, source: Source) -> Choice | None:
        """A choice of XLA names no algorithm, so it holds for any version of the library."""
        if self._demand or entry.ways[0].implementation != "xla":
            return None
        try:
            choice = self._follow(entry, source)
        except StaleError as error:
            self._refuse(source, error)
            return None
        return choice._replace(reason=f"{choice.reason}; measured with {entry.key.library}")

    def _refuse(self, source: Source, error: StaleError) -> None:
        self.ignored.append(f"the entry in {source.name} is ignored, as {error}")
        warnings.warn(printable(f"For {self._task.key}, {self.ignored[-1]}"), stacklevel=2)

    def _on_miss(self, key: Key | None, outdated: Entry | None) -> Choice:
        lasting = outdated if outdated and _has_lasting_verdict(outdated) else None
        earlier = outdated and outdated.first("ffi")
        like: Settings | None = earlier.settings if earlier else None
        reason = self._demand
        if not reason and lasting and lasting.ways[0] is earlier:
            reason = f"tuned with {lasting.key.library}, it led XLA by {lasting.lead:.2f}×"
        if not reason:
            like, (prefers_handler, reason) = None, self._task.rule(self._gpu, None)
            if not prefers_handler:
                return Choice(reason)
        timed = self._options.on_miss == "search" and not must_choose_alike(self._options)
        found = self._task.find(self._gpu, like, timed=timed, insist=bool(self._demand))
        if key and found.microseconds is not None and self._options.table is None:
            way = Way("ffi", found.microseconds, found.candidate.settings)
            carried = lasting.ways if lasting and earlier else ()
            ways = tuple(way if each is earlier else each for each in carried) or (way,)
            # Any other rival was written meanwhile, and other processes may be using it.
            store_at(cache_path()).put(Entry(key, "search", ways), lambda rival: rival == outdated)
        return _chosen(found.candidate, reason)


def _describe(entry: Entry, source: Source) -> str:
    times = (
        f"{name} {way.microseconds:.1f} µs"
        for name, way in (("ffi", entry.first("ffi")), ("XLA", entry.first("xla")))
        if way
    )
    verb = {"search": "searched", "import": "imported", "tune": "tuned"}[entry.origin]
    return f"{verb} ({', '.join(times)}), from {source.name}"
