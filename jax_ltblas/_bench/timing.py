"""Times contenders side by side: interleaved, in shuffled rounds, on rotating operands."""

import itertools
import pathlib
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

_ROUNDS = 7
_ROUND_SECONDS = 0.02
_MIN_CALLS, _MAX_CALLS = 3, 100
# Below this, a wall clock measures how fast the host can launch.
_WALL_CLOCK_FLOOR_SECONDS = 200e-6
_SPAN_PREFIX = "jax_ltblas.bench "


class Contender(NamedTuple):
    # Starts one call on the operand set of this index.
    launch: Callable[[int], Any]
    wait: Callable[[Any], Any]


class Timings(NamedTuple):
    seconds: dict[str, float]  # a call, as the median over rounds
    clock: str


def time_contenders(contenders: Mapping[str, Contender], set_count: int) -> Timings:
    indices = itertools.cycle(range(set_count))
    quickest = min(_run(contender, indices, _MIN_CALLS) for contender in contenders.values())
    calls = min(max(round(_ROUND_SECONDS / quickest), _MIN_CALLS), _MAX_CALLS)
    shuffler = random.Random(0)
    turns = [
        name for _ in range(_ROUNDS) for name in shuffler.sample(list(contenders), len(contenders))
    ]

    def medians(samples: list[float]) -> dict[str, float]:
        by_turn = list(zip(turns, samples, strict=True))
        return {name: statistics.median(s for n, s in by_turn if n == name) for name in contenders}

    wall = medians([_run(contenders[name], indices, calls) for name in turns])
    if jax.default_backend() != "gpu" or min(wall.values()) >= _WALL_CLOCK_FLOOR_SECONDS:
        return Timings(wall, "wall")
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=_light_profile()):
            for turn, name in enumerate(turns):
                with jax.profiler.TraceAnnotation(f"{_SPAN_PREFIX}{turn}"):
                    _run(contenders[name], indices, calls)
                # So that a small skew between the two clocks cannot move a kernel to another turn.
                time.sleep(1e-3)
        busy = _busy_seconds_by_turn(next(pathlib.Path(folder).rglob("*.xplane.pb")))
    if not all(busy):  # CUPTI is missing, or another tool holds it.
        return Timings(wall, "wall")
    return Timings(medians([seconds / calls for seconds in busy]), "device")


def _run(contender: Contender, indices: Iterator[int], calls: int) -> float:
    start = time.perf_counter()
    for index in itertools.islice(indices, calls):
        result = contender.launch(index)
    contender.wait(result)
    return (time.perf_counter() - start) / calls


def _light_profile() -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 1
    return options


def _busy_seconds_by_turn(profile: pathlib.Path) -> list[float]:
    spans, work = [], []
    for plane in jax.profiler.ProfileData.from_file(str(profile)).planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                work += [(event.start_ns, event.end_ns) for event in line.events]
            else:
                spans += [
                    (e.start_ns, e.end_ns) for e in line.events if e.name.startswith(_SPAN_PREFIX)
                ]
    margin = 400e3
    return [
        covered_length([w for w in work if start - margin <= w[0] < end + margin]) * 1e-9
        for start, end in sorted(spans)
    ]


def covered_length(intervals: list[tuple[float, float]]) -> float:
    """The length of their union: kernels can overlap."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
