"""4-bit `Quantized`: what it means, how it is stored, and how `quantize` makes one."""

import itertools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_ltblas as lt

from support.meshes import EXPLICIT, make_mesh, put
from support.numbers import assert_close, normal, relative_error, wide
from support.programs import abstract, shaped
from support.quantized import dequantized, per_element, uneven
from support.ways import cpu
from support.weights import FORMS, weight

E2M1 = jnp.float4_e2m1fn
every_form = pytest.mark.parametrize("form", FORMS)
every_type = pytest.mark.parametrize(
    "dtype", [jnp.int4, jnp.uint4, E2M1], ids=["int4", "uint4", "e2m1"]
)


@every_form
def test_the_public_parts_give_the_meaning(form):
    w, exact = weight(form, 2, 203, 12)
    assert (w.shape, w.ndim, w.dtype, w.scale.dtype) == ((2, 203, 12), 3, FORMS[form][0], "float32")
    again = lt.Quantized(w.values, w.scale, w.block, zero_point=w.zero_point)
    for each in (w.dequantize(), dequantized(w), again.dequantize(), w.mT.dequantize().mT):
        assert_close(np.asarray(each), exact, 1e-6)


def test_zero_points():
    zeros = np.array([[0, 1, 8, 15, 8, 8, 8, 8]])
    w = lt.Quantized(np.full((8, 8), 5, jnp.uint4), np.full((1, 8), 0.5), (8, 1), zero_point=zeros)
    np.testing.assert_array_equal(w.dequantize()[3], [2.5, 2, -1.5, -5, *[-1.5] * 4])


@pytest.mark.parametrize(
    ("dtype", "zero_point", "error", "text"),
    [
        (E2M1, 1, TypeError, "only integer values have a zero_point"),
        (jnp.uint4, 128, ValueError, "integers from -128 to 127, not 128"),
        (jnp.uint4, 7.5, ValueError, "integers from -128 to 127, not 7.5"),
        (jnp.uint4, np.ones(3, int), ValueError, "zero_point of shape .3,. does not fit"),
    ],
)
def test_bad_zero_points(dtype, zero_point, error, text):
    with pytest.raises(error, match=text):
        lt.Quantized(np.ones((8, 8), dtype), 1.0, zero_point=zero_point)


def test_a_traced_zero_point_that_does_not_fit_gives_nan():
    def f(zeros):
        return lt.Quantized(
            np.ones((8, 2), jnp.uint4), np.ones(2), (None, 1), zero_point=zeros
        ).dequantize()

    np.testing.assert_array_equal(jax.jit(f)(np.int32([3, 300]))[0], [-2, np.nan])


@pytest.mark.parametrize("group", [16, 32, 128])
def test_fp4_ties_go_to_even(group):
    x = np.zeros((group, 1), "float32")
    x[:8, 0] = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6
    w = lt.quantize(x, E2M1, (group, 1))
    assert w.scale == 1
    np.testing.assert_array_equal(wide(w.values)[:9, 0], [0, 1, 1, 2, 2, 4, 4, 6, 0])


@every_type
@pytest.mark.parametrize("group", [16, 32, 128, None])
@pytest.mark.parametrize("source", ["bfloat16", "float32"])
@pytest.mark.each_value
def test_quantize_rounds_to_the_nearest(dtype, group, source):
    x = uneven((2, 203, 12), source)
    w = lt.quantize(x, dtype, (group, 1))
    steps = np.abs(dequantized(w) - wide(x)) / per_element(w.scale, x.shape, w.block)
    # FP4's longest step is two, and MXFP4's rule cuts values of up to eight down to six.
    assert steps.max() <= (0.57 if dtype != E2M1 else 2 if group == 32 else 1)
    assert relative_error(w.dequantize(), wide(x)) < 0.25
    assert (w.zero_point is None) == (dtype != jnp.uint4)


@pytest.mark.parametrize(
    ("dtype", "group"), [(jnp.int4, 32), (jnp.uint4, 32), (E2M1, 32), (E2M1, 16)]
)
def test_zeros_extremes_and_nan_stay_in_their_blocks(dtype, group):
    x = np.repeat(np.float32([[0, 3e38, -3e38, 1, 1]]), 2 * group, 0)
    x[0, 3:] = np.nan, np.inf
    y = np.array(lt.quantize(x, dtype, (group, 1)).dequantize())
    assert np.isnan(y[:group, 3:]).all()
    # NVFP4's one factor for the matrix leaves no range for ones beside such extremes.
    np.testing.assert_allclose(
        y[group:, : 3 if group == 16 else 5], x[group:, : 3 if group == 16 else 5], 0.2
    )
    assert np.isfinite(y[group:]).all()


