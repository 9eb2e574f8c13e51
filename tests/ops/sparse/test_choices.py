"""cuSPARSELt's configs: search, tuning and import. Its handlers' checks are here too."""

import contextlib
import json
import sys

import jax
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._autotune.candidates import REFERENCE, Measurement, StaleError
from jax_ltblas._autotune.measuring import Measurements
from jax_ltblas._autotune.samples import distance, drawn_sets
from jax_ltblas._cli.main import main
from jax_ltblas._ops.sparse import cusparselt, storage
from jax_ltblas._ops.sparse.cusparselt import Algorithm, SparseCall, Weights, call_sparse
from jax_ltblas._runtime import libraries
from jax_ltblas._runtime.extension import statistics
from jax_ltblas.tuning import Table
from jax_ltblas.tuning._results import judge

from support.numbers import assert_close, small_integers, wide
from support.quantized import E4M3, E5M2, INT8
from support.replay import replaying
from support.sparse import every_weight_type, meaning, tokens, weight
from support.tuning import on_samples, only_problem, restored, samples_of
from support.ways import library_calls, running

LAYERS = {
    "float16 -> float16; b=1 m=40 n=72 k=100; bias, relu": ("float16", None),
    "bfloat16 -> bfloat16; b=1 m=40 n=72 k=100; bias, relu": ("bfloat16", None),
    "int8 -> bfloat16; b=1 m=40 n=72 k=100; scales, bias, relu": (INT8, (None, None)),
    "float8_e4m3fn -> bfloat16; b=1 m=40 n=72 k=100; token scales, bias, relu": (E4M3, (1, None)),
}
every_layer = pytest.mark.parametrize("key", LAYERS, ids=lambda key: key.split()[0])


def layer(x, w, bias):
    return lt.linear(x, w, bias, activation="relu")


def operands(key):
    dtype, block = LAYERS[key]
    return (
        tokens((40, 100), dtype, block),
        lt.sparsify(weight((100, 72), dtype), implementation="ffi"),
        small_integers((72,)),
    )


def problem_of(key):
    return only_problem(layer, *operands(key))


@every_layer
def test_keys_and_the_tuner_s_reference(key):
    with replaying():
        found = problem_of(key)
        samples = samples_of(found)
        drawn = next(drawn_sets(samples.operands))
        run = on_samples(found, {"configuration": 0, "padded": {"m": 128}})
        results = [list(jax.jit(each)(*drawn)) for each in (run, samples.reference)]
    # Stored tables depend on these.
    assert (found.op.name, found.problem.key) == ("sparse_matmul", key)
    assert distance(*results) <= samples.tolerance
    assert 0.2 < wide(results[0][0]).std() < 5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"configuration": "1"},
        {"configuration": -1},
        {"configuration": 1, "padded": {"m": 2**30}},
    ],
    ids=str,
)
def test_settings_that_do_not_fit_are_refused(settings):
    with replaying(), pytest.raises(StaleError, match="name no way"):
        restored(problem_of(next(iter(LAYERS))), settings)


@pytest.mark.parametrize(
    ("dense", "verdict"), [(30.0, "pays, at 1.50×"), (10.0, "does not pay, at 0.50×")]
)
def test_a_verdict_on_sparsity_leaves_the_weight_on_the_library(dense, verdict):
    with replaying():
        found = problem_of(next(iter(LAYERS)))
        candidate = restored(found, {"configuration": 3})
    outcome, ways = judge(
        found, Measurements([Measurement(REFERENCE, dense), Measurement(candidate, 20.0)], True)
    )
    assert f"sparsity {verdict}" in outcome.reason
    assert (outcome.implementation, outcome.speedup) == ("ffi", dense / 20)
    assert [way.implementation for way in ways] == ["ffi", "xla"]


@pytest.mark.gpu
def test_a_first_compile_searches_once_and_the_table_keeps_it(cache):
    x, sparse = tokens((56, 416)), lt.sparsify(weight((416, 208)))
    before = statistics()["searches"]
    with lt.options(on_miss="heuristic"):
        assert "default configuration" in lt.explain(lt.matmul, x, sparse)[0].reason
    assert statistics()["searches"] == before
    assert "the fastest of" in lt.explain(lt.matmul, x, sparse)[0].reason
    (entry,) = Table.load(cache)._listed()
    assert (entry.origin, entry.key.library.split()[0]) == ("search", "cuSPARSELt")
    with lt.options(on_miss="error"):
        assert "searched" in lt.explain(lt.matmul, x, sparse)[0].reason
        assert_close(lt.matmul(x, sparse), meaning(x) @ meaning(sparse))


@pytest.mark.gpu
@every_layer
def test_tuning_compares_with_dense(key):
    x, w, bias = arguments = operands(key)
    (outcome,) = lt.tune(layer, *arguments, budget=0.5)
    assert (outcome.implementation, "on the dense weight" in outcome.reason) == ("ffi", True), (
        outcome
    )
    assert not [each.dropped for each in outcome.candidates if each.dropped]
    with running("ffi"), lt.options(on_miss="error"):
        assert_close(layer(*arguments), np.maximum(meaning(x) @ meaning(w) + bias, 0))


@pytest.mark.gpu
@every_layer
def test_every_configuration_is_right(key):
    samples = samples_of(found := problem_of(key))
    drawn = next(drawn_sets(samples.operands))
    runs = []
    for configuration in range(100):
        with contextlib.suppress(StaleError):
            runs.append(on_samples(found, {"configuration": configuration}))
    expected = list(jax.jit(samples.reference)(*drawn))
    results = jax.jit(lambda *arrays: [run(*arrays) for run in runs])(*drawn)
    assert len(results) > 5
    assert max(distance(list(each), expected) for each in results) <= samples.tolerance


