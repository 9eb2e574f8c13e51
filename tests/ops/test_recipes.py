"""`quantized_ragged_dot`, and `recipe=` on `mlp` and `moe`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import jax_ltblas as lt

from support.fused import exact_mlp, run, ways, with_gradients
from support.meshes import every_axis_type, make_mesh, put
from support.numbers import normal, relative_error, wide
from support.quantized import ALONG_ROW, COLUMN, E4M3, RECIPES, ROW, SQUARE, rounded, uneven
from support.ragged import exact_rows, exact_step, row_ranges
from support.ways import cpu, running

GROUPED = "fp8_row", "fp8_block"
grouped_recipes = pytest.mark.parametrize("recipe", GROUPED)
# Of a whole step, against the unquantised one.
ROUNDING = 0.1


def assert_near(actual, expected, limit=ROUNDING):
    for each, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert each.shape == wanted.shape
        assert relative_error(each, wide(wanted)) < limit


def ragged_step(recipe, sizes, offset=None):
    dot = lt.quantized_ragged_dot(recipe)
    return with_gradients(lambda x, w: dot(x, w, sizes, group_offset=offset))


@pytest.mark.each_value
@ways
@grouped_recipes
@pytest.mark.parametrize("offset", [None, 1])
@pytest.mark.parametrize(("dtype", "n", "k"), [("bfloat16", 384, 256), ("float32", 131, 270)])
def test_all_three_ragged_products_follow_the_recipe(dtype, n, k, offset, recipe, way):
    sizes = np.int32([90, 0, 300, 7, 128, 40][: 4 if offset is None else 6])
    dy, x, w = uneven((600, n), dtype), normal((600, k), dtype), uneven((4, k, n), dtype)
    results = run(way, "ltblas_quantize_tokens", ragged_step(recipe, sizes, offset), dy, x, w)
    left, right = (ROW, COLUMN) if recipe == "fp8_row" else (ALONG_ROW, SQUARE)

    def by_rows(x, w):
        return exact_rows(rounded(x, E4M3, left), rounded(w, E4M3, right), sizes, offset or 0)

    dw = np.zeros(w.shape)
    for group, rows in enumerate(row_ranges(sizes, 600, 4, offset or 0)):
        if len(x[rows]):
            dw[group] = rounded(x[rows].T, E4M3, ALONG_ROW) @ rounded(dy[rows].T, E4M3, ALONG_ROW).T
    assert [each.dtype for each in results] == [dtype] * 3
    assert_near(results, (by_rows(x, w), by_rows(dy, w.mT), dw), 8e-3 if n == 384 else 2e-3)
    assert not results[2][1 - (offset or 0)].any()


@pytest.mark.each_value
@ways
@grouped_recipes
@pytest.mark.parametrize("factor", [1e9, 1e-9, np.nan])
def test_no_scale_is_shared_between_two_experts_tokens(factor, recipe, way):
    sizes, (dy, x), w = np.int32([70, 30, 50]), normal((2, 160, 32)), normal((3, 32, 32))
    is_other = ((np.arange(160) < 70) | (np.arange(160) >= 100))[:, None]
    step = functools.partial(run, way, "ltblas_gemm", ragged_step(recipe, sizes))
    changed = step(*(np.where(is_other, each * np.float32(factor), each) for each in (dy, x)), w)
    np.testing.assert_array_equal(changed[2][1], step(dy, x, w)[2][1])
    assert not changed[0][150:].any()
    assert not changed[1][150:].any()


@pytest.mark.each_value
@ways
@grouped_recipes
def test_large_tokens_without_a_cotangent_do_not_spoil_an_experts_gradient(recipe, way):
    sizes, (dy, x), w = np.int32([24, 40]), normal((2, 64, 32)), normal((2, 32, 32))
    x[:4], dy[:4] = 1e7, 0
    dw = run(way, "ltblas_gemm", ragged_step(recipe, sizes), dy, x, w)[2]
    assert_near(dw[0], exact_step(x, w, sizes, dy)[2][0], 0.05)


def mlp_weights(names, d, f, n, dtype):
    shapes = {
        "w_up": (d, f),
        "w_gate": (d, f),
        "w_down": (f, n),
        "up_bias": (f,),
        "down_bias": (n,),
    }
    return {
        name: (normal(shapes[name], seed=seed) / np.sqrt(shapes[name][0])).astype(jnp.dtype(dtype))
        for seed, name in enumerate(("w_up", "w_down", *names))
    }


@pytest.mark.each_value
@ways
@grouped_recipes
@pytest.mark.parametrize(
    ("activation", "names", "dtype"),
    [
        ("silu", ["w_gate"], "bfloat16"),
        ("gelu", ["up_bias", "down_bias"], "float16"),
        ("gelu", ["w_gate", "up_bias"], "float32"),
    ],
)
def test_an_mlp_and_its_gradients(activation, names, dtype, recipe, way):
    weights = mlp_weights(names, 200, 272, 72, dtype)
    dy, x = normal((2, 150, 72), dtype), normal((2, 150, 200), dtype)

    def layer(x, weights):
        return lt.mlp(x, **weights, activation=activation, recipe=recipe)

    results = run(way, "ltblas_scaled_hidden", with_gradients(layer), dy, x, weights)
    assert_near(results, exact_mlp(activation, dy, x, weights))
    assert {each.dtype for each in jax.tree.leaves(results)} == {jnp.dtype(dtype)}
    np.testing.assert_array_equal(run(way, "ltblas_scaled_hidden", layer, x, weights), results[0])
    assert_near(results, run("xla", "", with_gradients(layer), dy, x, weights), 0.04)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("place", ["odd width", "vmap", "scan", "no tokens"])
def test_every_recipe_serves_an_mlp(place, recipe):
    weights = mlp_weights(["w_gate", "down_bias"], 40, 50, 40, "float32")
    dy, x = normal((2, 3, 0 if place == "no tokens" else 20, 40))

    def layer(x, weights):
        f = functools.partial(lt.mlp, **weights, activation="silu", recipe=recipe)
        return {"vmap": jax.vmap(f), "scan": lambda x: jax.lax.map(jax.checkpoint(f), x)}.get(
            place, f
        )(x)

    results = jax.jit(with_gradients(layer))(dy, x, weights)
    if x.size:
        assert_near(results, exact_mlp("silu", dy, x, weights), 0.13)
    else:
        assert not any(each.any() for each in jax.tree.leaves(results))


def test_an_mlps_backward_pass_keeps_only_its_pre_activations_wide():
    weights, x = mlp_weights(["w_gate"], 128, 256, 128, "bfloat16"), normal((512, 128), "bfloat16")
    _, pullback = jax.vjp(jax.jit(lambda x, w: lt.mlp(x, **w, recipe="fp8_block")), x, weights)
    large = [each for each in jax.tree.leaves(pullback) if each.size > 4096]
    assert [each.shape for each in large if each.dtype != E4M3] == [(512, 256)] * 2


def moe_case(tokens=300):
    keys = {"w_gate": (5, 64, 144), "w_up": (5, 64, 144), "w_down": (5, 144, 64)}
    weights = {
        name: normal(shape, "bfloat16", i) / 8 for i, (name, shape) in enumerate(keys.items())
    }
    experts = np.random.default_rng(0).choice([-1, 0, 0, 1, 3, 4, 5], (tokens, 2))
    dy, x = normal((2, tokens, 64), "bfloat16")
    return experts, (dy, x, normal((tokens, 2)), weights)


def moe_step(experts, recipe):
    return with_gradients(lambda x, gates, w: lt.moe(x, experts, gates, **w, recipe=recipe))


@pytest.mark.each_value
@ways
@grouped_recipes
def test_a_layer_of_experts_and_its_gradients(recipe, way):
    experts, arrays = moe_case()
    results = run(way, "ltblas_scaled_hidden", moe_step(experts, recipe), *arrays)
    assert_near(results, run("xla", "", moe_step(experts, None), *arrays))
    assert not any(each[2].any() for each in results[3].values())


@every_axis_type
@pytest.mark.parametrize("layer", ["mlp", "moe"])
def test_sharded_tokens(layer, axis_type):
    mesh, (experts, (dy, x, gates, weights)) = make_mesh(axis_type), moe_case(64)

    def step(recipe, experts, dy, x, gates):
        if layer == "moe":
            return moe_step(experts, recipe)(dy, x, gates, weights)
        first = {name: w[0] for name, w in weights.items()}
        return with_gradients(lambda x, w: lt.mlp(x, **w, recipe=recipe))(dy, x, first)

    expected = jax.jit(step, static_argnums=0)(None, experts, dy, x, gates)
    with jax.set_mesh(mesh):
        placed = (put(mesh, each, "xy,_") for each in (experts, dy, x, gates))
        assert_near(jax.jit(step, static_argnums=0)("fp8_block", *placed), expected)


@pytest.mark.parametrize("layer", ["ragged", "moe"])
def test_a_gradient_exports_with_symbolic_tokens(layer):
    def loss(x, w):
        if layer == "ragged":
            return lt.quantized_ragged_dot("fp8_block")(x, w, np.int32([10, 140])).sum()
        return lt.moe(x, (x[:, :1] > 0).astype("int32"), x[:, 1:2], w, w, recipe="fp8_row").sum()

    step, x, w = jax.jit(jax.grad(loss, (0, 1))), normal((160, 16)), normal((2, 16, 16))
    tokens = jax.ShapeDtypeStruct(export.symbolic_shape("tokens, 16"), x.dtype)
    with cpu():
        exported = export.export(step, platforms=["cpu", "cuda"])(tokens, w)
        for actual, expected in zip(exported.call(x, w), step(x, w), strict=True):
            assert relative_error(actual, wide(expected)) < 0.01


def test_errors_and_pickles():
    x, w, sizes = normal((4, 8)), normal((1, 8, 8)), np.int32([4])
    dot = lt.quantized_ragged_dot("fp8_row")
    assert pickle.loads(pickle.dumps(dot)) == dot != lt.quantized_ragged_dot("fp8_block")
    with pytest.raises(
        ValueError, match="quantized_ragged_dot: recipe must be one of 'fp8_row', 'f"
    ):
        lt.quantized_ragged_dot("int8_row")
    with pytest.raises(TypeError, match="must be real floats"):
        dot(x.astype(int), w.astype(int), sizes)
    with pytest.raises(ValueError, match=r"moe: recipe must be one of .* not 'fp8_tensor'"):
        lt.moe(x, sizes[None].repeat(4, 0), x[:, :1], w, w, recipe="fp8_tensor")
    with pytest.raises(
        TypeError, match=r"mlp: recipe quantises dense weights .* w_down is Quantized"
    ):
        lt.mlp(x, w[0], lt.quantize(w[0], E4M3), recipe="fp8_row")


@pytest.mark.parametrize("way", ["xla", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_small_expert_model_trains_as_in_bf16(way):
    rng, optimiser = np.random.default_rng(0), optax.adam(optax.cosine_decay_schedule(1e-2, 150))
    shapes = {"router": (32, 4), "w_gate": (4, 32, 32), "w_up": (4, 32, 32), "w_down": (4, 32, 32)}
    teacher, start = (
        {n: np.float32(rng.standard_normal(s) / 32**0.5) for n, s in shapes.items()} for _ in "ab"
    )

    def model(weights, x, recipe=None):
        w = {name: each.astype("bfloat16") for name, each in weights.items()}
        gates, experts = jax.lax.top_k(jax.nn.softmax(x @ w.pop("router")), 2)
        return lt.moe(x, experts, gates, **w, recipe=recipe).astype("float32")

    @functools.partial(jax.jit, static_argnums=0)
    def losses(recipe, xs, noise):
        def step(state, batch):
            x, target = batch[0], model(teacher, batch[0]) + 0.2 * batch[1]
            loss, gradients = jax.value_and_grad(
                lambda w: ((model(w, x, recipe) - target) ** 2).mean()
            )(state[0])
            updates, moments = optimiser.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), loss

        return jax.lax.scan(step, (start, optimiser.init(start)), (xs, noise))[1]

    data = normal((150, 128, 32), "bfloat16"), normal((150, 128, 32), seed=1)
    with running(way):
        expected, *found = (np.asarray(losses(recipe, *data)) for recipe in (None, *GROUPED))
    assert expected[-20:].mean() < 0.7 * expected[0]
    assert [x[-20:].mean() for x in found] == pytest.approx([expected[-20:].mean()] * 2, rel=0.02)


MATCHING = {
    "fp8_row": {"quantize": E4M3},
    "fp8_block": {"quantize": E4M3, "block": SQUARE},
    "fp8_tensor": {"quantize": E4M3, "block": (None, None)},
    "int8_row": {"quantize": "int8"},
}


@pytest.mark.each_value
@pytest.mark.parametrize("way", ["xla", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, None])
@pytest.mark.parametrize("kind", ["Linear", "LinearGeneral", "GELU"])
def test_a_layer_is_served_with_the_bits_that_it_was_trained_with(kind, dtype, recipe, way):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    keywords = {"dtype": dtype, "bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    with running(way):
        if kind == "LinearGeneral":
            trained = nnx.LinearGeneral((3, 96), (4, 80), axis=(-2, -1), **keywords)
        else:
            trained = lt.nnx.Linear(
                288, 320, activation="gelu" if kind == "GELU" else None, **keywords
            )
        x, served = uneven((2, 70, *np.ravel(trained.in_features))), nnx.clone(trained)
        lt.nnx.convert(trained, recipe=recipe)
        lt.nnx.convert(served, **MATCHING[recipe], quantize_inputs=True)
        expected = jax.jit(lambda layer, x: layer(x))(served, x)
        np.testing.assert_array_equal(jax.jit(lambda layer, x: layer(x))(trained, x), expected)
        y, pullback = jax.jit(lambda layer, x: jax.vjp(lambda layer: layer(x), layer))(trained, x)
        np.testing.assert_array_equal(y, expected)
        [gradients] = pullback(jnp.ones_like(y))
    assert kind == "GELU" or (gradients.bias[...] == 140).all()
