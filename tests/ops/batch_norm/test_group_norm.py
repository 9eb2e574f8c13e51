"""Group norm, against its formula in float64 and against Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt

from support.meshes import every_axis_type, every_place, make_mesh, on_handlers, put
from support.norms import every_runner
from support.numbers import assert_all_close, assert_close, normal, wide
from support.programs import collectives, saved_arrays
from support.ways import cpu, running


def formula(x, scale, bias, groups, activation=None):
    grouped = x.reshape(len(x) if x.ndim > 1 else 1, -1, groups, x.shape[-1] // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    y = centred / jnp.sqrt((centred**2).mean((1, 3), keepdims=True) + 1e-6)
    return getattr(jax.nn, activation or "identity")(y.reshape(x.shape) * scale + bias)


def drawn(shape, dtype="float32"):
    x = (2 * normal(shape) + normal(shape[-1:], seed=4)).astype(jnp.dtype(dtype))
    return normal(shape, dtype, 3), x, normal(shape[-1:], seed=1), normal(shape[-1:], seed=2)


def both_passes(f):
    return jax.jit(lambda dy, *xs: ((pair := jax.vjp(f, *xs))[0], pair[1](dy)))


def exactly(f, *arrays):
    with jax.enable_x64(True), cpu():
        return jax.device_get(f(*map(wide, arrays)))


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 9, 7, 40), 4), ((2, 700, 320), 32), ((5, 12), 2), ((12,), 3), ((1, 2, 3, 4, 30), 1)],
)
def test_values_and_gradients(shape, groups, activation, dtype, way):
    arrays = drawn(shape, dtype)
    expected = exactly(both_passes(lambda *xs: formula(*xs, groups, activation)), *arrays)
    with running(way):
        f = both_passes(lambda *xs: lt.group_norm(*xs, num_groups=groups, activation=activation))
        results = f(*arrays)
        assert_all_close(results, expected)
    assert results[0].dtype == dtype


@pytest.mark.parametrize("groups", [1, 2, 2048])
def test_the_default_takes_groups_of_any_width(groups):
    arrays = drawn((2, 6, 2048))
    expected = exactly(both_passes(lambda *xs: formula(*xs, groups)), *arrays)
    assert_all_close(
        both_passes(lambda *xs: lt.group_norm(*xs, num_groups=groups))(*arrays), expected
    )


@every_runner
def test_a_large_mean_and_a_nan_in_one_group(way):
    x = normal((2, 500, 8)) + 1e4
    expected = np.array(exactly(lambda x: formula(x, 1, 0, 2), x))
    x[1, 7, 0] = expected[1, :, :4] = np.nan
    with running(way):
        np.testing.assert_allclose(lt.group_norm(x, None, None, num_groups=2), expected, atol=2e-3)


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("name", ["hessian", "vmap of grad"])
def test_transformations(name, way):
    def transformed(norm):
        def loss(x, scale):
            return jnp.sin(norm(x, scale)).sum()

        if name == "hessian":
            return jax.hessian(loss, (0, 1))
        return lambda x, scale: jax.vmap(jax.grad(loss, (0, 1)), (3, None))(
            x[..., None] ** np.arange(1, 3)[None, None, None], scale
        )

    arrays = drawn((2, 3, 6))[1:3]
    expected = exactly(transformed(lambda x, scale: formula(x, scale, 0, 2, "silu")), *arrays)
    with running(way):
        f = transformed(lambda x, s: lt.group_norm(x, s, None, num_groups=2, activation="silu"))
        assert_all_close(jax.jit(f)(*arrays), expected, 1e-4)


def test_a_gradient_keeps_only_x():
    _, x, scale, bias = map(jnp.asarray, drawn((4, 64, 32), "bfloat16"))
    f = jax.jit(lambda x: lt.group_norm(x, scale, bias, num_groups=4, activation="silu"))
    assert saved_arrays(f, x, size=x.size) <= 1


@pytest.mark.each_value
@every_place
@every_axis_type
@pytest.mark.parametrize("layout", ["xy,_,_", "x,y,_", "x,_,y"])
def test_on_a_mesh(layout, axis_type, place):
    mesh, (dy, x, *rest) = make_mesh(axis_type, place), drawn((8, 64, 24))
    expected = exactly(both_passes(lambda *xs: formula(*xs, 4, "silu")), dy, x, *rest)
    f = both_passes(lambda *xs: lt.group_norm(*xs, num_groups=4, activation="silu"))
    with jax.set_mesh(mesh), on_handlers(place):
        placed = put(mesh, dy, layout), put(mesh, x, layout), *rest
        program = f.lower(*placed).compile()
        assert_all_close(program(*placed), expected)
    assert sum(collectives(program).values()) < x.size / 4


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"num_groups": 4}, ValueError, "num_groups 4 must divide the 6 channels"),
        ({"num_groups": 0}, ValueError, "num_groups 0 must divide"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be a static integer"),
        ({"x": 1.0}, ValueError, "x needs an axis of channels"),
        ({"scale": np.ones((2, 6))}, ValueError, r"scale \(2, 6\) does not fit 6 channels"),
        ({"activation": "gelu"}, ValueError, "activation must be"),
        ({"epsilon": -1}, ValueError, "epsilon must be finite"),
    ],
)
def test_bad_arguments_are_named(keywords, error, message):
    with pytest.raises(error, match=f"^group_norm: .*{message}"):
        lt.group_norm(**{"x": np.ones((2, 6)), "scale": 1, "bias": 0, "num_groups": 2, **keywords})


def test_num_groups_may_be_a_narrow_numpy_integer():
    x = normal((2, 320))
    assert_close(lt.group_norm(x, None, None, num_groups=np.int8(2)), formula(x, 1, 0, 2))


def test_any_axis_but_the_channels_may_be_symbolic():
    def exported(shape):
        f = jax.jit(lambda x: lt.group_norm(x, None, None, num_groups=2))
        return jax.export.export(f)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "f"))

    x = normal((3, 5, 8))
    assert_close(exported("n, t, 8").call(x), formula(x, 1, 0, 2))
    with pytest.raises(ValueError, match=r"^group_norm: the channels.* must not be symbolic"):
        exported("3, 5, 2 * c")


def test_the_layer_keeps_its_groups_when_several_axes_are_not_reduced():
    """Flax 0.12 gives channels the statistics of other groups there."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    x, layer = normal((2, 3, 5, 8)), lt.nnx.GroupNorm(8, 2, reduction_axes=(2, 3), rngs=nnx.Rngs(0))
    assert_close(layer(x), formula(x.reshape(6, 5, 8), 1, 0, 2).reshape(x.shape))


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_groups": 3},
        {"num_groups": None, "group_size": 3, "use_bias": False, "epsilon": 0.1},
        {"num_groups": 2, "dtype": jnp.bfloat16},
        {"num_groups": 2, "reduction_axes": (1, 2, -1), "axis_name": "i"},
        {"num_groups": 2, "is_masked": True},
    ],
    ids=str,
)
def test_the_layer_agrees_with_flaxs_and_convert_swaps_it_in(keywords):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    keywords, x = dict(keywords), normal((2, 3, 4, 5, 12), "bfloat16")
    mask = normal(x.shape[1:]) > -1 if keywords.pop("is_masked", False) else None
    theirs = nnx.GroupNorm(12, **keywords, rngs=nnx.Rngs(0))
    theirs.scale[...] = normal((12,))
    ours = lt.nnx.GroupNorm(12, **keywords, rngs=nnx.Rngs(0))
    nnx.update(ours, nnx.state(theirs))

    def apply(layer):
        return jax.vmap(lambda x: layer(x, mask=mask), axis_name="i")(x)

    expected, found = apply(theirs), apply(ours)
    assert found.dtype == expected.dtype
    assert_close(found, expected)
    if "reduction_axes" in keywords:
        assert [each.action for each in lt.nnx.convert(theirs)] == ["skipped"]
        return
    assert [each.action for each in lt.nnx.convert(theirs)] == ["swapped"]
    assert type(theirs) is lt.nnx.GroupNorm
    np.testing.assert_array_equal(apply(theirs), found)