@pytest.mark.parametrize(
    ("dtype", "group", "most"),
    [(jnp.int4, 128, 0.27), (jnp.uint4, 128, 0.27), (E2M1, 32, 0.29), (E2M1, 16, 0.29)],
)
@pytest.mark.parametrize("source", ["bfloat16", "float32"])
def test_its_share_of_bf16_s_bytes(dtype, group, most, source):
    w = jax.eval_shape(lambda x: lt.quantize(x, dtype, (group, 1)), shaped(512, 64, dtype=source))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(w)) <= most * 2 * 512 * 64
    assert (w.values.shape, w.scale.shape) == ((512, 64), (512 // group, 64))


def test_the_leaves_shapes_tell_every_form_apart():
    forms = []
    for dtype, group, axis, zero in itertools.product(
        (jnp.int4, jnp.uint4, E2M1), (16, 32, 128, None), (-1, -2), (None, 1)
    ):
        if dtype != E2M1 or zero is None:
            block = (group, 1) if axis == -2 else (1, group)
            scale = np.ones([256 // (extent or 256) for extent in block])
            forms.append(
                jax.eval_shape(
                    lambda s, *, d=dtype, b=block, z=zero: lt.Quantized(
                        jnp.zeros((256, 256), d), s, b, zero_point=z
                    ),
                    scale,
                )
            )
    shapes = [tuple(x.shape for x in jax.tree.leaves(form)) for form in forms]
    # A restore by position would also read the first leaves of a longer form.
    assert not any(a == b[: len(a)] for a, b in itertools.permutations(shapes, 2))


def test_equinox_restores_the_same_form_and_no_other(tmp_path):
    def made(k=192, dtype=E2M1, group=16):
        return lt.quantize(normal((k, 8)), dtype, (group, 1))

    for w, other in [(made(), made(190)), (made(190), made()), (made(group=128), made(group=96))]:
        eqx.tree_serialise_leaves(tmp_path / "w.eqx", w)
        restored = eqx.tree_deserialise_leaves(tmp_path / "w.eqx", jax.tree.map(jnp.zeros_like, w))
        np.testing.assert_array_equal(restored.dequantize(), w.dequantize())
        with pytest.raises(Exception, match=r"has changed|TreePathError|Error at leaf"):
            eqx.tree_deserialise_leaves(tmp_path / "w.eqx", other)


def test_checkpoints_pickles_and_exports(checkpointer, tmp_path):
    with cpu():
        weights = {
            form: weight(form, 2, 44, 8)[0] for form in ("uint4 act-order", "mxfp4", "nvfp4")
        }
        checkpointer.save(tmp_path / "w", weights)
        checkpointer.wait_until_finished()
        exported = export.export(jax.jit(lambda x: x), platforms=["cpu"])(weights).serialize()
        for copy in (
            checkpointer.restore(tmp_path / "w", abstract(weights)),
            pickle.loads(pickle.dumps(weights)),
            export.deserialize(exported).call(weights),
        ):
            for form, w in weights.items():
                np.testing.assert_array_equal(copy[form].dequantize(), w.dequantize())
        with pytest.raises(ValueError, match="mxfp4"):
            checkpointer.restore(
                tmp_path / "w", abstract(weights | {"mxfp4": weight("int4", 2, 44, 8)[0]})
            )


@pytest.mark.parametrize("form", ["int4", "uint4 act-order", "nvfp4", "e4m3 blocks"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_looking_up_rows(form, is_swapped):
    w, exact = weight(form, 133, 140)
    w, exact = (w.T, exact.T) if is_swapped else (w, exact)
    indices = np.int32([[0, 132, -1], [7, 7, 999]])
    assert_close(
        jax.jit(lambda w, i: w[i])(w, indices), np.asarray(jnp.asarray(exact)[indices]), 1e-6
    )
    assert_close(w[3], exact[3], 1e-6)
    assert_close(w[126:130], exact[126:130], 1e-6)


def test_indexing_a_stack_gives_a_layer():
    w, exact = weight("nvfp4", 3, 32, 8)
    assert_close(w[1].dequantize(), exact[1], 1e-6)
    with pytest.raises(IndexError, match="takes one index"):
        w[0, 1]
    with pytest.raises(TypeError, match="must hold integers"):
        w[0][np.float32([1])]
    with pytest.raises(ValueError, match=r"use \.mT"):
        _ = w.T


@pytest.mark.parametrize(
    ("form", "k"), [("uint4 act-order", 128), ("int4 columns", 12), ("int4", 200)]
)
def test_a_cut_that_changes_the_meaning_raises(form, k):
    halved = jax.tree.map(lambda x: x[:, : max(x.shape[1] // 2, 1)], weight(form, k, 8)[0])
    with pytest.raises(ValueError, match="cut or joined"):
        halved.dequantize()


@every_type
def test_quantize_keeps_explicit_shardings(dtype):
    mesh, x = make_mesh(EXPLICIT), normal((128, 16))
    with jax.set_mesh(mesh):
        w = jax.jit(lambda x: lt.quantize(x, dtype, (16, 1)))(put(mesh, x, "y,x"))
        dense, rows = w.dequantize(), w[np.int32([5, 100])]
    assert jax.tree.leaves(w)[0].sharding.spec[:2] == ("x", "y")
    assert dense.sharding.spec == jax.P("y", "x")
    with cpu():
        np.testing.assert_array_equal(dense, lt.quantize(x, dtype, (16, 1)).dequantize())
    np.testing.assert_array_equal(rows, np.asarray(dense)[[5, 100]])


def test_what_four_bits_cannot_do():
    x = normal((32, 8))
    with pytest.raises(TypeError, match="quantize has no derivative"):
        jax.grad(lambda x: lt.quantize(x, jnp.int4).dequantize().sum())(x)
    with pytest.raises(lt.UnsupportedError, match="only XLA does that"):
        lt.quantize(x, jnp.int4, implementation="kernel")
    with pytest.raises(TypeError, match="must have 8-bit values"):
        lt.sparsify(lt.quantize(lt.prune(x), jnp.int4))


@every_type
def test_two_weights_in_one_fusion_on_a_cpu(dtype):
    with cpu():
        stacks = (normal((4, 256, 256), seed=seed) for seed in range(2))
        weights = [lt.quantize(w, dtype, (32, 1), contracting_axis=-2) for w in stacks]

        def total(a, b):
            return a.dequantize().sum(0) + b.dequantize().sum(0)

        assert_close(jax.jit(total)(*weights), wide(total(*weights)), 1e-2)
