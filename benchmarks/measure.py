"""Measures rows of the benchmark, and merges each into a file of results as soon as it is timed.

The rows that the docs need most come first, so a run may be cut off, and go on with `--missing`.

With `--jobs`, threads compile a batch of rows side by side, and then the rows are timed one by one
while nothing else runs. They are threads because XLA's autotuner locks the GPU for each kernel that
it times, but only against its own process. Autotuners in several processes would disturb each
other, and could leave a baseline with a slower kernel.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import datetime
import itertools
import multiprocessing
import os
import pathlib
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np

from jax_ltblas._bench import HEADLINE_NAMES, report, rows_named_like, standard_rows
from jax_ltblas._bench.measure import Measurement, Programs, import_pytorch, measure
from jax_ltblas._bench.row import Row

import render
import stored

# A batch keeps its models on the card until they are timed, but draws other operands row by row.
# A run that is cut off loses the compiling of one batch.
BATCH_ROWS, BATCH_MODEL_BYTES = 20, 28 * 2**30
MOST_WORKERS = 4
# A worker that has not crashed ends with zero or one of these.
BAD_ARGUMENTS, SOME_FAILED = 2, 3

# A worker tells its supervisor that it starts "compiling" or "timing" the named rows.
Announce = Callable[[str, list[str]], None]


@dataclasses.dataclass
class Progress:
    """What a worker needs to know of the workers before it."""

    tried: set[str]
    # These rows' batch crashed in compiling, so they get no threads.
    alone: set[str] = dataclasses.field(default_factory=set)
    # A row of each of these tables crashed, so the others may too, and come last.
    suspect_tables: set[str] = dataclasses.field(default_factory=set)


def tiers(rows: list[Row], known: Collection[str], suspect_tables: set[str]) -> list[list[Row]]:
    """Groups the rows by urgency. Within a tier, the tables take turns after the unknown rows.

    The README's rows and each table's first come before the others, and single operations before
    whole models, which take long to compile.
    """
    headlines = [pattern for each in render.HEADLINES for pattern in each.patterns]
    headlines += map(re.escape, HEADLINE_NAMES)
    counts, places = collections.Counter[Any](), {}
    for row in rows:
        table, is_model = render.table_of(row.name), bool(row.make_operands or row.is_training_step)
        is_new = row.name not in known and not is_model
        is_urgent = (
            is_new
            or any(re.fullmatch(pattern, row.name) for pattern in headlines)
            or not (is_model or counts[table])
        )
        tier = table in suspect_tables, not is_urgent, is_model
        counts.update([table, (tier, table)])
        places[row.name] = tier, not is_new, counts[tier, table]
    ordered = sorted(rows, key=lambda row: places[row.name])
    return [list(tier) for _, tier in itertools.groupby(ordered, lambda row: places[row.name][0])]


def batches(rows: list[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    for row in rows:
        held = sum(each.model_bytes for each in (*batch, row))
        if batch and (len(batch) == BATCH_ROWS or held > BATCH_MODEL_BYTES):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def compile_together(rows: list[Row], jobs: int, announce: Announce) -> dict[str, Programs]:
    """Returns the programs of the rows that compiled."""
    ready = {row.name: Programs(row) for row in rows}

    def run(stage: Callable[[Programs], None], name: str) -> None:
        try:
            ready[name].run(stage)
        except Exception:
            print(f"{name} will be compiled again alone, after {traceback.format_exc()}")
            del ready[name]

    for stage in Programs.STAGES:
        announce("compiling", list(ready))
        start = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(jobs) as threads:
            for name in list(ready):
                threads.submit(run, stage, name)
        elapsed = time.perf_counter() - start
        print(f"{stage.__name__.lstrip('_')}: {len(rows)} rows in {elapsed:.0f} s", flush=True)
    return ready


def measure_batch(
    rows: list[Row], ready: dict[str, Programs], torch: Any | None, announce: Announce
) -> Iterator[Measurement]:
    """Times each row, and first compiles one that is not `ready`. It prints and skips a failure."""
    for row in rows:
        announce("timing", [row.name])
        try:
            if row.name in ready:
                measurement = ready.pop(row.name).measure(torch)
                # A compile that shared the machine says nothing of one that has it alone.
                for cell in measurement.cells.values():
                    cell.compile_seconds = None
            else:
                measurement = measure(row, torch)
        except Exception:
            print(f"{row.name} failed, with {traceback.format_exc()}", flush=True)
            # After an illegal access, CUDA fails every call. This one then ends the worker.
            np.asarray(jax.device_put(np.ones(1, np.float32)) + 1)
            continue
        yield measurement


def describe_setup(torch: Any | None) -> dict[str, str]:
    """Names the card and the versions, without the libraries' paths."""
    setup = {name: text.partition(" (/")[0] for name, text in report.describe_environment().items()}
    return setup | ({"pytorch": str(torch.__version__)} if torch else {})


