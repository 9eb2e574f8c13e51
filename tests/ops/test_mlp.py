"""`mlp` and `moe`. The contract suite has their transformations."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._ops.mlp.kernel import StepProblem

from support.fused import exact_mlp, run, ways, with_gradients
from support.meshes import EXPLICIT, as_on_cuda, every_axis_type, make_mesh, put, spec
from support.numbers import (
    ACTIVATIONS,
    assert_all_close,
    assert_close,
    normal,
    small_integers,
    wide,
)
from support.programs import collectives, lower_for_cuda, saved_arrays, shaped
from support.replay import replayed_calls
from support.ways import running
from support.weights import weight

BF16, F16, KERNEL = "bfloat16", "float16", "ltblas_hidden"


def operands(tokens, width, hidden, dtype, is_gated, *experts):
    """The pre-activations are exact, so none falls on the other side of ReLU's kink."""
    shapes = {"w_up": (width, hidden), "w_down": (hidden, width)} | (
        {"w_gate": (width, hidden)} if is_gated else {}
    )
    if not experts:
        shapes |= {"up_bias": (hidden,), "down_bias": (width,)}
    weights = {
        name: (small_integers((*experts, *shape), seed=seed) / 32).astype(jnp.dtype(dtype))
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return normal((*tokens, width), dtype), small_integers((*tokens, width), dtype), weights


def step_of(activation, change=lambda weights: weights):
    return with_gradients(lambda x, weights: lt.mlp(x, **change(weights), activation=activation))


@ways
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.each_value
def test_values_and_gradients(way, activation, is_gated, dtype):
    arrays = operands((141,), 44, 328, dtype, is_gated)
    assert_all_close(run(way, KERNEL, step_of(activation), *arrays), exact_mlp(activation, *arrays))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "is_gated"), [("relu", False), ("gelu", False), ("silu", True), ("gelu", True)]
)
@pytest.mark.parametrize("index", range(4))
@pytest.mark.every_case
def test_every_tiling_on_many_tiles(activation, is_gated, index):
    arrays, configs = operands((5003,), 136, 2056, BF16, is_gated), StepProblem.configs
    with mock.patch.object(StepProblem, "configs", lambda each: (configs(each) * 4)[index:]):
        results = run("kernel", KERNEL, step_of(activation), *arrays)
    assert_all_close(results, exact_mlp(activation, *arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_long_k_leaves_whole_tiles_to_the_spare_warps(is_gated):
    dy, x, weights = operands((300,), 2056, 264, BF16, is_gated)
    arrays = dy, (x / 8).astype(x.dtype), weights
    assert_all_close(run("kernel", KERNEL, step_of("gelu"), *arrays), exact_mlp("gelu", *arrays))


@ways
@pytest.mark.parametrize("names", [("w_up", "w_gate", "w_down"), ("w_gate",)])
@pytest.mark.each_value
def test_transposed_weights(way, names):
    def flipped(weights):
        return {name: each.T if name in names else each for name, each in weights.items()}

    dy, x, weights = operands((40,), 24, 48, BF16, True)
    y, dx, gradients = run(way, KERNEL, step_of("silu", flipped), dy, x, flipped(weights))
    assert_all_close((y, dx, flipped(gradients)), exact_mlp("silu", dy, x, weights))


@ways
@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_huge_and_nan_tokens_stay_in_their_rows(way, activation):
    x = np.repeat([[1e4], [-1e4], [np.nan], [1]], 8, 1).astype(jnp.bfloat16)
    weights = dict.fromkeys(("w_up", "w_down"), np.eye(8, dtype=x.dtype))
    arrays = np.ones_like(x), x, weights
    exact = [
        np.where(np.isnan(wide(x)), np.nan, each) for each in exact_mlp(activation, *arrays)[:2]
    ]
    for result, expected in zip(
        run(way, KERNEL, step_of(activation), *arrays), exact, strict=False
    ):
        np.testing.assert_allclose(wide(result), expected, 2e-2)


@pytest.mark.parametrize(
    "way",
    [
        "xla",
        "replay",
        pytest.param("ffi", marks=pytest.mark.gpu),
        pytest.param("kernel", marks=pytest.mark.gpu),
    ],
)
def test_silu_in_linear_and_gemm(way):
    def both(x, w, bias):
        return lt.gemm(x, w, bias=bias, activation="silu"), jax.grad(
            lambda x: lt.linear(x, w, bias, activation="silu").astype("float32").sum()
        )(x)

    _, x, weights = operands((32,), 16, 16, BF16, False)
    w, bias = weights["w_up"], weights["up_bias"]
    exact = exact_mlp(
        "silu", np.ones((32, 16)), x, {"w_up": w, "up_bias": bias, "w_down": np.eye(16)}
    )
    with running(way):
        assert_all_close(jax.device_get(jax.jit(both)(x, w, bias)), exact[:2])


@pytest.mark.parametrize("way", ["replay", pytest.param("ffi", marks=pytest.mark.gpu)])
def test_silu_after_fp8_and_sparse_products(way):
    x, w = small_integers((16, 32)), small_integers((32, 16))
    w[::4] = w[1::4] = 0

    def both(x, w):
        a, b = (lt.Quantized(each.astype(jnp.float8_e4m3fn), 0.5) for each in (x, w))
        sparse = lt.sparsify((w / 4).astype(BF16))
        return [lt.linear(*pair, activation="silu") for pair in ((a, b), (x.astype(BF16), sparse))]

    with running(way):
        assert_all_close(jax.device_get(jax.jit(both)(x, w)), [ACTIVATIONS["silu"](x @ w / 4)] * 2)


@pytest.mark.parametrize("way", ["xla", pytest.param("kernel", marks=pytest.mark.gpu)])
def test_quantized_weights(way):
    (up, exact_up), (down, exact_down) = weight("int4", 64, 32), weight("nvfp4", 32, 64)
    dy, x, _ = operands((5,), 64, 32, BF16, False)
    step = with_gradients(lambda x: lt.mlp(x / 8, up, down, w_gate=up, activation="silu"))
    y, dx, _ = exact_mlp(
        "silu", dy, x / 8, {"w_up": exact_up, "w_gate": exact_up, "w_down": exact_down}
    )
    assert_all_close(run(way, "ltblas_few_rows", step, dy, x), (y, dx / 8))


@pytest.mark.parametrize(
    ("activation", "is_gated", "kept"), [("relu", False, 1), ("gelu", False, 2), ("silu", True, 3)]
)
def test_a_gradient_keeps_the_hidden_values_and_what_their_slope_needs(activation, is_gated, kept):
    _, x, weights = operands((5,), 8, 24, BF16, is_gated)

    def f(x, weights):
        return lt.mlp(x, **weights, activation=activation)

    assert saved_arrays(f, x, weights, size=5 * 24) == kept
    assert saved_arrays(jax.checkpoint(f), x, weights, size=5 * 24) == 0
    for policy in (lt.dots_saveable, jax.checkpoint_policies.dots_with_no_batch_dims_saveable):
        assert (
            saved_arrays(jax.checkpoint(f, policy=policy), x, weights, size=5 * 24) == 1 + is_gated
        )


@pytest.mark.parametrize(("tokens", "launches"), [(16384, 2), (16, 0)])
def test_the_default_fuses_many_tokens_and_copies_no_transpose(tokens, launches):
    def step(x, w):
        return jax.grad(lambda x, w: lt.mlp(x, w.T, w, w_gate=w.T).astype("float32").var(), (0, 1))(
            x, w
        )

    text = lower_for_cuda(
        step, shaped(tokens, 1024), shaped(3072, 1024), implementation="auto"
    ).text
    assert text.count(f'name = "{KERNEL}"') == launches


@every_axis_type
def test_split_tokens_and_hidden_values_gather_nothing(axis_type):
    mesh, (dy, x, weights) = make_mesh(axis_type), operands((4, 6), 16, 64, BF16, True)
    splits = {"w_gate": "_,y", "w_up": "_,y", "up_bias": "y", "w_down": "y", "down_bias": ""}
    with jax.set_mesh(mesh), as_on_cuda("kernel"):
        arrays = (
            put(mesh, dy, "x"),
            put(mesh, x, "x"),
            {n: put(mesh, w, splits[n]) for n, w in weights.items()},
        )
        replayed_calls.clear()
        program = jax.jit(step_of("silu")).lower(*arrays).compile()
        assert_all_close(program(*arrays), exact_mlp("silu", dy, x, weights))
    assert replayed_calls.count(KERNEL) == 2
    assert set(collectives(program)) == {"all-reduce"}


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"activation": None}, ValueError, "activation must be 'relu', 'gelu' or 'silu'"),
        ({"w_gate": np.ones((4, 7))}, ValueError, r"w_gate must have the shape \(4, 8\)"),
        ({"w_down": np.ones((2, 8, 4))}, ValueError, r"w_down \[F, N\]"),
        ({"up_bias": np.ones(4)}, ValueError, r"up_bias must have the shape \(8,\)"),
        ({"w_up": None}, TypeError, "w_up must be an array"),
        ({"x": np.ones(4, "complex64")}, TypeError, "must give a real float"),
    ],
)
def test_bad_arguments(changes, error, text):
    with pytest.raises(error, match=text):
        lt.mlp(**{"x": np.ones(4), "w_up": np.ones((4, 8)), "w_down": np.ones((8, 4))} | changes)


