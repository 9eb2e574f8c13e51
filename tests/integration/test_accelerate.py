"""`accelerate` finds every product in existing code, and changes nothing else."""

import collections
import dataclasses
import functools
import inspect
import types
from unittest import mock

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import pallas
from jax.scipy.sparse.linalg import cg

import jax_ltblas as lt
from jax_ltblas._bench import gpt2
from jax_ltblas._bench.measure import measure
from jax_ltblas._bench.report import line
from jax_ltblas._core import containers

from support.meshes import every_axis_type, make_mesh, put, spec
from support.numbers import assert_close, normal
from support.programs import count, lower_for_cuda, products, shaped
from support.ways import cpu, library_ways, running

X, W, BIAS = normal((6, 8)), normal((8, 8)) / 3, normal((8,))


pytestmark = pytest.mark.usefixtures("full_precision")


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(one) == jax.typeof(other)
        assert_close(one, other)


@jax.custom_jvp
def with_doubled_tangent(x, w):
    return x @ w


@with_doubled_tangent.defjvp
def _(primals, tangents):
    (x, w), (x_dot, w_dot) = primals, tangents
    return with_doubled_tangent(x, w), 2 * (x_dot @ w + x @ w_dot)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_scaled_cotangent(scale, x, w):
    return x @ w


with_scaled_cotangent.defvjp(
    lambda scale, x, w: (x @ w, (x, w)), lambda scale, saved, g: (scale * g @ saved[1].T, None)
)


PLACES = {
    "operator": lambda x, w: x @ w,
    "transposed": lambda x, w: (x @ w.T).T,
    "einsum": lambda x, w: jnp.einsum("ak,kn,bn->ba", x, w, x),
    "tensordot": lambda x, w: jnp.tensordot(x.reshape(6, 2, 4), w.reshape(2, 4, 8)),
    "jit": jax.jit(lambda x, w: jax.jit(jnp.dot)(x, w) @ W),
    "scan": lambda x, w: lax.scan(lambda x, _: (jnp.tanh(x @ w), x @ w), x, length=3)[1],
    "cond": lambda x, w: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w.T),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(x @ w)),
    "custom_jvp": with_doubled_tangent,
    "custom_vjp": functools.partial(with_scaled_cotangent, 3.0),
    "solver": lambda x, w: cg(lambda v: v @ w @ w.T + 4 * v, x, tol=0, maxiter=12)[0],
    "vmap": lambda x, w: jax.vmap(lambda row: w @ row)(x),
    "nested": lambda x, w: lax.map(
        jax.checkpoint(jax.jit(lambda r: with_doubled_tangent(r, w))), x
    ),
}


def gradient(f):
    return jax.value_and_grad(lambda x, w: jnp.sum(f(x, w) ** 2), (0, 1))


@library_ways
@pytest.mark.parametrize("place", PLACES)
def test_products_anywhere_and_their_gradients(place, way):
    f = PLACES[place]
    with cpu():
        expected = jax.jit(gradient(f))(X, W)
    for ours in (gradient(lt.accelerate(f)), lt.accelerate(gradient(f))):
        assert count("dot_general", ours, X, W) == 0
    with running(way):
        assert_same(jax.jit(gradient(lt.accelerate(f)))(X, W), expected)


