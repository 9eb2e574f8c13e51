"""`matmul` and `linear` with a `Sparse` weight: values, transformations and meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ltblas as lt
from jax_ltblas._core.options import resolve_options
from jax_ltblas._ops.matmul.arguments import Request
from jax_ltblas._ops.sparse import arrangement
from jax_ltblas._ops.sparse.products import obstacle_to_sparsity

from support.meshes import every_axis_type, every_place, make_mesh, on_handlers, put, spec
from support.numbers import (
    ACTIVATIONS,
    assert_all_close,
    assert_close,
    normal,
    small_integers,
    wide,
)
from support.programs import collectives, count, saved_arrays
from support.quantized import E4M3, INT8
from support.sparse import every_weight_type, meaning, tokens, two_of_four, weight
from support.ways import cpu, every_way, library_ways, running

ROW, COLUMN, TENSOR = (1, None), (None, 1), (None, None)


def sparse_calls(f, *arguments):
    return count("ltblas_sparse_product", f, *arguments)


@pytest.mark.each_value
@pytest.mark.parametrize("holds_weight", [False, True])
@pytest.mark.parametrize(
    ("x_type", "block", "w_type", "precision", "cause"),
    [
        ("bfloat16", None, "bfloat16", None, "lt.sparsify compresses it"),
        ("float32", None, "float32", None, "only f16, bf16, int8 and FP8"),
        ("bfloat16", None, E4M3, None, "differ in type"),
        (E4M3, (1, 16), E4M3, None, "scales vary along K"),
        (E4M3, (1, None), E4M3, "highest", "fewer bits"),
    ],
)
def test_explain_says_why_a_weight_is_made_dense(
    x_type, block, w_type, precision, cause, holds_weight
):
    x = lt.quantize(normal((8, 32)), x_type, block) if block else tokens((8, 32), x_type)
    w = lt.sparsify(weight((32, 16), w_type), implementation="xla")

    def f(x, given):
        return lt.linear(x, w if holds_weight else given, precision=precision)

    [entry] = [each for each in lt.explain(f, x, w, gpu="H100") if "made dense" in each.reason]
    assert (entry.problem, entry.implementation) == (repr(w), "xla")
    assert cause in entry.reason


def test_the_operator_takes_a_sparse_weight():
    w, x = lt.prune(small_integers((16, 8), "float32")), small_integers((3, 16), "float32", 1)
    for rows in (x, jnp.asarray(x)):
        assert_close(rows @ lt.sparsify(w), x @ np.asarray(w), 0)


@every_way
def test_one_token(way):
    w = np.tile(np.float16([[1], [1], [0], [0]]), (16, 64))
    with running(way):
        assert (lt.matmul(np.ones((1, 64), "float16"), lt.sparsify(w)) == 32).all()


@pytest.mark.each_value
@library_ways
@every_weight_type
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 17, 35), (130, 96, 160), (1030, 40, 520)])
def test_any_size(way, dtype, m, n, k):
    x, w = tokens((m, k), dtype), weight((k, n), dtype)
    with running(way):
        result = lt.matmul(x, lt.sparsify(w))
        assert result.dtype == (dtype if dtype == "float16" else "bfloat16")
        assert_close(result, meaning(x) @ meaning(w), 2**-8)


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "blocks", "result"),
    [
        ("bfloat16", (None, None), None),
        ("float16", (None, None), None),
        (INT8, (TENSOR, COLUMN), "bfloat16"),
        (INT8, (TENSOR, TENSOR), "float16"),
        (INT8, (TENSOR, COLUMN), "float32"),
        (INT8, (ROW, COLUMN), "float16"),
        (E4M3, (TENSOR, TENSOR), "bfloat16"),
        (E4M3, (ROW, COLUMN), "float32"),
    ],
    ids=str,
)
def test_scales_bias_and_activation(way, dtype, blocks, result, activation):
    x, w = tokens((24, 72), dtype, blocks[0]), weight((72, 40), dtype, blocks[1])
    layer = functools.partial(lt.linear, activation=activation, preferred_element_type=result)
    with running(way):
        sparse, jitted = lt.sparsify(w), jax.jit(lambda *operands: layer(*operands))
        # A cached plan must see the second bias.
        biases = [jnp.asarray(small_integers((40,), result or dtype, seed)) for seed in (1, 2)]
        for bias in biases:
            y = jitted(x, sparse, bias)
            assert y.dtype == (result or dtype)
            assert_close(y, ACTIVATIONS[activation](meaning(x) @ meaning(w) + wide(bias)))


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize(
    ("x_shape", "stack"),
    [
        ((8,), ()),
        ((2, 3, 8), ()),
        ((8,), (2, 3)),
        ((5, 8), (2,)),
        ((2, 5, 8), (2,)),
        ((4, 1, 2, 5, 8), (3, 1)),
        ((2, 0, 8), (2,)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "block"), [("bfloat16", None), (INT8, TENSOR), (INT8, ROW)])
def test_stacks_broadcast_as_in_matmul(way, x_shape, stack, dtype, block):
    x, w = tokens(x_shape, dtype, block), weight((*stack, 8, 6), dtype)
    with running(way):
        # An empty x leaves only this launch, which a cached program's CUDA graph would not count.
        sparse = jax.block_until_ready(jax.jit(lambda w: lt.sparsify(w))(w))
        assert_close(lt.matmul(x, sparse), meaning(x) @ meaning(w))


@every_way
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 4, 4)], ids=str)
def test_an_empty_weight(way, shape):
    x, w = tokens((3, shape[-2])), two_of_four(shape)
    with running(way, empty=True):
        np.testing.assert_array_equal(wide(lt.matmul(x, lt.sparsify(w))), wide(x) @ wide(w))


@library_ways
def test_tokens_beyond_one_call(way, monkeypatch):
    if way == "replay":
        monkeypatch.setattr(arrangement, "_MOST_TOKENS", 1000)
    x, w = tokens((2_100_003 if way == "ffi" else 2_103, 4), "float16"), weight((4, 2), "float16")
    with running(way), lt.options(on_miss="heuristic"):
        np.testing.assert_array_equal(lt.matmul(x, lt.sparsify(w)), wide(x) @ wide(w))


DENSE_PATHS = {
    "wider tokens": (lambda: tokens((3, 40), "float32"), "bfloat16", {}),
    "wider result": (lambda: tokens((3, 40)), "bfloat16", {"preferred_element_type": "float32"}),
    "weight only": (lambda: tokens((3, 40)), INT8, {}),
    "tokens only": (lambda: tokens((3, 40), INT8), "bfloat16", {}),
    "two types": (lambda: tokens((3, 40), E4M3), INT8, {}),
    "blocks": (lambda: lt.quantize(tokens((3, 40)), E4M3, (1, 16), implementation="xla"), E4M3, {}),
    "exact sums": (lambda: tokens((3, 40), E4M3), E4M3, {"precision": "highest"}),
}


@pytest.mark.each_value
@pytest.mark.parametrize("name", DENSE_PATHS)
@pytest.mark.parametrize("way", ["xla", "auto", "replay"])
def test_what_the_library_lacks_takes_the_dense_path(way, name):
    make, dtype, keywords = DENSE_PATHS[name]
    x, w = make(), weight((40, 8), dtype)
    with running(way), lt.options(implementation="xla" if way == "xla" else "auto"):
        sparse = lt.sparsify(w, implementation="ffi" if way == "replay" else None)
        result, expected = (lt.matmul(x, each, **keywords) for each in (sparse, w))
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(wide(result), wide(expected))


# At the second depth, a short last group makes 2**17 terms, each of up to 2**14.
@pytest.mark.parametrize(("depth", "is_sparse"), [(2**18 - 3, True), (2**18 - 2, False)])
def test_int8_sums_that_could_overflow_take_the_dense_path(depth, is_sparse):
    with running("replay"):
        w = jax.block_until_ready(lt.sparsify(weight((depth, 1), INT8)))
        request, options = Request.of(None, None, None), resolve_options(None)
        assert (
            not obstacle_to_sparsity(tokens((1, depth), INT8), w, request, options)
        ) == is_sparse


@pytest.mark.gpu
def test_sums_keep_their_width():
    halves = np.tile(np.repeat(np.float16([32, -32]), 8192), (16, 1))
    w = np.tile(np.float16([[1], [0], [1], [0]]), (4096, 16))
    full = [lt.Quantized(127 * each.astype("int8"), 2.0**-10) for each in (halves != 0, w)]
    with running("ffi"):
        assert not lt.matmul(halves, lt.sparsify(w)).any()
        for result in ("float32", "float16"):
            y = lt.matmul(full[0], lt.sparsify(full[1]), preferred_element_type=result)
            assert_close(y, np.full((16, 16), 127**2 / 128), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sign", "precision", "bound"), [(1, None, 5e-3), (abs, None, 5e-3), (abs, "highest", 1e-3)]
)
def test_fp8_sums_are_as_accurate_as_the_docs_say(sign, precision, bound):
    x, w = (
        normal(shape) if sign == 1 else abs(normal(shape)) for shape in ((256, 4096), (4096, 256))
    )
    x, w = (
        lt.Quantized(each.astype(jnp.dtype(E4M3)), 1.0) for each in (x, np.asarray(lt.prune(w)))
    )
    with running("ffi"):
        y = lt.matmul(x, lt.sparsify(w), precision=precision, preferred_element_type="float32")
        assert_close(y, meaning(x) @ meaning(w), bound)


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize("dtype", ["bfloat16", INT8])
def test_stacked_layers_under_scan_and_vmap(way, dtype):
    x, w, bias = tokens((5, 32), dtype), weight((3, 32, 24), dtype), small_integers((3, 24))
    layer = functools.partial(lt.linear, x, activation="relu")
    expected = np.maximum(meaning(x) @ meaning(w) + bias[:, None], 0)
    with running(way):
        for sparse in (lt.sparsify(w), jax.jit(jax.vmap(lt.sparsify))(w)):
            assert_close(jax.jit(jax.vmap(layer))(sparse, bias), expected)
            assert_close(lax.map(lambda each: layer(*each), (sparse, bias)), expected)


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize(("dtype", "block"), [("bfloat16", None), (INT8, TENSOR), (INT8, ROW)])
def test_mapped_tokens_share_one_weight(way, dtype, block):
    x, w = tokens((2, 3, 5, 32), dtype, block), weight((2, 32, 8), dtype)
    f = jax.vmap(jax.vmap(lt.matmul, (0, None)))
    g = jax.vmap(jax.vmap(lt.matmul), (1, None), 1)
    with running(way):
        sparse = lt.sparsify(w)
        for each in (f, g):
            assert_close(each(x, sparse), meaning(x) @ meaning(w)[:, None])
        assert "u8[3," not in str(jax.make_jaxpr(g)(x, sparse))


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_reach_x_and_the_bias(way, activation):
    x, w, bias = (
        normal((2, 5, 40), "float16"),
        weight((40, 24), "float16") / 4,
        normal((24,), "float16"),
    )

    def derivatives(w):
        f = functools.partial(lambda x, bias: lt.linear(x, w, bias, activation=activation))
        gradient = jax.grad(lambda *each: (f(*each).astype("float32") ** 2).mean(), (0, 1))
        return jax.jit(lambda *each: [jax.jvp(g, each, each) for g in (f, gradient)])(x, bias)

    with running("xla"):
        expected = jax.device_get(derivatives(w.astype("float16")))
    with running(way):
        assert_all_close(derivatives(lt.sparsify(w.astype("float16"))), expected, 1e-2)


@pytest.mark.each_value
@every_way
@pytest.mark.parametrize("dtype", [INT8, E4M3])
def test_gradients_with_an_8_bit_weight(way, dtype):
    x, w, bias = tokens((5, 32), dtype, ROW), weight((32, 8), dtype), normal((8,))

    def loss(scale, bias, dense, w):
        quantized = lt.Quantized(x.values, scale, ROW)
        y = lt.linear(quantized, w, bias, activation="relu", preferred_element_type="float32")
        return (y + lt.matmul(dense, w)).sum()

    arguments = x.scale, bias, normal((5, 32), "bfloat16")
    with running("xla"):
        expected = jax.device_get(
            jax.grad(loss, (0, 1, 2))(*jax.device_get(arguments), jax.device_get(w))
        )
    with running(way):
        assert_all_close(jax.jit(jax.grad(loss, (0, 1, 2)))(*arguments, lt.sparsify(w)), expected)


@library_ways
def test_a_product_is_a_linear_function(way):
    x, w, cotangent = tokens((3, 40)), weight((40, 8)), tokens((3, 8))
    with running(way):
        sparse = lt.sparsify(w)
        transposed = jax.linear_transpose(lambda x: lt.matmul(x, sparse), x)
        assert_close(*transposed(cotangent), wide(cotangent) @ wide(w).T)


@every_way
def test_a_bias_that_cancels_meets_unrounded_sums(way):
    x = lt.Quantized(np.int8([[100, 30]] * 2), np.ones(2, "float32"), ROW)
    w = lt.Quantized(np.int8([[100], [1]]), 1.0)
    with running(way):
        assert (lt.linear(x, lt.sparsify(w), np.float32([-9984])) == 46).all()


@pytest.mark.gpu
@pytest.mark.alone
def test_past_2_to_the_31_elements():
    with running("ffi"), lt.options(on_miss="heuristic"):
        w = lt.sparsify(lt.prune(jnp.ones((16, 2080), "bfloat16")))
        all_right = jax.jit(lambda x, w: (lt.matmul(x, w) == 8).all())
        assert all_right(jnp.ones((2**20, 16), "bfloat16"), w)


@library_ways
def test_a_gradient_saves_no_dense_weight_and_a_product_makes_none(way):
    x, w = tokens((8, 64)), weight((64, 48))
    with running(way):
        sparse = jax.block_until_ready(lt.sparsify(w))
        assert saved_arrays(lambda x: lt.matmul(x, sparse), x, size=64 * 48) == 0
        assert sparse_calls(lt.matmul, x, sparse) == 1
        assert count("ltblas_sparse_compress", lt.matmul, x, sparse) == 0


@library_ways
def test_a_wrong_shape_names_both_operands(way):
    with running(way):
        sparse = jax.block_until_ready(lt.sparsify(weight((2, 8, 4))))
        with pytest.raises(TypeError, match=r"matmul\(a: bfloat16\[3,7\], b: .*\[2,8,4\]"):
            lt.matmul(tokens((3, 7)), sparse)
        with pytest.raises(ValueError, match=r"w must be a matrix \[K, N\]"):
            lt.linear(tokens((3, 8)), sparse)


@pytest.mark.each_value
@every_place
@every_axis_type
@pytest.mark.parametrize(("dtype", "block"), [("bfloat16", None), (INT8, ROW)])
def test_sharded_tokens_are_not_gathered(place, axis_type, dtype, block):
    mesh = make_mesh(axis_type, place)
    x, w, bias = tokens((4, 8, 32), dtype, block), weight((32, 24), dtype), small_integers((24,))
    expected = meaning(x) @ meaning(w) + bias

    def f(x, w, bias):
        if dtype == INT8:
            return [lt.linear(x, w, bias)]
        y, pullback = jax.vjp(lambda x: lt.linear(x, w, bias), x)
        return y, *pullback(y)

    with jax.set_mesh(mesh), on_handlers(place):
        arguments = put(mesh, x, "x,y"), lt.sparsify(put(mesh, w, "")), put(mesh, bias, "")
        program = jax.jit(f).lower(*arguments).compile()
        results = jax.device_get(program(*arguments))
    assert_all_close(results, [expected, expected @ meaning(w).T][: len(results)])
    assert collectives(program) == {}


@every_place
@every_axis_type
def test_a_sharded_stack_is_not_gathered(place, axis_type):
    mesh, x, w = make_mesh(axis_type, place), tokens((4, 8, 32)), weight((4, 32, 24))
    with jax.set_mesh(mesh), on_handlers(place):
        arguments = put(mesh, x, "y,x"), put(mesh, w, "y")
        program = (
            jax.jit(lambda x, w: lt.matmul(x, lt.sparsify(lt.prune(w)))).lower(*arguments).compile()
        )
        assert_close(program(*arguments), wide(x) @ wide(w))
    assert collectives(program) == {}


@every_place
@pytest.mark.parametrize("dtype", ["bfloat16", INT8])
def test_each_device_has_its_own_columns_under_shard_map(place, dtype):
    mesh, x, w = make_mesh(place=place), tokens((4, 32), dtype), weight((32, 24), dtype)
    mapped = functools.partial(jax.shard_map, mesh=mesh)
    compress = mapped(lt.sparsify, in_specs=spec("_,y"), out_specs=spec("_,y"))
    multiply = mapped(lt.matmul, in_specs=(spec(""), spec("_,y")), out_specs=spec("_,y"))
    x, w = jax.device_get((x, w))
    with on_handlers(place):
        assert_close(jax.jit(multiply)(x, jax.jit(compress)(w)), meaning(x) @ meaning(w))


@every_axis_type
def test_the_portable_form_on_a_mesh(axis_type):
    mesh, x, w = make_mesh(axis_type), tokens((8, 32)), weight((32, 24))
    with cpu(), jax.set_mesh(mesh):
        arguments = put(mesh, x, "xy"), put(mesh, lt.sparsify(lt.prune(put(mesh, w, "x,y"))), "")
        program = jax.jit(lt.matmul).lower(*arguments).compile()
        assert_close(program(*arguments), wide(x) @ wide(w))
    assert collectives(program) == {}