def routed(tokens, width, hidden, count, is_gated=True, chosen=3):
    """Some choices name no expert, and some tokens name one twice. The last expert has no token."""
    dy, x, weights = operands(tokens, width, hidden, BF16, is_gated, count)
    experts = np.random.default_rng(0).integers(-1, count, (*tokens, chosen))
    experts[experts == count - 1] = count
    return experts, dy, x, normal(experts.shape, BF16), weights


def moe_step(activation, experts, *arrays):
    def f(x, gates, weights):
        return lt.moe(x, experts, gates, **weights, activation=activation)

    return with_gradients(f)(*arrays)


def exact_moe(activation, experts, dy, x, gates, weights):
    y, dx, d_gates, gradients = 0, 0, 0, []
    for expert in range(len(weights["w_up"])):
        share = np.where(experts == expert, wide(gates), 0).sum(-1, keepdims=True)
        own = {name: each[expert] for name, each in weights.items()}
        result, part, gradient = exact_mlp(activation, share * wide(dy), x, own)
        y, dx = y + share * result, dx + part
        d_gates = d_gates + (experts == expert) * (result * wide(dy)).sum(-1, keepdims=True)
        gradients.append(gradient)
    return y, dx, d_gates, jax.tree.map(lambda *each: np.stack(each), *gradients)


