"""Inputs that have broken other batch norms."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt

from support.norms import Arguments, Reference, every_runner, inference, training, with_gradients
from support.numbers import assert_all_close, assert_close, normal, wide
from support.ways import library_ways, running

both_layouts = pytest.mark.parametrize("axis", [-1, 1], ids=["channels last", "channels first"])


@every_runner
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((65536, 1, 1, 1), -1),
        ((65537, 2), -1),
        ((70001, 2, 3), 1),
        ((2, 70001), -1),
        ((70001, 2), 0),
    ],
)
def test_inference_on_a_large_batch_or_many_channels(shape, axis, way):
    with running(way):
        y = lt.batch_norm_inference(np.ones(shape, "float32"), 1, 0, lt.Moments(0, 1), axis=axis)
        np.testing.assert_allclose(y, 0.999995, atol=2e-7)


@every_runner
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 8])
def test_one_value_a_channel(channels, unbiased, way):
    arguments, dy = Arguments.draw((1, 1, 1, channels)), normal((1, 1, 1, channels))
    f = training(running=lt.Moments(0.0, 1.0), unbiased=unbiased)
    with running(way):
        y, moments, gradients = with_gradients(f)(arguments, dy)
        assert_close(y.ravel(), arguments.bias)
        assert_all_close(moments, (0.01 * arguments.x.ravel(), np.full(channels, 0.99)))
        assert_all_close(gradients, (0 * dy, 0 * arguments.scale, dy.ravel()))


@every_runner
@pytest.mark.parametrize("channels", [1, 4])
def test_a_large_mean(channels, way):
    x = np.arange(10001, 10005, dtype="float32")[:, None].repeat(channels, 1)
    with running(way):
        y, moments = lt.batch_norm(x, None, None)
        np.testing.assert_allclose(moments.var, 1.25, rtol=1e-6)
        np.testing.assert_allclose(y[:, 0], [-1.341635, -0.447212, 0.447212, 1.341635], atol=2e-6)


@every_runner
@both_layouts
@pytest.mark.parametrize("kind", ["large mean", "outliers", "huge", "tiny", "constant"])
def test_the_variance_of_a_long_channel(kind, axis, way):
    x = normal((64, 4, 500, 4))
    if kind == "outliers":
        x[0, :, 0], x[-1, :, -1], x[32, :, 250] = 1e5, 1e5, 1e5
    changed = {"large mean": x + 1e4, "huge": x * 1e15, "tiny": x * 1e-9, "constant": 0 * x + 1e3}
    x = changed.get(kind, x)
    expected = Reference(Arguments(x, np.ones(4), np.zeros(4)), axis=axis)
    with running(way):
        y, moments = lt.batch_norm(x, None, None, axis=axis)
        # No f32 mean can be nearer than this.
        rounding = 2 * np.spacing(np.float32(np.abs(expected.mean).max()))
        np.testing.assert_allclose(moments.var, expected.var, rtol=2e-4, atol=rounding**2)
        assert_close(y, expected.y, 1e-4 + rounding / np.sqrt(expected.var.min() + 1e-5))


@pytest.mark.parametrize("way", ["xla", pytest.param("kernel", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("rows", [512, 513, 2000])
def test_an_outlier_in_any_place_spoils_no_variance(rows, axis, way):
    x = normal((rows, rows)) + 1e4 * np.eye(rows, dtype="float32")
    with running(way):
        _, moments = lt.batch_norm(x, None, None, axis=axis)
        np.testing.assert_allclose(moments.var, wide(x).var(1 - axis), rtol=2e-4)


def test_a_large_mean_under_a_mask_that_hides_nan():
    x, mask = normal((200, 4)) + 1e4, np.arange(200)[:, None] % 3 > 0
    expected = Reference(Arguments(x, np.ones(4), np.zeros(4)), mask=mask)

    def moments_of(x):
        return lt.batch_norm(x, None, None, mask=mask)[1]

    x = np.where(mask, x, np.nan)
    np.testing.assert_allclose(moments_of(x).var, expected.var, rtol=1e-5)
    assert np.isfinite(jax.grad(lambda x: moments_of(x).var.sum())(x)).all()


@every_runner
@pytest.mark.parametrize(("unbiased", "expected"), [(False, 1.025), (True, 1.066667)])
def test_variance_conventions(unbiased, expected, way):
    x, keywords = np.float32([[1], [2], [3], [4]]), {"momentum": 0.9, "unbiased": unbiased}
    with running(way):
        _, moments = lt.batch_norm(x, None, None, running=lt.Moments(0.0, 1.0), **keywords)
        np.testing.assert_allclose(moments.var, [expected], rtol=1e-6)


@every_runner
def test_the_gradient_of_inference_ignores_the_batch(way):
    def f(x):
        return lt.batch_norm_inference(x, 2.0, 0.0, lt.Moments(0.0, 4.0)).sum()

    with running(way):
        _, dx = jax.value_and_grad(f)(normal((5, 4)))
        np.testing.assert_allclose(dx, 0.99999875, rtol=3e-7)


@every_runner
@pytest.mark.parametrize("shape", [(0, 4), (3, 0, 4), (3, 0)])
def test_an_empty_array(shape, way):
    arguments = Arguments.draw(shape, epilogue="add_relu")
    before = lt.Moments(arguments.bias, arguments.scale**2)
    f = training("add_relu", running=before, unbiased=True)
    with running(way, empty=True):
        y, moments, gradients = with_gradients(f)(arguments, arguments.x)
        assert lt.batch_norm_inference(*arguments[:3], before).shape == y.shape == shape
        np.testing.assert_array_equal(moments, before)
        assert not any(np.any(each) for each in (*gradients, *training()(arguments)[1]))


def test_a_channel_with_no_valid_element_keeps_its_running_moments():
    x, mask, before = normal((5, 2)), np.array([True, False]), lt.Moments(*normal((2, 2)) ** 2)
    f = training(running=before, mask=mask, unbiased=True)
    y, moments, gradients = with_gradients(f)(Arguments(x, x[0], x[1]), x)
    assert (np.array(moments) == np.array(before)).tolist() == [[False, True]] * 2
    assert all(np.isfinite(each).all() for each in (y, *gradients[:3]))


@every_runner
@both_layouts
@pytest.mark.parametrize("epilogue", ["none", "relu", "add_relu"])
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_fills_its_channel_and_no_other(poison, epilogue, axis, way):
    arguments = Arguments.draw((6, 4, 5, 4), axis, epilogue=epilogue)
    expected = Reference(arguments, epilogue, axis)
    dy = expected.cotangent("float32")
    arguments.x[1, 0, 2, 0] = poison
    with running(way):
        y, moments, gradients = with_gradients(training(epilogue, axis=axis))(arguments, dy)
        assert np.isnan(moments.var).tolist() == [True, False, False, False]
        for actual, wanted in ((y, expected.y), (gradients.x, expected.gradients(dy).x)):
            assert np.isnan(actual.take(0, axis)).all()
            assert_close(np.delete(actual, 0, axis), np.delete(wanted, 0, axis))


@every_runner
@pytest.mark.parametrize("epilogue", ["relu", "add_relu"])
def test_relu_is_flat_at_zero(epilogue, way):
    # As in a residual block whose last scale starts at zero.
    x, zeros = normal((9, 4)), np.zeros(4, "float32")
    arguments = Arguments(x, zeros, zeros, np.maximum(x, 0) if "add" in epilogue else None)
    with running(way):
        *_, gradients = with_gradients(training(epilogue))(arguments, x + 3)
        assert_all_close(gradients, Reference(arguments, epilogue).gradients(x + 3))


@every_runner
def test_f16_sums_do_not_overflow(way):
    x = (normal((4096, 4)) * 300 + 30_000).astype("float16")
    expected = Reference(Arguments(x, np.ones(4), np.zeros(4)))
    with running(way):
        assert_all_close(lt.batch_norm(x, None, None), (expected.y, expected.mean, expected.var))


@library_ways
def test_slices_inside_scan(way):
    xs, scales = normal((4, 5, 3), "float16"), normal((4, 3))
    with running(way):
        _, ys = jax.lax.scan(lambda _, a: (None, lt.batch_norm(*a, None)[0]), None, (xs, scales))
        assert_close(ys, Reference(Arguments(xs, scales, 0 * scales), axis=(0, 2)).y)


@pytest.mark.gpu
def test_threads():
    def variance(thread):
        x = np.float32([[-thread] * 8, [thread] * 8] * (10 + thread % 2))
        results = [lt.batch_norm(x, None, None, implementation="ffi") for _ in range(20)]
        return {round(float(v), 3) for _, moments in results for v in wide(moments.var)}

    with running("ffi"), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(variance, range(8))) == [{thread**2} for thread in range(8)]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "way"), [(2**21 - 2, "ffi"), (2**21 + 2, "kernel")])
@pytest.mark.alone
def test_around_two_to_the_31_elements(rows, way):
    @jax.jit
    def ends():
        signs = (jnp.arange(rows) % 2 * 2 - 1).astype("bfloat16")[:, None]
        x = jax.lax.optimization_barrier(jnp.broadcast_to(3 * signs + 5, (rows, 1024)))
        y, pullback, moments = jax.vjp(
            lambda x, scale: lt.batch_norm(x, scale, None, activation="relu"),
            x,
            jnp.full(1024, 2.0),
            has_aux=True,
        )
        dx, dscale = pullback(x)
        y, dx = jax.lax.optimization_barrier((y, dx))
        return y[-2:, -1], moments.mean[-1], moments.var[-1], dscale[-1] / rows, jnp.abs(dx).max()

    with running(way):
        assert_all_close(ends(), (np.array([0, 2]), 5, 9, 4, 0), 1e-3)


@pytest.mark.every_case
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("epilogue", ["none", "relu", "add_relu", "add_silu"])
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 3e38])
def test_masked_garbage_reaches_no_gradient(garbage, epilogue, is_training):
    clean, mask = Arguments.draw((8, 4), epilogue=epilogue), np.arange(8)[:, None] < 5
    moments = lt.Moments(np.zeros(4, "f4"), np.full(4, 0.01, "f4"))
    dy = normal((8, 4), seed=5)

    def gradients(arguments, dy, **keywords):
        f = (
            training(epilogue, **keywords)
            if is_training
            else inference(moments, epilogue, **keywords)
        )
        return with_gradients(f)(arguments, dy)[2]

    def valid(arguments):
        return jax.tree.map(lambda x: x[:5] if x.ndim == 2 else x, arguments)

    dirty = jax.tree.map(lambda x: np.where(mask, x, garbage) if x.ndim == 2 else x, clean)
    found = gradients(dirty, dy * mask, mask=mask)
    assert_all_close(valid(found), gradients(valid(clean), dy[:5]))
    assert not found.x[5:].any()


@pytest.mark.parametrize("count", [7, 600, 20_000])
def test_no_few_outliers_spoil_the_variance(count):
    """Wherever they lie, for each channel has its own."""
    x = normal((count, 509)) + np.float32(1000)
    x[np.arange(count)[:, None] % 509 == np.arange(509)] = 1e5
    _, moments = jax.jit(lambda x: lt.batch_norm(x, None, None, implementation="xla"))(x)
    np.testing.assert_allclose(moments.var, wide(x).var(0), rtol=2e-3)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_masked_tangent_with_a_large_mean(implementation):
    x, mask = normal((64, 8), "bfloat16"), np.arange(64)[:, None] < 50
    x_dot = (normal(x.shape, seed=1) + 100).astype(x.dtype)

    def tangent(x, x_dot):
        def f(x):
            return lt.batch_norm(x, None, None, mask=mask, implementation=implementation)[0]

        return jax.jvp(f, [x], [x_dot])[1]

    expected = tangent(x.astype("float32"), x_dot.astype("float32"))
    np.testing.assert_allclose(tangent(x, x_dot).astype("float32"), expected, atol=0.02)