@library_ways
def test_a_while_loop_and_its_condition(way):
    def f(x, w):
        return lax.while_loop(lambda x: x[0] @ x[0] > 0.1, lambda x: x @ w / 2, x)

    assert (count("dot_general", lt.accelerate(f), X, W), len(products(f, X, W))) == (0, 2)
    expected = jax.jvp(f, (X, W), (X, W))
    with running(way):
        assert_same(jax.jvp(lt.accelerate(f), (X, W), (X, W)), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@every_axis_type
def test_shard_map_inside_and_outside(axis_type, check_vma):
    mesh = make_mesh(axis_type)
    arrays = put(mesh, X, "x,_"), put(mesh, W, "_,y"), put(mesh, BIAS, "y")
    specs = {"in_specs": (spec("x,_"), spec("_,y"), spec("y")), "out_specs": spec("x,y")}
    mapped = functools.partial(jax.shard_map, mesh=mesh, check_vma=check_vma, **specs)

    def layer(x, w, bias):
        return jax.nn.gelu(x @ w + bias)

    def gradients(f):
        return jax.jit(jax.grad(lambda *arrays: jnp.sum(f(*arrays) ** 2), (0, 1, 2)))(*arrays)

    with jax.set_mesh(mesh):
        for f in (lt.accelerate(mapped(layer)), mapped(lt.accelerate(layer))):
            assert [each.epilogue_steps for each in products(f, *arrays)] == [["bias", "gelu"]]
            assert_same(gradients(f), gradients(mapped(layer)))


TRANSFORMS = {
    "jit": jax.jit,
    "grad": gradient,
    "vmap": lambda f: jax.vmap(f, (0, None)),
    "hessian": lambda f: jax.hessian(lambda x, w: jnp.sum(f(x[:1], w) ** 2)),
    "accelerate": lt.accelerate,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_it_composes_on_either_side(transform):
    def f(x, w):
        return jax.nn.gelu(with_doubled_tangent(jnp.sin(x), w) @ w + BIAS)

    with cpu():
        expected = jax.jit(transform(f))(X, W)
    for ours in (transform(lt.accelerate(f)), lt.accelerate(transform(f))):
        assert count("dot_general", ours, X, W) == 0
        with running("replay"):
            assert_same(ours(X, W), expected)


def test_arguments_and_results_of_any_type_pass_through():
    @dataclasses.dataclass
    class Settings:
        layers: list

    seen = []

    @lt.accelerate
    def f(params, x, settings, /, mode="eval", *, activation, repeats=1):
        """A model."""
        seen.append((params, settings, x.max()))
        for name in settings.layers * repeats:
            x = activation(x @ params[name])
        return {"y": x, "mode": mode, "none": None, "count": 3, "given": params["w"]}

    params, settings = {"w": jnp.asarray(W), 0: "keys that cannot be sorted"}, Settings(["w"])
    with running("replay"):
        out = f(params, X, settings, mode="train", activation=jnp.tanh, repeats=2)
        assert_close(out.pop("y"), np.tanh(np.tanh(X @ W) @ W))
    assert out.pop("given") is params["w"]
    assert out == {"mode": "train", "none": None, "count": 3}
    assert seen == [(params, settings, X.max())]
    assert (f.__name__, f.__doc__) == ("f", "A model.")
    assert "repeats" in inspect.signature(f).parameters


def test_a_changed_closure_is_seen_and_an_inner_jit_compiles_once():
    scale, inner = 1, jax.jit(lambda x: x @ W)
    f = lt.accelerate(lambda x: inner(x) * scale)
    first, scale = f(X), 2
    assert_close(f(X), 2 * first)
    one, other = (jax.make_jaxpr(lambda: f(X))().eqns[0].params["jaxpr"] for _ in range(2))
    assert one is other


def test_effects_and_references_are_kept():
    printed = []

    @lt.accelerate
    def f(total, x):
        total[...] += x @ W
        jax.debug.callback(printed.append, total[0, 0], ordered=True)

    total = jax.new_ref(jnp.ones((6, 8)))
    assert jax.jit(f)(total, X) is None
    jax.effects_barrier()
    assert_close(total[...], 1 + X @ W)
    assert list(map(float, printed)) == [float(total[0, 0])]


@pytest.mark.parametrize(
    "f",
    [
        lambda: lax.dot(jnp.full((2, 3), 1.5), jnp.full((3, 2), 2.0)),
        lambda: jnp.full((2, 3), 1.5) @ jnp.full((3, 2), 2.0),
        lambda: lax.dot(X.astype("bfloat16"), W.astype("bfloat16"), preferred_element_type="f4"),
        lambda: jnp.matmul(X, W, precision="F32_F32_F32"),
        lambda: jnp.matmul(X + 1j, W) + 1j * BIAS,
        lambda: jax.nn.relu(jnp.ones((3, 0)) @ jnp.ones((0, 8)) + BIAS),
        lambda: jnp.vdot(BIAS, BIAS) + 1,
    ],
    ids=["weak", "weak matmul", "widened", "preset", "complex", "empty", "scalar"],
)
def test_types_are_those_of_the_original(f):
    assert len(products(f)) == 1
    with cpu():
        assert_same(lt.accelerate(f)(), f())


@pytest.mark.parametrize("way", ["auto", pytest.param("ffi", marks=pytest.mark.gpu)])
def test_64_bits_that_f_enables_for_itself(way):
    def f(x):
        with jax.enable_x64(True):
            wide = x.astype("float64")
            return (jax.nn.relu((1 + 1e-10 * wide) @ jnp.eye(8) + wide[0] * 0) - 1).astype(
                "float32"
            )

    with running(way):
        assert_close(1e10 * jax.jit(lt.accelerate(f))(X), X)


def _kernel(x, w, out):
    out[...] = x[...] @ w[...]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: x.astype(int) @ w.astype(int),
        lambda x, w: (x > 0) @ (w > 0),
        lambda x, w: jnp.matmul(x, w, precision="BF16_BF16_F32_X3"),
        pallas.pallas_call(_kernel, shaped(6, 8, dtype="float32"), interpret=True),
        lambda x, w: jnp.sin(x) + jax.jit(jnp.cos)(x),
    ],
    ids=["int32", "bool", "algorithm", "pallas", "no product"],
)
def test_what_it_cannot_improve_is_left_as_it_was(f):
    assert str(jax.make_jaxpr(lt.accelerate(f))(X, W)) == str(jax.make_jaxpr(f)(X, W))


