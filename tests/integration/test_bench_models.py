"""The benchmark's Flax models and their parts at small sizes, and its chart."""

import dataclasses
import functools
import importlib
import xml.etree.ElementTree as ET

import jax
import numpy as np
import pytest

from jax_ltblas._autotune.samples import distance, drawn_sets
from jax_ltblas._bench import HEADLINE_NAMES, report, standard_rows, weights
from jax_ltblas._bench.linear_algebra import cholesky_row
from jax_ltblas._bench.measure import measure
from jax_ltblas._bench.products import Shape, product_row
from jax_ltblas._bench.quantized import activation_row
from jax_ltblas._cli.main import main

from support.ways import cpu


@pytest.fixture(autouse=True)
def quickly_on_a_cpu(monkeypatch, brief_timing):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with cpu():
        yield


@pytest.fixture
def nnx():
    # Flax relies on private names, so a new JAX can break it until its own next release.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def resnet(nnx):
    return importlib.import_module("jax_ltblas._bench.resnet")


@pytest.fixture
def llama(nnx):
    return importlib.import_module("jax_ltblas._bench.llama")


@pytest.mark.full
def test_resnet_takes_the_same_step_on_both_kinds_of_layers(resnet):
    cells = measure(resnet.resnet_row(resnet.ResNetSize((1,), 8, 8, 32)), None).cells
    assert not cells["default"].wrong
    assert cells["default"].loss == pytest.approx(cells["xla"].loss, rel=1e-3)
    assert cells["xla"].loss == pytest.approx(np.log(1000), rel=0.05)


@pytest.mark.parametrize("spoilt", range(5))
def test_each_of_resnet_s_results_is_checked(spoilt, resnet):
    row = resnet.resnet_row(resnet.ResNetSize())
    errors = [0.1 if index == spoilt < 3 else index == spoilt for index in range(5)]
    faulty = dataclasses.replace(
        row,
        make_operands=lambda: (np.ones((), np.float32),),
        baseline=lambda x: [x] * 5,
        ours=lambda x: [x * (1 - error) for error in errors],
    )
    assert measure(faulty, None).cells["default"].wrong


def test_the_full_models_have_their_published_sizes(nnx, resnet, llama):
    def parameters(make):
        state = nnx.state(nnx.eval_shape(make), nnx.Param)
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    assert parameters(lambda: resnet.ResNet(resnet.ResNetSize(), True)) == 25_557_032
    assert parameters(lambda: llama.DecoderLayer(llama.LlamaSize())) == 218_112_000


@pytest.mark.full
@pytest.mark.parametrize("index", [0, 1], ids=["training", "sparse"])
def test_llama_in_8_bits_stays_near_bf16(index, llama):
    row = llama.llama_rows(llama.LlamaSize(128, 256, 4, 2, 2, 32))[index]
    cell = measure(dataclasses.replace(row, rounds=1), None).cells["default"]
    assert 0.01 < cell.distance < row.kind.tolerance


def test_a_scanned_row_s_candidates_give_results_of_one_shape(llama):
    row = llama.scanned_row(llama.of_width(128, 4), 2)
    operands = jax.eval_shape(row.make_operands)
    assert jax.eval_shape(row.ours, *operands).shape == (1, 4, 128)
    assert jax.eval_shape(row.baseline, *operands).shape == (1, 4, 128)


@pytest.mark.full
@pytest.mark.parametrize("form", [{}, {"in_fp8": True}, {"trains": True}], ids=str)
def test_scanned_layers_agree_with_flax_s(form, llama):
    row = llama.scanned_row(llama.of_width(128, 4), 3, **form)
    assert (
        measure(dataclasses.replace(row, rounds=1), None).cells["default"].distance
        < row.kind.tolerance
    )


@pytest.mark.parametrize("after_norm", [pytest.param(False, marks=pytest.mark.full), True])
def test_activations_quantise_as_in_plain_jnp(after_norm):
    row = dataclasses.replace(activation_row(256, 512, after_norm), rounds=1)
    assert measure(row, None).cells["default"].distance < row.kind.tolerance


def test_cholesky_s_matrices_are_hermitian_and_positive_definite():
    (matrices,) = next(drawn_sets(cholesky_row("c64", 3, 2**14).operands))
    np.testing.assert_allclose(matrices, np.conj(matrices).mT, atol=1e-6)
    assert np.linalg.eigvalsh(matrices).min() > 0.25


def test_the_chart_s_rows_exist(nnx):
    assert set(HEADLINE_NAMES) <= {row.name for row in standard_rows()}


def texts_in(svg):
    return ["".join(node.itertext()).strip() for node in ET.parse(svg).findall(".//{*}text")]


def test_the_chart_has_a_bar_for_each_timed_row(tmp_path):
    speed_ups = [("$x$ <b>", 47.0), ("loss", 0.89), ("wrong", None)]
    report.draw(speed_ups, "a card", tmp_path / "chart.svg")
    texts = texts_in(tmp_path / "chart.svg")
    assert {"$x$ <b>", "47.0×", "loss", "0.89×"} <= set(texts)
    assert "wrong" not in texts


def test_bench_plots_the_rows_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,16,32\n")
    assert main(["bench", "--shapes", "shapes.csv", "--plot"]) == 0
    assert "bf16 8x16x32" in texts_in("speed.svg")


def test_with_no_gpu_bench_says_that_its_own_rows_are_slow(monkeypatch, capsys):
    row = product_row("bf16", Shape(8, 8, 8))
    monkeypatch.setattr("jax_ltblas._cli.bench.standard_rows", lambda: [row])
    monkeypatch.setattr("jax_ltblas._cli.bench.import_pytorch", lambda: None)
    monkeypatch.setattr("jax_ltblas._cli.bench.local_gpu", lambda: None)
    assert main(["bench"]) == 0
    assert "With no GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "message"), [("chart.txt", "must end in"), ("absent/chart.png", "cannot be written")]
)
def test_a_bad_chart_file_is_refused_before_measuring(name, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--plot", str(tmp_path / name)])
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(weights.weight_row, "uint4", 3, 16, 256),
        functools.partial(weights.weight_row, "nvfp4", 3, 16, 256),
        functools.partial(weights.experts_row, "mxfp4", 16, 8, 64, 4),
        functools.partial(weights.decoding_row, weights.Decoder(2, 32, 64, 2, 8, 4), True),
    ],
    ids=["uint4", "nvfp4", "experts", "decoding"],
)
def test_weight_rows_agree_with_their_bf16_baselines(make):
    row = make()
    operands = row.make_operands() if row.make_operands else next(drawn_sets(row.operands))
    ours, baseline = (jax.tree.leaves(jax.jit(f)(*operands)) for f in (row.ours, row.baseline))
    assert 0.1 < baseline[0].astype("float32").std() < 10
    assert distance(ours, baseline) < row.kind.tolerance