@ways
@pytest.mark.parametrize(("activation", "is_gated"), [("silu", True), ("relu", False)])
@pytest.mark.each_value
def test_moe(way, activation, is_gated):
    arrays = routed((2, 700 if way == "kernel" else 20), 24, 136, 5, is_gated)
    expected = exact_moe(activation, *arrays)
    arrays[3][(arrays[0] < 0) | (arrays[0] == 5)] = np.nan
    for each in arrays[4].values():
        each[-1] = np.nan
    results = run(way, KERNEL, functools.partial(moe_step, activation), *arrays)
    assert_all_close(results, expected)
    assert not any(each[-1].any() for each in results[3].values())


@pytest.mark.gpu
def test_moe_repeats_its_bits():
    arrays = routed((3000,), 256, 264, 16, chosen=8)
    first, second = (
        run("kernel", KERNEL, functools.partial(moe_step, "silu"), *arrays) for _ in range(2)
    )
    assert_all_close(first, second, 0)
    assert_all_close(first, exact_moe("silu", *arrays))


def test_moe_has_no_scatter_and_takes_quantized_experts():
    experts, dy, x, gates, weights = routed((6,), 64, 32, 3, False)
    text = lower_for_cuda(
        functools.partial(moe_step, "gelu"), experts, dy, x, gates, weights, implementation="auto"
    ).text
    assert "stablehlo.scatter" not in text
    (up, exact_up), (down, exact_down) = weight("mxfp4", 3, 64, 32), weight("int4", 3, 32, 64)
    exact = exact_moe("silu", experts, dy, x, gates, {"w_up": exact_up, "w_down": exact_down})
    assert_close(lt.moe(x, experts, gates, up, down, implementation="xla"), exact[0])


