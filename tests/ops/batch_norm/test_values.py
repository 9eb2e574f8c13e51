"""Values and first gradients, against float64 NumPy, Flax and PyTorch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._runtime.gpu import local_gpu

from support.norms import (
    EPILOGUES,
    Arguments,
    Reference,
    every_runner,
    inference,
    training,
    with_gradients,
)
from support.numbers import assert_all_close, assert_close, normal
from support.ways import library_calls, library_ways, running

LAYOUTS = {
    "rank 2": ((37, 8), -1),
    "channels last": ((3, 5, 7, 12), -1),
    "three channels": ((3, 5, 7, 3), 3),
    "one channel": ((9, 5, 1), -1),
    "channels first": ((3, 8, 5, 7), 1),
    "channels outermost": ((8, 21), 0),
    "channels in the middle": ((3, 2, 4, 5, 3), 2),
    "rank 7": ((2, 3, 1, 2, 3, 2, 4), -1),
    "per activation": ((9, 3, 5, 4), (1, 2, 3)),
    "channels apart": ((4, 7, 3, 5), (2, 0)),
    "channels around": ((3, 11, 4), (0, -1)),
    "no channels": ((5, 7), ()),
}


def check_training(way, shape, axis, dtype, epilogue):
    arguments = Arguments.draw(shape, axis, dtype, epilogue)
    expected = Reference(arguments, epilogue, axis)
    dy = expected.cotangent(arguments.x.dtype)
    with running(way):
        before = library_calls()
        y, moments, gradients = with_gradients(training(epilogue, axis=axis))(arguments, dy)
        assert_all_close((y, moments), (expected.y, expected.mean, expected.var))
        assert_all_close(gradients, expected.gradients(dy))
        assert way in ("xla", "auto") or library_calls() == before + 2
    assert (y.dtype, moments.var.dtype) == (arguments.x.dtype, arguments.scale.dtype)


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("epilogue", ["none", "relu", "add_relu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout, epilogue, way):
    check_training(way, *LAYOUTS[layout], "float32", epilogue)


@pytest.mark.each_value
@every_runner
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("layout", ["channels last", "channels first"])
def test_each_type(layout, dtype, epilogue, way):
    if dtype == "float64" and "kernel" in way:
        dtype = "float32"
    check_training(way, *LAYOUTS[layout], dtype, epilogue)


@pytest.mark.each_value
@every_runner
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("layout", "dtype", "epilogue"),
    [
        *((layout, "float32", EPILOGUES[i % 6]) for i, layout in enumerate(LAYOUTS)),
        *(("channels last", dtype, "add_relu") for dtype in ("float16", "bfloat16", "float64")),
    ],
)
def test_inference(layout, dtype, epilogue, way):
    shape, axis = LAYOUTS[layout]
    if dtype == "float64" and "kernel" in way:
        dtype = "float32"
    arguments = Arguments.draw(shape, axis, dtype, epilogue)
    moments = lt.Moments(arguments.bias / 2, arguments.scale**2 + 1)
    expected = Reference(arguments, epilogue, axis, moments)
    dy = expected.cotangent(arguments.x.dtype)
    with running(way):
        y, _, gradients = with_gradients(inference(moments, epilogue, axis=axis))(arguments, dy)
        assert_all_close((y, gradients), (expected.y, expected.gradients(dy)))
    assert y.dtype == arguments.x.dtype


@library_ways
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_an_eager_forward_pass_alone(epilogue, way):
    arguments = Arguments.draw((6, 5, 8), epilogue=epilogue)
    expected = Reference(arguments, epilogue, epsilon=0.5)
    with running(way):
        results = training(epilogue, epsilon=0.5)(arguments)
        assert_all_close(results, (expected.y, expected.mean, expected.var))


@every_runner
def test_scale_and_bias_may_be_absent_or_broadcast(way):
    x = normal((6, 3, 4))
    ones = np.ones((3, 4))
    with running(way):
        plain, _ = lt.batch_norm(x, None, None, axis=(1, 2))
        assert_close(plain, Reference(Arguments(x, ones, 0 * ones), axis=(1, 2)).y)
        assert_close(lt.batch_norm(x, 2, x[0, 0], axis=(1, 2))[0], 2 * plain + x[0, 0])


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("unbiased", [False, True])
def test_running_moments(unbiased, way):
    x, running_moments = normal((5, 2, 4), "bfloat16"), lt.Moments(normal((4,)), normal((4,)) ** 2)
    batch = Reference(Arguments(x, np.ones(4), np.zeros(4)))
    variance = batch.var * (10 / 9 if unbiased else 1)

    def step(momentum, running_moments):
        keywords = {"running": running_moments, "momentum": momentum, "unbiased": unbiased}
        return lt.batch_norm(x, None, None, **keywords)

    with running(way):
        for f in (step, jax.jit(step)):
            y, moments = f(0.75, running_moments)
            assert_close(y, batch.y)
            assert_close(moments.mean, 0.75 * running_moments.mean + 0.25 * batch.mean)
            assert_close(moments.var, 0.75 * running_moments.var + 0.25 * variance)
        assert_close(step(0.75, None)[1].var, variance)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("x", "others", "y", "moments"),
    [
        ("bfloat16", "bfloat16", "bfloat16", "float32"),
        ("float16", "float32", "float16", "float32"),
        ("float32", "float64", "float32", "float64"),
        ("float64", "float32", "float64", "float64"),
        ("int32", "int32", "float64", "float64"),
        ("float8_e4m3fn", "float32", "float8_e4m3fn", "float32"),
    ],
)
def test_result_types_under_strict_promotion(x, others, y, moments):
    x, other = jnp.ones((4, 2), x), jnp.ones(2, others)

    def f(x, other):
        keywords = {"running": (other, other), "residual": other, "activation": "relu"}
        return lt.batch_norm(x, other, other, **keywords)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result, updated = jax.eval_shape(f, x, other)
        if x.dtype != "int32":
            gradient = jax.grad(lambda *a: f(*a)[0].astype("float32").sum(), (0, 1))
            gradients = jax.eval_shape(gradient, x, other)
            assert [each.dtype for each in gradients] == [x.dtype, other.dtype]
    assert (result.dtype, updated.mean.dtype, updated.var.dtype) == (y, moments, moments)


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("epilogue", ["none", "relu", "add_relu", "add_silu"])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("mask_shape", [(6, 5, 1), (5, 4), (6, 1, 4), (6, 5, 4)])
def test_a_mask(mask_shape, axis, epilogue, way):
    arguments, mask = Arguments.draw((6, 5, 4), axis, epilogue=epilogue), normal(mask_shape) > -1
    mask.flat[:9] = True
    expected = Reference(arguments, epilogue, axis, mask=mask)
    dy = expected.cotangent("float32")
    count = np.broadcast_to(mask, dy.shape).sum((0, 1 if axis == -1 else 2))
    with running(way):
        before = library_calls()
        f = training(epilogue, axis=axis, mask=mask, unbiased=True)
        y, moments, gradients = with_gradients(f)(arguments, dy)
        variance = expected.var * count / (count - 1)
        assert_all_close((y, moments), (expected.y, expected.mean, variance))
        assert_all_close(gradients, expected.gradients(dy))
        assert way in ("xla", "auto") or library_calls() == before + 4


def test_a_traced_epsilon():
    arguments = Arguments.draw((6, 4))
    moments = lt.Moments(arguments.bias, arguments.scale**2)
    y, batch = jax.jit(lambda epsilon: training(epsilon=epsilon)(arguments))(0.5)
    expected = Reference(arguments, epsilon=0.5)
    assert_all_close((y, batch), (expected.y, expected.mean, expected.var))
    y = jax.jit(lambda epsilon: inference(moments, epsilon=epsilon)(arguments))(0.5)
    assert_close(y, Reference(arguments, moments=moments, epsilon=0.5).y)
    slope = jax.grad(lambda epsilon: (training(epsilon=epsilon)(arguments)[0] ** 2).sum())(0.5)
    ends = [(Reference(arguments, epsilon=0.5 + step).y ** 2).sum() for step in (1e-6, -1e-6)]
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, 1e-4)


@pytest.mark.each_value
@library_ways
@pytest.mark.parametrize("axis", [-1, 1])
def test_flax_agrees_over_several_steps(axis, way):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.BatchNorm(4, axis=axis, momentum=0.9, rngs=nnx.Rngs(0))
    scale, bias = layer.scale[...], layer.bias[...] = normal((4,), seed=1), normal((4,), seed=2)
    batches = [normal((5, 4, 3, 4), seed=seed) + 1 for seed in range(3)]
    expected = [layer(x, use_running_average=False) for x in batches]
    moments = lt.Moments(np.zeros(4, "float32"), np.ones(4, "float32"))
    with running(way):
        for x, wanted in zip(batches, expected, strict=True):
            y, moments = lt.batch_norm(x, scale, bias, running=moments, momentum=0.9, axis=axis)
            assert_close(y, wanted)
        served = np.asarray(lt.batch_norm_inference(x, scale, bias, moments, axis=axis))
    assert_all_close(moments, (layer.mean[...], layer.var[...]))
    assert_close(served, layer(x, use_running_average=True))


# Not marked as a GPU test, because --require-gpu does not ask for PyTorch.
@pytest.mark.full
@pytest.mark.parametrize("way", ["xla", "ffi"])
def test_pytorch_agrees_given_unbiased(way):
    torch = pytest.importorskip("torch")
    if way == "ffi" and local_gpu() is None:
        pytest.skip("needs a GPU")
    arguments, dy = Arguments.draw((5, 4, 3, 2), 1), normal((5, 4, 3, 2))
    tensors = [torch.tensor(each, requires_grad=True) for each in arguments[:3]]
    theirs = torch.zeros(4), torch.ones(4)
    y = torch.nn.functional.batch_norm(tensors[0], *theirs, *tensors[1:], True, momentum=0.1)
    expected = y, *theirs, *torch.autograd.grad(y, tensors, torch.tensor(dy))
    f = training(running=lt.Moments(0.0, 1.0), momentum=0.9, unbiased=True, axis=1)
    with running(way):
        results = with_gradients(f)(arguments, dy)
        assert_all_close(results, [each.detach().numpy() for each in expected])


def test_moments_are_pickled_by_their_public_name():
    stored = pickle.dumps(lt.Moments(1, 2))
    assert b"_ops" not in stored
    assert pickle.loads(stored) == lt.Moments(mean=1, var=2)


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"x": [[1.0]]}, TypeError, "x must be an array .* not list"),
        ({"x": ONES + 0j}, TypeError, "x must be real, not complex64"),
        ({"x": 1.0}, ValueError, r"axis -1 is out of range for x \(\)"),
        ({"scale": ONES[:, 0]}, ValueError, r"scale \(2,\) does not fit \(3,\), the axes"),
        ({"bias": ONES}, ValueError, r"bias \(2, 3\) does not fit \(3,\)"),
        ({"residual": ONES.T}, ValueError, r"residual \(3, 2\) does not fit x \(2, 3\)"),
        ({"mask": ONES[:, 0]}, ValueError, r"mask \(2,\) does not fit x"),
        ({"running": ONES}, TypeError, r"running must be lt.Moments\(mean, var\), not ndarray"),
        ({"running": (0, ONES)}, ValueError, r"running.var \(2, 3\) does not fit"),
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"axis": (1, -1)}, ValueError, "names an axis twice"),
        ({"axis": None}, TypeError, "axis must be a static integer"),
        ({"epsilon": -1}, ValueError, "epsilon must be finite and at least 0, not -1"),
        ({"epsilon": np.nan}, ValueError, "epsilon must be finite"),
        ({"momentum": 9}, ValueError, "momentum must be from 0 to 1, not 9"),
        ({"momentum": ONES}, ValueError, "momentum must be a scalar"),
        ({"activation": "gelu"}, ValueError, 'activation must be None, "relu" or "silu"'),
        ({"axis_index_groups": [[0]]}, ValueError, "axis_index_groups needs an axis_name"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=f"^batch_norm: .*{message}"):
        lt.batch_norm(**{"x": ONES, "scale": None, "bias": None, **keywords})
