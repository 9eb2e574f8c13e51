"""Inputs that have broken other libraries, and sizes that fit no tile or alignment."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._core import jax_internals
from jax_ltblas._ops.matmul import cublaslt, op, reference
from jax_ltblas._ops.matmul.cublaslt import AlgorithmFields

from support.numbers import ACTIVATIONS, assert_close, small_integers, wide
from support.programs import shaped
from support.replay import lowering_for
from support.ways import every_way, library_calls, library_ways, running

ONE = np.ones((1, 1), np.float32)
both_choices = pytest.mark.parametrize("on_miss", ["search", "heuristic"])


@every_way
@both_choices
def test_tall_with_a_bias(way, on_miss):
    with running(way), lt.options(on_miss=on_miss):
        result = lt.linear(np.ones((655360, 10)), np.ones((10, 10)), np.ones(10))
        assert_close(result, np.full((655360, 10), 11), 0)


@every_way
@both_choices
def test_many_matrices(way, on_miss):
    ones = np.ones((131072, 1, 1), np.float32)
    with running(way), lt.options(on_miss=on_miss):
        assert_close(lt.matmul(ones, ones), ones, 0)


@every_way
@both_choices
def test_partial_sums_are_not_kept_in_16_bits(way, on_miss):
    a = np.repeat(np.array([[32, -32]] * 16, np.float16), 4096, axis=1)
    with running(way), lt.options(on_miss=on_miss):
        assert_close(lt.matmul(a, np.ones((8192, 16), np.float16)), np.zeros((16, 16)), 0)


@every_way
def test_bias_is_added_after_alpha(way):
    with running(way):
        assert lt.gemm(ONE, ONE, bias=ONE[0], alpha=1 / 64).item() == 1.015625


@every_way
def test_gelu_is_the_tanh_form(way):
    with running(way):
        assert lt.linear(-2.7 * ONE, ONE, activation="gelu").item() == pytest.approx(
            -0.0088876, abs=1e-6
        )


@every_way
def test_alpha_applies_before_rounding_to_16_bits(way):
    a = np.full((8, 256), 32, np.float16)
    with running(way):
        for scaled in (
            lambda a: lt.gemm(a, a.T, alpha=1 / 64),
            lambda a: lt.gemm(a, a.T, alpha=a[0, 0] / 2048),
        ):
            assert_close(jax.jit(scaled)(a), np.full((8, 8), 4096), 0)


@every_way
def test_empty_k(way):
    a, b, c = np.ones((3, 2, 0)), np.ones((3, 0, 3)), small_integers((3, 2, 3))
    with running(way, empty=True):
        assert_close(lt.matmul(a, b), np.zeros((3, 2, 3)), 0)
        assert_close(lt.gemm(a, b, c), c, 0)
        assert_close(
            lt.gemm(a, b, c, beta=2, bias=c[0, 0], activation="relu"),
            np.maximum(2 * c + c[0, 0], 0),
        )


@every_way
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_zero_beta_ignores_the_addend(way, poison):
    traced = jax.jit(lambda beta: lt.gemm(ONE, ONE, poison * ONE, beta=beta))
    with running(way):
        assert lt.gemm(ONE, ONE, poison * ONE, beta=0).item() == 1
        assert traced(0.0).item() == 1
        assert not np.isfinite(traced(1.0).item())


@every_way
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_nan_stays_visible(way, activation):
    x = np.ones((64, 64), jnp.bfloat16)
    x[3, 5] = np.nan
    with running(way):
        nans = np.isnan(wide(lt.linear(x, np.ones_like(x), x[0], activation=activation)))
    assert nans[3].all()
    assert nans.sum() == 64


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["ffi", "auto"])
@pytest.mark.alone
def test_past_two_to_the_31_elements(implementation):
    @jax.jit
    def extremes(a):
        result = lt.matmul(a, a.T + 0)
        return result.min(), result.max()

    with running(implementation):
        assert jax.device_get(extremes(jnp.ones((46341, 64), jnp.bfloat16))) == (64, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 9, 7), (33, 35, 37), (16, 16, 8192), (512, 512, 64)])
def test_traced_alpha_never_reads_the_result_buffer(dtype, m, n, k):
    a, b = small_integers((m, k), dtype), small_integers((k, n), dtype)
    scaled = jax.jit(
        lambda _, alpha: lt.gemm(a, b, alpha=alpha), donate_argnums=0, keep_unused=True
    )
    with running("ffi"):
        assert_close(scaled(jnp.array(np.full((m, n), np.nan, dtype)), 2.0), 2 * wide(a) @ wide(b))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 9, 7), (40, 1, 64), (33, 35, 37), (16, 16, 8192), (512, 512, 64)]
)
@pytest.mark.usefixtures("x64")
def test_no_algorithm_reads_the_addend_when_a_traced_beta_is_zero(dtype, m, n, k, monkeypatch):
    a, b, bias = (small_integers(shape, dtype) for shape in ((m, k), (k, n), (n,)))
    c, tried = np.full((m, n), np.nan, dtype), []

    @functools.cache
    def offered(call, gpu):
        timings = cublaslt.time_algorithms(call, gpu, race_seconds=0.1)
        return [timing for timing in timings if not timing.failure]

    def next_algorithm(call, gpu, timed):
        timings = offered(call, gpu)
        tried.append(len(tried) + 1 >= len(timings))
        timing = timings[len(tried) - 1]
        return cublaslt.check_algorithm(call, gpu, AlgorithmFields.from_text(timing.configuration))

    monkeypatch.setattr(op, "find_algorithm", next_algorithm)
    for extra, added in (({}, 0), ({"bias": bias}, wide(bias))):
        tried.clear()
        while not any(tried):
            gemm = jax.jit(lambda a, b, c, beta, extra: lt.gemm(a, b, c, beta=beta, **extra))
            with running("ffi"):
                assert_close(gemm(a, b, c, 0.0, extra), wide(a) @ wide(b) + added)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("k", [9, 16, 17, 32, 40, 100, 512])
def test_short_int8_products_through_xla(implementation, k):
    rng = np.random.default_rng(k)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((6, k), (k, 5)))
    exact = a.astype(np.int32) @ b.astype(np.int32)
    with lt.options(implementation=implementation):
        np.testing.assert_array_equal(lt.matmul(a, b, preferred_element_type=jnp.int32), exact)
        np.testing.assert_array_equal(
            lt.gemm(a, b, alpha=3, preferred_element_type=jnp.int32), 3 * exact
        )
        np.testing.assert_array_equal(lt.matmul(a, b), exact.astype(np.int8))


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_the_largest_int8_sum_that_goes_through_f32_is_exact(implementation):
    a = np.full((4, 512), -128, np.int8)
    a[:, -1] = 1
    multiply = functools.partial(
        lt.matmul, preferred_element_type=jnp.int32, implementation=implementation
    )
    np.testing.assert_array_equal(multiply(a, a.T), 511 * 128**2 + 1)


@every_way
def test_batch_with_odd_strides_and_a_bias(way):
    a, b, bias = (np.ones(shape, np.float16) for shape in ((3, 5, 7), (3, 7, 9), (9,)))

    def step(_, slices):
        return None, lt.linear(*slices, bias)

    with running(way):
        assert_close(lt.gemm(a, b, bias=bias), np.full((3, 5, 9), 8), 0)
        assert_close(jax.lax.scan(step, None, (a, b))[1], np.full((3, 5, 9), 8), 0)


@every_way
@pytest.mark.parametrize(("m", "n", "k"), [(17, 16, 16), (1024, 1024, 10), (1, 7, 9), (9, 1, 1)])
def test_small_int8(way, m, n, k):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    with running(way):
        result = lt.matmul(a, b, preferred_element_type=jnp.int32)
        np.testing.assert_array_equal(result, a.astype(np.int32) @ b.astype(np.int32), strict=True)


@pytest.mark.each_value
@library_ways
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, False), (True, True)])
def test_unpadded(way, dtype, trans_a, trans_b):
    a, b, c = (small_integers(s, dtype) for s in ((3, 33, 33), (3, 33, 33), (3, 33, 33)))
    b = b[::-1]
    expected = wide(a.swapaxes(1, 2) if trans_a else a) @ wide(b.swapaxes(1, 2) if trans_b else b)
    with running(way):
        assert_close(
            lt.gemm(a, b, c, beta=2, trans_a=trans_a, trans_b=trans_b), expected + 2 * wide(c)
        )


@library_ways
@pytest.mark.parametrize(("m", "n", "k", "padded"), [(1537, 1535, 1539, True), (13, 24, 7, False)])
def test_fused_gradient(way, m, n, k, padded):
    x, w, bias, cotangent = (small_integers(s, "float16") for s in ((m, k), (k, n), (n,), (m, n)))
    w = w / np.float16(64)

    @jax.jit
    def layer(x, w, bias):
        y, pullback = jax.vjp(lambda *xs: lt.linear(*xs, activation="gelu"), x, w, bias)
        return y, *pullback(cotangent)[:2]

    z, gelu = wide(x) @ wide(w) + wide(bias), ACTIVATIONS["gelu"]
    dz = wide(cotangent) * (gelu(z + 1e-5) - gelu(z - 1e-5)) / 2e-5
    with running(way):
        assert {"padded" in entry.reason for entry in lt.explain(layer, x, w, bias)} == {padded}
        expected = (gelu(z), dz @ wide(w).T, wide(x).T @ dz)
        for ours, theirs in zip(layer(x, w, bias), expected, strict=True):
            assert_close(ours, theirs)


@library_ways
def test_padded_batch_with_an_addend(way):
    a, b, c = (
        small_integers(s, "bfloat16") for s in ((2, 1401, 1403), (2, 1403, 1399), (2, 1401, 1399))
    )
    with running(way):
        assert "padded" in lt.explain(lt.gemm, a, b, c)[0].reason
        assert_close(lt.gemm(a, b, c), wide(a) @ wide(b) + wide(c))


def test_rows_of_2_gib_never_go_to_xla_or_to_gemv():
    with (
        lowering_for(),
        mock.patch.object(jax_internals, "lowering_platforms", return_value=("cuda",)),
    ):
        for rows in (8, 1):
            (entry,) = lt.explain(lambda a, m=rows: lt.matmul(a[:m], a.T), shaped(8, 2**30 + 64))
            assert entry.implementation == "ffi"
            assert "gemv" not in entry.reason


@pytest.mark.gpu
@pytest.mark.alone
def test_rows_of_2_gib():
    length, before = 2**30 + 64, library_calls()

    @jax.jit
    def ends():
        place = jax.lax.broadcasted_iota("int32", (8, length), 1)
        return jnp.where((place < 2) | (place >= length - 2), jnp.arange(1, 9)[:, None], 0).astype(
            "bfloat16"
        )

    y = jax.jit(lambda a: lt.matmul(a, a.T))(ends())
    assert (y == 4 * jnp.outer(jnp.arange(1, 9), jnp.arange(1, 9))).all()
    assert library_calls() > before


@pytest.mark.parametrize("dimensions", [(((1,), (1,)), ((), ())), (((0,), (0,)), ((), ()))])
def test_xla_is_given_vast_rows_in_parts(dimensions, monkeypatch):
    monkeypatch.setattr(reference, "VAST_ROW_BYTES", 128)
    x = np.arange(3 * 67, dtype="float32").reshape(3, 67) % 5
    f = jax.jit(lambda x: lt.dot_general(x, x, dimensions, implementation="xla"))
    products = [line for line in f.lower(x).as_text().splitlines() if "dot_general" in line]
    assert products
    assert not any("67x" in line for line in products)
    np.testing.assert_array_equal(f(x), jax.lax.dot_general(x, x, dimensions))