def work(arguments: argparse.Namespace, progress: Progress, supervisor: Connection) -> None:
    """Measures the rows that are left, in a process of its own."""

    def announce(activity: str, names: list[str]) -> None:
        supervisor.send((activity, names))

    start, all_rows = time.perf_counter(), standard_rows()
    try:
        rows = rows_named_like(arguments.filter or [""], all_rows)
        stored.require_one_card(arguments.results, [jax.devices()[0].device_kind])
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_ARGUMENTS)
    left = {row.name: row for row in rows if row.name not in progress.tried}
    torch, order = import_pytorch(), [row.name for row in all_rows]
    origin = {"date": str(datetime.date.today()), "setup": (setup := describe_setup(torch))}
    print(report.format_environment(setup), flush=True)
    by_urgency = tiers(list(left.values()), stored.load(stored.PATH), progress.suspect_tables)
    for batch in itertools.chain(*map(batches, by_urgency)):
        together = [row for row in batch if arguments.jobs > 1 and row.name not in progress.alone]
        ready = compile_together(together, arguments.jobs, announce) if together else {}
        for measurement in measure_batch(batch, ready, torch, announce):
            stored.merge(arguments.results, [report.as_json(measurement) | origin], order)
            line = report.line(max(len(row.name) for row in batch), measurement)
            print(f"{time.perf_counter() - start:4.0f} s {line}", flush=True)
            if not measurement.is_wrong:
                del left[measurement.name]
    if left:
        print("These rows failed or were wrong:", *left, sep="\n  ")
        sys.exit(SOME_FAILED)


def run_worker(arguments: argparse.Namespace, progress: Progress) -> int | None:
    """Returns the worker's exit status, or None after a crash, which it notes in `progress`."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(arguments, progress, sender), daemon=True)
    worker.start()
    sender.close()
    activity, names = "starting", []
    try:
        while receiver.poll(arguments.patience):
            activity, names = receiver.recv()
            if activity == "timing":
                progress.tried.update(names)
    except EOFError:
        worker.join(arguments.patience)
    worker.kill()
    worker.join()
    if worker.exitcode in (0, BAD_ARGUMENTS, SOME_FAILED):
        return worker.exitcode
    print(f"The worker crashed or hung in {activity} {names}: status {worker.exitcode}", flush=True)
    if activity == "compiling":
        progress.alone.update(names)
    else:
        progress.suspect_tables.update(map(render.table_of, names))
    return None


def supervise(arguments: argparse.Namespace, done: set[str]) -> int:
    """Runs workers, each of which goes on from where the last one crashed."""
    progress = Progress(tried=done)
    for crashes in range(MOST_WORKERS):
        if (status := run_worker(arguments, progress)) is not None:
            return status or (SOME_FAILED if crashes else 0)
    return SOME_FAILED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--filter", action="append", metavar="TEXT", help="keep the rows whose name contains TEXT"
    )
    parser.add_argument("--results", type=pathlib.Path, default=stored.PATH, metavar="FILE.jsonl")
    parser.add_argument("--missing", action="store_true", help="skip the file's right results")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="threads that compile")
    parser.add_argument(
        "--patience", type=float, metavar="SECONDS", help="give up a step that takes longer"
    )
    arguments = parser.parse_args()
    # A file that cannot be read or written must fail before the GPU's time is spent.
    try:
        arguments.results.parent.mkdir(parents=True, exist_ok=True)
        arguments.results.open("a").close()
        results = stored.load(arguments.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    done = {name for name in results if arguments.missing and stored.is_right(results[name])}
    # The figures are those of a user who has tuned nothing.
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["JAX_LTBLAS_CACHE_DIR"] = empty_cache
        os.environ.pop("JAX_LTBLAS_TABLE", None)
        return supervise(arguments, done)


if __name__ == "__main__":
    sys.exit(main())