@pytest.mark.gpu
def test_rows_of_spgemm_config_are_honoured_where_valid(tmp_path, capsys):
    rows = [
        "1 1 1 1 1 ### 1 256 48 512 1 0.1",
        "1 1 1 1 1 ### 1 256 48 512 2 0.1",
        "1 1 1 1 1 ### 1 128 48 512 40 0.1",
        "1 1 1 1 3 ### 2 64 48 512 -1 0.1",
    ]
    (file := tmp_path / "spgemm_config.in").write_text("\n".join(rows))
    assert main(["table", "import", str(file), "--budget", "0.3", "--json"]) == 0
    expected = [
        ("skipped", "line 2 has the same problem, and comes last"),
        ("imported", "is accurate here"),
        ("tuned afresh", "40 is refused"),
        ("tuned afresh", "dense was faster"),
    ]
    for row, (status, why) in zip(json.loads(capsys.readouterr().out), expected, strict=True):
        assert (row["status"], why in row["reason"]) == (status, True), row
    arguments = tokens((48, 512), "float16"), lt.sparsify(weight((512, 256), "float16"))
    reason = lt.explain(lt.matmul, *arguments)[0].reason
    assert "imported" in reason
    assert reason.endswith("configuration 2")


@pytest.mark.gpu
def test_without_cusparselt_the_results_are_the_same(monkeypatch):
    def unavailable(_):
        raise lt.UnsupportedError("cuSPARSELt is unavailable")

    x, w = tokens((8, 32)), weight((32, 16))
    expected = lt.matmul(x, lt.sparsify(w, implementation="ffi"))
    monkeypatch.setattr(storage, "load_cusparselt", unavailable)
    sparse = lt.sparsify(w)
    assert "portable" in repr(sparse)
    np.testing.assert_array_equal(wide(lt.matmul(x, sparse)), wide(expected))
    with pytest.raises(lt.UnsupportedError, match="cuSPARSELt is unavailable"):
        lt.sparsify(w, implementation="ffi")


@pytest.mark.parametrize(("cuda", "expected"), [(13, "cu13-0.8.0"), (12, "cu12-0.10.0")])
def test_the_wheel_matches_cuda_and_the_proven_version_goes_first(
    tmp_path, monkeypatch, cuda, expected
):
    for wheel in ("cu13-0.8.0", "cu12-0.10.0", "cu13-0.10.0"):
        build, version = wheel.split("-")
        (folder := tmp_path / wheel / f"nvidia_cusparselt_{wheel}.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-cusparselt-{build}\nVersion: {version}\n")
        (folder / "RECORD").write_text("libcusparseLt.so.0,,\n")
        (folder.parent / "libcusparseLt.so.0").touch()
        monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(sys, "path", sys.path[:3])
    monkeypatch.setattr(libraries, "_load", lambda name, load, files: files)
    first, *_ = libraries.load_cusparselt.__wrapped__(cuda)
    assert first == str(tmp_path / expected / "libcusparseLt.so.0")


@pytest.mark.gpu
@every_weight_type
def test_another_version_serves_only_if_its_results_are_right(monkeypatch, dtype):
    monkeypatch.setattr(cusparselt, "PROVEN_CUSPARSELT", "0.0")
    w, before = weight((64, 32), dtype), library_calls()
    cusparselt._first_fault.cache_clear()
    # By default, FP8 is portable.
    implementation = "ffi" if dtype in (E4M3, E5M2) else "auto"
    assert "cuSPARSELt" in repr(lt.sparsify(w, implementation=implementation))
    assert library_calls() >= before + 6

    right = cusparselt.call_sparse
    monkeypatch.setattr(cusparselt, "call_sparse", lambda *given: right(*given)[:, ::-1])
    cusparselt._first_fault.cache_clear()
    assert "portable" in repr(lt.sparsify(w))
    with pytest.raises(lt.UnsupportedError, match=r"fails a check.*a wrong result"):
        lt.sparsify(w, implementation="ffi")
    cusparselt._first_fault.cache_clear()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_changes", "changes", "message"),
    [
        ({"architecture": 80}, {}, "in the format of cuSPARSELt .* on sm_80"),
        ({"depth": 32}, {}, "a compressed weight has"),
        ({"batch": 2}, {}, "x has 1024 elements but needs 2048"),
        ({}, {"has_bias": True}, "the operand bias is missing"),
        ({}, {"tokens": 9}, "CUSPARSE_STATUS_NOT_SUPPORTED"),
    ],
)
def test_a_bad_call_raises_and_the_process_goes_on(weight_changes, changes, message):
    x, w = tokens((16, 64)), weight((64, 64))
    sparse = lt.sparsify(w, implementation="ffi")
    weights = Weights.of(sparse._storage, 1, sparse._storage.compression.tag)

    def multiply(call):
        f = jax.jit(lambda *arrays: call_sparse(call, Algorithm(None, 2**25), arrays))
        return jax.device_get(f(x, sparse._leaves[0]))

    with pytest.raises(Exception, match=f"ltblas_sparse_matmul: .*{message}"):
        multiply(SparseCall(weights._replace(**weight_changes), 16, "bfloat16")._replace(**changes))
    assert_close(multiply(SparseCall(weights, 16, "bfloat16"))[0], wide(x) @ wide(w))