@pytest.mark.parametrize("splits", [("x", "y", "y"), ("xy", "y", "y"), ("", "y,_,x", "y,x")])
def test_experts_split_over_explicit_axes_never_move(splits):
    mesh, (*by_token, weights) = make_mesh(EXPLICIT), routed((16,), 8, 48, 8)
    with jax.set_mesh(mesh), as_on_cuda("kernel"):
        placed = {
            name: put(mesh, each, splits[1 + (name == "w_down")]) for name, each in weights.items()
        }
        arrays = *put(mesh, by_token, splits[0]), placed
        program = jax.jit(functools.partial(moe_step, "silu")).lower(*arrays).compile()
        results = program(*arrays)
    assert_all_close(results, exact_moe("silu", *by_token, weights))
    assert results[0].sharding.is_equivalent_to(arrays[2].sharding, 2)
    assert collectives(program).get("all-gather", 0) < weights["w_up"].size // 4


def test_experts_under_shard_map_and_auto_axes():
    mesh, (experts, dy, x, gates, weights) = make_mesh(), routed((16,), 8, 48, 8)

    @jax.shard_map(in_specs=(*[spec("x")] * 3, spec("y")), out_specs=spec("x"))
    def by_hand(x, experts, gates, weights):
        return jax.lax.psum(lt.moe(x, experts - 2 * jax.lax.axis_index("y"), gates, **weights), "y")

    def both(*arrays):
        return by_hand(*arrays), lt.moe(*arrays[:3], **arrays[3])

    with jax.set_mesh(mesh), as_on_cuda("auto"):
        results = jax.jit(both)(*put(mesh, (x, experts, gates), "x"), put(mesh, weights, "y"))
    assert_all_close(results, [exact_moe("silu", experts, dy, x, gates, weights)[0]] * 2)


@pytest.mark.parametrize(
    ("experts", "gates", "text"),
    [
        (np.ones((5, 2)), np.ones((5, 2)), "experts must be integers"),
        (np.ones((5, 2), int), np.ones((5, 3)), "must both be"),
        (np.ones(5, int), np.ones(5), "must both be"),
    ],
)
def test_bad_choices(experts, gates, text):
    with pytest.raises((TypeError, ValueError), match=text):
        lt.moe(np.ones((5, 4)), experts, gates, np.ones((3, 4, 8)), np.ones((3, 8, 4)))


@pytest.mark.gpu
def test_an_infinite_gate_in_the_last_row_gives_the_bias_an_infinite_gradient():
    x, dy = np.ones((2, 9, 8), jnp.float16)
    x[-1] = 60000
    ones = np.ones((8, 8), x.dtype)
    weights = {"w_gate": ones, "w_up": ones / 64, "w_down": ones, "up_bias": ones[0]}
    step = jax.grad(lambda weights: (lt.mlp(x, **weights, activation="relu") * dy).sum())
    assert np.isposinf(run("kernel", KERNEL, step, weights)["up_bias"]).all()
