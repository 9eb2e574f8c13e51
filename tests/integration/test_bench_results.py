"""The stored results, the command that measures them, and the docs that are made from them."""

import argparse
import dataclasses
import importlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import threading
import time
import xml.etree.ElementTree as ET

import jax
import pytest

from jax_ltblas._bench import standard_rows
from jax_ltblas._bench.measure import Programs
from jax_ltblas._bench.products import Shape, product_row

from support.processes import TESTS, run

ROOT = TESTS.parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def results(script):
    stored = script("stored")
    return list(stored.load(stored.PATH).values())


@pytest.fixture(scope="module")
def rows():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    return standard_rows()


def result_of(name, ratio=2.0, card="a card", wrong=False):
    default = {"microseconds": 10 / ratio, "ratio": ratio, "wrong": wrong}
    cells = {"xla": {"microseconds": 10}, "default": default}
    return {"name": name, "cells": cells, "setup": {"device": card}}


def write(path, *results):
    path.write_text("".join(json.dumps(result) + "\n" for result in results))
    return path


def test_the_stored_results_are_right_ones_of_standard_rows_from_an_h100(results, rows, script):
    names = [result["name"] for result in results]
    assert names == [row.name for row in rows if row.name in names]
    assert all(map(script("compare").is_timed, results))
    assert all("H100" in result["setup"]["device"] for result in results)


def test_the_docs_are_in_step_with_the_results(results, script, tmp_path):
    render = script("render")
    for page in render.PAGES:
        text = (ROOT / page).read_text("utf-8")
        assert render.regenerated(text, results) == text, "run benchmarks/render.py"

    # The drawing differs between versions of Matplotlib, but its names and figures do not.
    def texts_in(svg):
        return sorted("".join(node.itertext()) for node in ET.parse(svg).findall(".//{*}text"))

    render.draw_chart(results, tmp_path / "chart.svg")
    assert texts_in(ROOT / render.CHART) == texts_in(tmp_path / "chart.svg")


def test_every_row_is_in_one_table_and_every_headline_has_rows(rows, script):
    render = script("render")
    assert {render.table_of(row.name) for row in rows} == set(render.TABLES)
    marked = re.findall(r"<!-- generated: (\w+)", (ROOT / "docs/performance.md").read_text("utf-8"))
    assert sorted(marked) == sorted([*render.TABLES, "setup"])
    for pattern in itertools.chain(*(each.patterns for each in render.HEADLINES)):
        assert any(re.fullmatch(pattern, row.name) for row in rows), pattern


def test_what_has_no_result_is_left_out_of_the_docs(script):
    render = script("render")
    results = list(map(result_of, ["2:4 bf16 8192x14336x4096", "f16 8x1024x500000"]))
    results.append(result_of("inverse f32 64 of 4x4"))
    (line,) = render.headlines_text(results).splitlines()[2:]
    assert "| 2.00× over a dense bf16 product |" in line
    table = render.table_text("inverse", results)
    assert table.splitlines()[2:] == ["| inverse f32 64 of 4×4 | 10 | 5 (2.00×) |  |"]
    assert "|" not in render.table_text("cholesky", results)


def test_comparing_stores_only_right_results_of_the_same_card(
    script, tmp_path, monkeypatch, capsys
):
    stored, compare = script("stored"), script("compare")
    monkeypatch.setattr(compare, "standard_rows", list)
    monkeypatch.setattr(stored, "PATH", write(tmp_path / "old", *map(result_of, "abc")))
    new = result_of("a", 2.02), result_of("b", 3), result_of("c", wrong=True), result_of("d")
    assert compare.main([str(write(tmp_path / "new", *new)), "--store"]) == 1
    assert "1 of 2 speed-ups are within 5%" in capsys.readouterr().out
    assert list(stored.load(stored.PATH).values()) == [*new[:2], result_of("c"), new[3]]
    for bad, cause in (result_of("a", card="another"), "cannot mix"), ({"name": "a"}, "line 1"):
        with pytest.raises(SystemExit, match="2"):
            compare.main([str(write(tmp_path / "new", bad)), "--store"])
        assert cause in capsys.readouterr().err


