"""Every file that a release wrote must open whole. `write.py` made them."""

import functools
import json
import pathlib
import pickle
import re

import jax
import numpy as np
import pytest
from jax import export
from released import contents

import jax_ltblas as lt
from jax_ltblas._runtime.gpu import local_gpu

from support.numbers import wide
from support.programs import abstract
from support.ways import cpu, library_calls

HERE = pathlib.Path(__file__).parent


def stored(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def device_that_wrote(path):
    """A weight in cuSPARSELt's format can be restored and read only on such a GPU."""
    if path.parent.name == "cpu":
        return cpu()
    return jax.default_device(local_gpu() or pytest.skip("JAX has no NVIDIA GPU"))


def fp8_implementation(path):
    """Release 0.1.0 put 2:4 FP8 weights in cuSPARSELt's format, which must now be asked for."""
    return "ffi" if path.parent == HERE / "0.1.0" / "gpu" else None


def assert_near(actual, expected, tolerance):
    assert np.linalg.norm(wide(actual) - expected) <= tolerance * np.linalg.norm(expected)


def assert_weights(weights, folder):
    expected = np.load(folder / "weights.npz")
    assert weights.keys() == set(expected)
    for name, weight in weights.items():
        np.testing.assert_array_equal(contents.meaning(weight), expected[name], name)
        x = contents.pattern(3, (1, *weight.shape)[-2] if len(weight.shape) > 1 else 10)
        assert_near(lt.matmul(x, weight, precision="highest"), wide(x) @ expected[name], 1e-6)


def assert_models(models, folder):
    expected = np.load(folder / "models.npz")
    assert models.keys() == set(expected)
    if folder.parent.name == "0.1.0":
        # It rounded a recipe's f32 kernel to bf16 before FP8, as Flax does for any other function.
        assert_near(models["recipe"](contents.pattern(4, 16)), expected["recipe"], 0.12)
        for layer in models["recipe"].layers:
            if hasattr(layer, "dot_general"):
                layer.dot_general = functools.partial(layer.dot_general)
    for name, model in models.items():
        assert_near(model(contents.pattern(4, 16)), expected[name], 0.03)


@stored("*/weights.pickle")
def test_pickled_weights(path):
    with device_that_wrote(path):
        assert_weights(pickle.loads(path.read_bytes()), path.parent)


@stored("*/weights.orbax")
def test_checkpointed_weights(path, checkpointer):
    with device_that_wrote(path):
        names = np.load(path.with_suffix(".npz"))
        weights = contents.weights(fp8_implementation(path))
        target = abstract({name: w for name, w in weights.items() if name in names})
        assert_weights(checkpointer.restore(path, target), path.parent)


@stored("*/models.pickle")
def test_pickled_models(path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    with device_that_wrote(path):
        assert_models(pickle.loads(path.read_bytes()), path.parent)


@stored("*/models.orbax")
def test_checkpointed_models(path, checkpointer):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with device_that_wrote(path):
        models = {
            name: contents.converted(contents.dense_model(1), name, fp8_implementation(path))
            for name in contents.CONVERSIONS
        }
        target = abstract({name: nnx.state(model) for name, model in models.items()})
        for name, state in checkpointer.restore(path, target).items():
            nnx.update(models[name], state)
        assert_models(models, path.parent)


@stored("gpu/weights.pickle")
def test_a_gpus_weights_open_anywhere(path):
    with cpu():
        weights, expected = pickle.loads(path.read_bytes()), np.load(path.with_suffix(".npz"))
    assert {k: w.shape for k, w in weights.items()} == {k: w.shape for k, w in expected.items()}
    assert "cuSPARSELt" in repr(weights["sparse bfloat16"])


def exports_in(path):
    written_by = tuple(map(int, re.findall(r"\d+", path.stem)))
    if written_by > jax.__version_info__:
        pytest.skip("JAX cannot read a newer version's exports")
    exports = pickle.loads(path.read_bytes()).items()
    return {name: (export.deserialize(bytearray(data)), *rest) for name, (data, *rest) in exports}


def assert_exports_run(path):
    for program, arguments, expected in exports_in(path).values():
        results = jax.tree.leaves(program.call(*arguments))
        for actual, each in zip(results, expected, strict=True):
            assert_near(actual, each, 0.02)


@stored("*/exports_auto_*")
def test_portable_exports_run(path):
    assert_exports_run(path)


@stored("*/exports_ffi_*")
def test_exports_name_targets_that_exist(path):
    from _jax_ltblas import handlers

    text = "".join(program.mlir_module() for program, *_ in exports_in(path).values())
    targets = set(re.findall(r"custom_call @(ltblas_\w+)", text))
    assert "ltblas_matmul" in targets
    assert targets <= handlers().keys()


@pytest.mark.gpu
@stored("*/exports_ffi_*")
def test_exports_run_on_the_handlers(path):
    contents.sparse_weights()  # This loads cuSPARSELt, as a program that has such weights does.
    before = library_calls()
    assert_exports_run(path)
    assert library_calls() - before >= len(exports_in(path))


@stored("gpu/table.json")
def test_a_table_keeps_every_entry(path, tmp_path):
    lt.tuning.Table.load(path).save(tmp_path / "again.json")
    entries, again = (json.loads(p.read_text())["entries"] for p in (path, tmp_path / "again.json"))
    # A later format may add fields.
    assert all(old.items() <= new.items() for old, new in zip(entries, again, strict=True))
    products = ("matmul", "scaled_matmul", "sparse_matmul")
    operations = (*products, "quantize", "batch_norm", "inverse", "geam")
    assert {entry["operation"] for entry in entries} == set(operations)


@pytest.mark.gpu
@stored("gpu/table.json")
def test_a_table_still_decides_its_problems(path):
    is_for_this_card = local_gpu().device_kind in path.read_text()
    programs = contents.programs() | contents.sparse_programs(fp8_implementation(path))
    for f, *arguments in map(programs.get, contents.TUNED):
        # Otherwise a routine that is newer than an entry may take its problem.
        with lt.options(table=path, on_miss="error"):
            reasons = [entry.reason for entry in lt.explain(f, *arguments)]
        assert reasons
        assert all(("tuned (" in each) == is_for_this_card for each in reasons), reasons