def test_options_apply_at_each_call():
    f = lt.accelerate(jax.jit(lambda x, w: x @ w))
    arrays = shaped(64, 64), shaped(64, 64)
    counts = [len(lower_for_cuda(f, *arrays, implementation=i).calls) for i in ("ffi", "auto")]
    assert counts == [1, 0]
    with lt.options(implementation="xla"):
        assert count("ltblas_product", f, X, W) == 0
        (entry,) = lt.explain(f, X, W)
    assert "was asked for" in entry.reason
    with cpu(), lt.options(implementation="ffi"), pytest.raises(lt.UnsupportedError, match="GPU"):
        f(X, W)


def test_the_precision_is_that_of_the_original():
    def f(x, w):
        with jax.default_matmul_precision(None):
            y = x @ w
        return y @ w

    calls = lower_for_cuda(lt.accelerate(f), *[shaped(64, 64, dtype="float32")] * 2).calls
    assert [call.attribute("tf32") for call in calls] == ["true", "false"]


def test_it_needs_a_function():
    with pytest.raises(TypeError, match="f must be callable, not ndarray"):
        lt.accelerate(X)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_debug_nans_names_the_culprit(around):
    f = around(lt.accelerate(lambda x: jnp.log(x @ x - 9).sum()))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        f(jnp.ones((2, 2)))


def test_assignments_into_containers_and_objects_reach_the_caller():
    def step(state, history, notes, x):
        state["step"] += 1
        state["w"] = state["w"] @ state["w"]
        history.append((x @ state["w"]).sum())
        notes.last = x @ x.T

    outcomes = []
    for f in (step, lt.accelerate(step)):
        state, history, notes = {"step": 0, "w": jnp.asarray(W)}, [], types.SimpleNamespace()
        f(state, history, notes, jnp.asarray(X))
        assert state.pop("step") == 1
        outcomes.append((state, history, notes.last))
    assert_same(*outcomes)


def test_results_keep_their_order_and_type():
    def f(x):
        return collections.defaultdict(list, z=x @ W, a={"y": x, 1: 2 * x})

    result = lt.accelerate(f)(jnp.asarray(X))
    assert (list(result), list(result["a"]), result.default_factory) == (["z", "a"], ["y", 1], list)
    assert_close(result["z"], X @ W)


def test_after_an_exception_the_callers_arrays_are_as_before():
    state = {"sum": jnp.ones(2), "pair": (jnp.ones(2), 3), "calls": 0}

    def f(state):
        state["sum"] += 1
        state["pair"] = state["sum"], 4
        state["calls"] += 1
        raise KeyError

    with pytest.raises(KeyError):
        lt.accelerate(f)(state)
    assert [state["sum"].sum(), state["pair"][0].sum(), state["calls"]] == [2, 2, 1]


def test_a_vocabulary_is_not_walked_word_by_word(monkeypatch):
    visits = mock.Mock(side_effect=containers._attribute_names)
    monkeypatch.setattr(containers, "_attribute_names", visits)
    words = {str(i): i for i in range(5000)}, [(str(i), "a") for i in range(5000)]
    assert lt.accelerate(lambda x, words: x + len(words[0]))(jnp.zeros(()), words) == 5000
    assert visits.call_count < 100


BATCH = normal((16, 8))


def test_linen():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.MultiHeadDotProductAttention(2)(linen.BatchNorm(False)(x))
            return linen.relu(linen.Dense(8)(x))

    variables = Block().init(jax.random.key(0), BATCH)

    def f(apply):
        return lambda variables: apply(variables, BATCH, mutable=["batch_stats"])

    ours = f(lt.accelerate(Block().apply))
    assert count("dot_general", ours, variables) == 0
    assert products(ours, variables)[-1].epilogue_steps == ["bias", "relu"]
    with running("replay"):
        jax.tree.map(assert_close, jax.jit(ours)(variables), jax.jit(f(Block().apply))(variables))


@library_ways
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_equinox(activation, way):
    model = equinox.nn.MLP(8, 4, 32, 1, getattr(jax.nn, activation), key=jax.random.key(0))

    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    steps = [each.epilogue_steps for each in products(lambda x: loss(model, x), BATCH)]
    assert steps == [["bias", activation], ["bias"]]
    expected = equinox.filter_jit(equinox.filter_grad(loss))(model, BATCH)
    with running(way):
        actual = equinox.filter_jit(equinox.filter_grad(lt.accelerate(loss)))(model, BATCH)
        jax.tree.map(assert_close, actual, expected)


@pytest.mark.full
def test_the_benchmarks_model_at_a_small_size():
    row = gpt2.gpt2_row(gpt2.Size(vocabulary=257, layers=1, width=64, batch=2, length=64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_ltblas._bench.measure.floor_seconds", lambda *_: 1e-6)
        measurement = measure(row, None)
    xla, default = measurement.cells["xla"], measurement.cells["default"]
    assert not default.wrong
    assert default.loss == pytest.approx(xla.loss, rel=1e-3)
    assert xla.loss == pytest.approx(np.log(257), rel=0.02)
    assert f"loss {default.loss:.5f}" in line(30, measurement)