@pytest.mark.full
def test_missing_rows_are_measured_and_the_others_are_kept(script, tmp_path):
    kept = [result_of(name, card="cpu") for name in ("inverse f32 1 of 64x64", "a row of old")]
    path = write(tmp_path / "results.jsonl", *kept)
    rows = "--filter", "f32 1 of 4×4", "--filter", "f32 1 of 64×64", "--missing"
    command = sys.executable, ROOT / "benchmarks/measure.py", "--results", path, "--jobs", 2
    run(*command, *rows, JAX_PLATFORMS="cpu")
    result, *others = script("stored").load(path).values()
    assert others == kept
    assert result["setup"]["jax"] == jax.__version__
    assert result["cells"]["default"]["compile_seconds"] is None
    assert re.search(r"f32 1 of 4×4 \|.*\d×\)", script("render").table_text("inverse", [result]))


def test_a_worker_stores_the_rows_that_were_not_tried(script, tmp_path, monkeypatch, brief_timing):
    measure, rows = script("measure"), [product_row("f32", Shape(m, 8, 8)) for m in (4, 8)]
    monkeypatch.setattr(measure, "standard_rows", lambda: rows)
    monkeypatch.setattr(measure, "import_pytorch", lambda: None)
    arguments = argparse.Namespace(filter=None, jobs=2, results=write(tmp_path / "results"))
    receiver, sender = multiprocessing.Pipe(duplex=False)
    measure.work(arguments, measure.Progress(tried={rows[0].name}), sender)
    assert receiver.recv() == ("compiling", [rows[1].name])
    (result,) = script("stored").load(arguments.results).values()
    table = script("render").table_text("products", [result])
    assert re.search(r"^\| f32 8×8×8 \|.*\d×\)", table, re.M)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_worker_goes_on_after_a_hang_or_a_crash(script, monkeypatch):
    measure, name, fork = script("measure"), "gemv f32", multiprocessing.get_context("fork")

    def work(_, progress, supervisor):
        if not progress.alone:
            supervisor.send(("compiling", [name]))
            time.sleep(60)
        if not progress.tried:
            supervisor.send(("timing", [name]))
            os._exit(1)
        os._exit(0)

    # Forked workers import nothing, and these do not use JAX.
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: fork)
    monkeypatch.setattr(measure, "work", work)
    progress = measure.Progress(tried=set())
    statuses = [
        measure.run_worker(argparse.Namespace(patience=seconds), progress)
        for seconds in (2, 60, 60)
    ]
    assert statuses == [None, None, 0]
    assert progress == measure.Progress({name}, {name}, {"blas"})


def test_stages_stay_apart_and_a_failure_stops_no_other_row(
    script, monkeypatch, capsys, brief_timing
):
    row = product_row("f32", Shape(8, 8, 8))

    def fails_in_threads(a, b):
        assert threading.current_thread() is threading.main_thread()
        return row.ours(a, b)

    rows = [
        dataclasses.replace(row, name="broken", ours=lambda a, b: 1 / 0),
        dataclasses.replace(row, name="retried", ours=fails_in_threads),
        row,
    ]
    stages, run_stage, measure = [], Programs.run, script("measure")

    def logged(programs, stage):
        try:
            run_stage(programs, stage)
        finally:
            stages.append(Programs.STAGES.index(stage))

    monkeypatch.setattr(Programs, "run", logged)
    ready = measure.compile_together(rows, 3, lambda *_: None)
    assert stages == [0, 0, 0, 1, 1, 1, 2, 3]
    measured = measure.measure_batch(rows, ready, None, lambda *_: None)
    assert [each.name for each in measured] == ["retried", row.name]
    assert "broken failed" in capsys.readouterr().out


def test_new_rows_come_first_and_models_after_one_row_of_each_other_table(rows, script):
    measure, table_of = script("measure"), script("render").table_of
    known = {row.name for row in rows} - {"inverse f64 2048 of 64x64"}
    tiers = [[row.name for row in tier] for tier in measure.tiers(rows, known, {"sparse"})]
    assert sorted(itertools.chain(*tiers)) == sorted(row.name for row in rows)
    assert tiers[0][0] == "inverse f64 2048 of 64x64"
    tables = [set(map(table_of, tier)) for tier in tiers]
    assert tables[1] == {"fused", "gpt2", "models", "scanned"}
    assert tables[-1] == set(map(table_of, known)) - tables[0] - tables[1] == {"sparse"}


def test_a_batch_s_models_fit_on_the_card(script):
    measure = script("measure")
    small = product_row("f32", Shape(8, 8, 8))
    large = dataclasses.replace(small, model_bytes=measure.BATCH_MODEL_BYTES // 2)
    batches = measure.batches([small] * (measure.BATCH_ROWS + 1) + [large] * 3)
    assert list(map(len, batches)) == [measure.BATCH_ROWS, 3, 1]
