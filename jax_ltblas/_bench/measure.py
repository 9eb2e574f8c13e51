"""Measures one row: compiles its contenders, checks their results, and then times them."""

import dataclasses
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jax_ltblas._bench import ceilings
from jax_ltblas._bench.pytorch import as_jax, pytorch_contender
from jax_ltblas._bench.row import Row
from jax_ltblas._bench.timing import time_contenders
from jax_ltblas._choice.accuracy import distance
from jax_ltblas._choice.data import OperandSet, count_bytes, operand_sets
from jax_ltblas._choice.explain import explain
from jax_ltblas._choice.timing import Contender
from jax_ltblas._core.dtypes import needs_x64
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.options import options


@dataclasses.dataclass
class Cell:
    """One contender on one row. It has a time only if its result was right."""

    microseconds: float | None = None
    ratio: float | None = None  # XLA's time over this
    ceiling_share: float | None = None
    compile_seconds: float | None = None
    distance: float | None = None  # from XLA's result, relative
    memory_bytes: int | None = None  # of the arguments, the results and XLA's scratch space
    loss: float | None = None
    wrong: bool = False
    unavailable: str | None = None


@dataclasses.dataclass
class Measurement:
    name: str
    clock: str
    default_runs_on: str
    floor_microseconds: float
    cells: dict[str, Cell]


def measure(row: Row, torch: Any | None) -> Measurement:
    with jax.enable_x64(needs_x64(row.kind.dtype)):
        sets = [row.make_operands()] if row.make_operands else operand_sets(row.operands)
        cells, contenders = _prepare(row, sets, torch)
        expected = contenders["xla"].launch(0)
        for name, contender in list(contenders.items()):
            results = contender.wait(contender.launch(0))
            results = as_jax(results) if name == "pytorch" else results
            cells[name].distance = max(errors := _distances(row, results, expected))
            cells[name].loss = float(results[0]) if row.is_training_step else None
            limits = row.tolerances or [row.kind.tolerance] * len(errors)
            cells[name].wrong = not all(map(operator.le, errors, limits))
            if cells[name].wrong and name != "xla":
                del contenders[name]
        moved = count_bytes(jax.tree.leaves([sets[0], expected])) + row.reread_bytes
        floor = ceilings.floor_seconds(row.kind, row.flops, moved)
        timings = time_contenders(contenders, len(sets), row.rounds, row.by_device)
        with options(implementation="auto"):
            runners = {entry.implementation for entry in explain(row.ours, *sets[0])}
    for name, seconds in timings.seconds.items():
        cells[name].microseconds = seconds * 1e6
        cells[name].ratio = timings.seconds["xla"] / seconds
        cells[name].ceiling_share = floor / seconds
    return Measurement(row.name, timings.clock, "+".join(sorted(runners)), floor * 1e6, cells)


def _distances(row: Row, results: Any, expected: Any) -> list[float]:
    if row.has_kinks:
        return [float(_overall_distance(*pair)) for pair in zip(results, expected, strict=True)]
    results, expected = jax.tree.leaves(results), jax.tree.leaves(expected)
    if row.is_training_step:
        return [float(_scaled_distance(*pair)) for pair in zip(results, expected, strict=True)]
    if results[0].dtype != expected[0].dtype:
        expected = [each.astype(jnp.float32) for each in expected]
    return [float(distance(results, expected))]


@jax.jit
def _overall_distance(actual: Any, expected: Any) -> jax.Array:
    """Of two pytrees, each as one vector."""
    actual, expected = (ravel_pytree(x)[0].astype(jnp.float32) for x in (actual, expected))
    relative = jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected)
    return jnp.where(jnp.isnan(relative), jnp.inf, relative)


@jax.jit
def _scaled_distance(actual: jax.Array, expected: jax.Array) -> jax.Array:
    size = jnp.sqrt(jnp.mean(jnp.square(expected.astype(jnp.float32))))
    return distance([actual / size], [expected / size])


def _prepare(
    row: Row, sets: Sequence[OperandSet], torch: Any | None
) -> tuple[dict[str, Cell], dict[str, Contender]]:
    programs = {
        "xla": (row.baseline, "xla"),
        "ffi": (row.ours, "ffi"),
        "default": (row.ours, "auto"),
    }
    cells, contenders = {}, {}
    for name, (function, implementation) in programs.items():
        if name == "ffi" and row.without_ffi:
            cells[name] = Cell(unavailable=row.without_ffi)
            continue
        try:
            contenders[name], cells[name] = _compile(function, implementation, sets)
        except UnsupportedError as error:
            cells[name] = Cell(unavailable=str(error))
    if torch is not None and row.pytorch is None:
        cells["pytorch"] = Cell(unavailable="the row is written in JAX alone")
    elif torch is not None:
        contender = pytorch_contender(torch, row, sets)
        try:
            contender.launch(0)
            contenders["pytorch"], cells["pytorch"] = contender, Cell()
        except RuntimeError as error:
            cells["pytorch"] = Cell(unavailable=str(error))
    return cells, contenders


def _compile(
    function: Callable[..., Any], implementation: Any, sets: Sequence[OperandSet]
) -> tuple[Contender, Cell]:
    start = time.perf_counter()
    with options(implementation=implementation):
        program = jax.jit(function).lower(*sets[0]).compile()
    seconds = time.perf_counter() - start
    sizes: Any = program.memory_analysis()
    memory = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return Contender.of(program, sets), Cell(compile_seconds=seconds, memory_bytes=memory)
