"""Our GEMM on 8-bit operands: dense, ragged and 2:4 sparse."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._autotune.candidates import KERNEL
from jax_ltblas._autotune.samples import distance, drawn_sets
from jax_ltblas.tuning._results import find_problems

from support.fused import run, ways
from support.meshes import as_on_cuda
from support.numbers import ACTIVATIONS, assert_close, normal, wide
from support.programs import lower_for_cuda, shaped
from support.quantized import (
    ALONG_COLUMN,
    ALONG_ROW,
    COLUMN,
    E4M3,
    E5M2,
    INT8,
    ROW,
    SQUARE,
    TENSOR,
    dequantized,
    exact,
    uneven,
)
from support.ragged import exact_rows, routed_sizes
from support.ways import running

FORMATS = {
    "rows": (E4M3, E4M3, ROW, COLUMN),
    "tensors": (E5M2, E5M2, TENSOR, TENSOR),
    "blocks": (E4M3, E4M3, ALONG_ROW, SQUARE),
    "vectors": (E4M3, E5M2, ALONG_ROW, ALONG_COLUMN),
    "blocks by columns": (E5M2, E4M3, (64, 256), COLUMN),
    "rows by blocks": (E4M3, E4M3, ROW, SQUARE),
    "int8": (INT8, INT8, ROW, COLUMN),
}
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


def operands(form, x_shape, w_shape):
    return exact(x_shape, form[0], form[2]), exact(w_shape, form[1], form[3], -2, seed=1)


@pytest.mark.each_value
@ways
@every_format
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [((), 700, 904, 1040), ((2,), 130, 77, 200), ((), 3, 200, 16)]
)
def test_dense_products_of_small_integers_are_exact(batch, m, n, k, form, way):
    x, w = operands(form, (*batch, m, k), (*batch, k, n))
    y = run(way, "ltblas_gemm", lambda *xs: lt.matmul(*xs, preferred_element_type="float32"), x, w)
    np.testing.assert_array_equal(y, dequantized(x) @ dequantized(w))


@pytest.mark.each_value
@ways
@pytest.mark.parametrize("form", ["int8", "rows", "blocks"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_the_bias_and_the_activation_are_the_epilogue(activation, form, way):
    (x, w), bias = operands(FORMATS[form], (300, 144), (144, 520)), normal((520,), "bfloat16")
    y = run(way, "ltblas_gemm", lambda *xs: lt.linear(*xs, activation=activation), x, w, bias)
    assert_close(y, ACTIVATIONS[activation](dequantized(x) @ dequantized(w) + wide(bias)))


def test_a_large_int8_product_writes_no_32_bit_result():
    def f(a, b, a_scale, b_scale, bias):
        w = lt.Quantized(b, b_scale, ROW).mT
        return lt.linear(lt.Quantized(a, a_scale, ROW), w, bias, activation="gelu")

    arrays = [shaped(n, 768, dtype=INT8) for n in (8192, 3072)]
    arrays += [*(shaped(n, 1, dtype="float32") for n in (8192, 3072)), shaped(3072)]
    text = lower_for_cuda(f, *arrays, implementation="auto").text
    assert "ltblas_gemm" in text
    assert "3072xi32>" not in text
    assert "8192x3072xf32>" not in text


@pytest.mark.each_value
@ways
@every_format
@pytest.mark.parametrize("offset", [None, 2])
def test_ragged_products_of_small_integers_are_exact(offset, form, way):
    x, w = operands(form, (900, 400), (5, 400, 328))
    sizes = routed_sizes(850, 5 if offset is None else 9)

    def f(x, w, sizes):
        return lt.ragged_dot(x, w, sizes, preferred_element_type="float32", group_offset=offset)

    expected = exact_rows(dequantized(x), dequantized(w), sizes, offset or 0)
    np.testing.assert_array_equal(run(way, "ltblas_gemm", f, x, w, sizes), expected)


def sparse_weight(shape, dtype=E4M3, block=COLUMN):
    """Groups have two, one or no values that are not zero."""
    w = exact(shape, dtype, block, seed=2)
    values = np.where(normal(shape) > -0.5, lt.prune(normal(shape, seed=3)) != 0, 0) * wide(
        w.values
    )
    dense = lt.Quantized(values.astype(jnp.dtype(dtype)), w.scale, block)
    return lt.sparsify(dense), dequantized(dense)


@pytest.mark.each_value
@ways
@pytest.mark.parametrize("form", [(E4M3, ROW, COLUMN), (E5M2, TENSOR, TENSOR)], ids=str)
@pytest.mark.parametrize(
    ("stack", "m", "n", "k"),
    [((), 700, 912, 1040), ((), 5, 130, 4101), ((2,), 70, 77, 200), ((), 33, 16, 6)],
)
def test_sparse_products_of_small_integers_are_exact(stack, m, n, k, form, way):
    x, (w, dense) = exact((*stack, m, k), *form[:2]), sparse_weight((*stack, k, n), *form[::2])
    y = run(
        way, "ltblas_sparse", lambda *xs: lt.matmul(*xs, preferred_element_type="float32"), x, w
    )
    np.testing.assert_array_equal(y, dequantized(x) @ dense)


@pytest.mark.each_value
@ways
@pytest.mark.parametrize("k", [256, 4096])
def test_a_sparse_layer_with_a_bias_and_relu(k, way):
    x, (w, dense), bias = (
        exact((40, k), E4M3, ROW),
        sparse_weight((k, 200)),
        normal((200,), "bfloat16"),
    )
    y = run(way, "ltblas_sparse", lambda *xs: lt.linear(*xs, activation="relu"), x, w, bias)
    assert_close(y, np.maximum(dequantized(x) @ dense + wide(bias), 0))


def test_a_sparse_fp8_weight_is_portable_and_never_made_dense():
    w, _ = sparse_weight((256, 128))
    assert "portable" in repr(pickle.loads(pickle.dumps(w)))
    with as_on_cuda("auto"):
        [entry] = lt.explain(lt.matmul, exact((8, 256)), w)
    assert "2:4 product" in entry.problem
    assert entry.implementation != "xla"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse", "few sparse rows"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_long_positive_sums_stay_within_half_a_percent(dtype, kind):
    x = lt.quantize(np.abs(normal((16 if "few" in kind else 1536, 16384))), dtype, ROW)
    w = np.abs(normal((16384, 2048), seed=1))
    w = lt.quantize(lt.prune(w) if "sparse" in kind else w, dtype, COLUMN, contracting_axis=-2)
    expected, wanted = dequantized(x)[:16] @ dequantized(w), {"preferred_element_type": "float32"}
    with running("kernel"):
        if kind == "ragged":
            y = lt.ragged_dot(x, jax.tree.map(lambda a: a[None], w), np.int32([1536]), **wanted)
        else:
            y = lt.matmul(x, lt.sparsify(w) if "sparse" in kind else w, **wanted)
        assert np.abs(np.asarray(y)[:16] / expected - 1).max() < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [E4M3, INT8])
@pytest.mark.parametrize("scales", [(1e37, 1e-35), (1e-35, 1e37)])
def test_scales_overflow_only_if_the_result_does(scales, dtype):
    x, w = (lt.Quantized(np.full((64, 64), 96, jnp.dtype(dtype)), scale) for scale in scales)
    with running("kernel"):
        assert_close(lt.matmul(x, w), np.full((64, 64), 96 * 96 * 64 * 100.0))


def many_tiles(name):
    sizes = routed_sizes(5000, 7)
    if name == "sparse":
        return lt.matmul, exact((2100, 640), E4M3, ROW), sparse_weight((640, 4112))[0]
    if name == "ragged":
        return lt.ragged_dot, *operands(FORMATS["blocks"], (5000, 640), (7, 640, 2064)), sizes
    if name in FORMATS:
        return lt.matmul, *operands(FORMATS[name], (5000, 640), (640, 2064))
    x, up, down = (
        uneven(shape, "bfloat16") for shape in [(5000, 256), (7, 256, 1040), (7, 1040, 256)]
    )
    experts = np.arange(7).repeat(sizes)[:, None]

    def layer(x, up, down):
        if name == "moe":
            return lt.moe(x, experts, x[:, :1], up, down, w_gate=up, recipe="fp8_block")
        return lt.mlp(x, up[0], down[0], w_gate=up[1], up_bias=down[0, :, 0], recipe="fp8_row")

    return jax.value_and_grad(lambda *xs: layer(*xs).sum(), (0, 1, 2)), x, up, down


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "rows", "vectors", "ragged", "sparse", "mlp", "moe"])
def test_every_tiling_on_many_tiles(name):
    f, *arguments = many_tiles(name)
    with running("kernel"):
        problems = [x for x in find_problems(f, arguments)[0] if KERNEL in x.op.routines]
        own = [x for x in problems if "float8" in str(x.problem) or "int8" in str(x.problem)]
        own += [x for x in problems if x.op.name == "quantize_tokens"]
        for each in {x.problem.key: x for x in own}.values():
            samples = each.op.sample_inputs(each.problem)
            arrays = next(drawn_sets(samples.operands))
            configs = each.op.configs(samples.problem, KERNEL, each.target)
            runs = [each.op.candidate(samples.problem, x, each.target).run for x in configs]
            runs = [samples.reference, *runs]
            expected, *results = jax.jit(lambda *xs, runs=runs: [f(*xs) for f in runs])(*arrays)
            for config, result in zip(configs, results, strict=True):
                assert distance(list(result), list(expected)) <= samples.tolerance, (each, config)
