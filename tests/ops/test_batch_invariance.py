"""`options(batch_invariant=True)`."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._bench.invariant import Llama
from jax_ltblas._core.options import resolve_options
from jax_ltblas._ops.invariant.steps import EXACT_SUM
from jax_ltblas._runtime.extension import statistics

from support.meshes import every_axis_type, make_mesh, put
from support.numbers import normal, relative_error, wide
from support.ways import cpu

places = pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
E4M3 = jnp.float8_e4m3fn
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-4}
K, N, EXPERTS = 384, 256, 4


@contextlib.contextmanager
def invariantly(place):
    before = statistics()["launches"]
    with cpu() if place == "cpu" else contextlib.nullcontext(), lt.options(batch_invariant=True):
        yield
    assert (statistics()["launches"] > before) == (place == "gpu")


def optimised(f):
    """At the suite's level of zero, LLVM rounds inside a CPU's tanh differently in each kernel."""
    is_cpu = jax.default_backend() == "cpu"
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 2} if is_cpu else None)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.isfinite(wide(expected)).all()
    np.testing.assert_array_equal(*(x.view(f"u{x.itemsize}") for x in (actual, expected)))


def weight(dtype, *shape, seed=1):
    return (wide(normal(shape, seed=seed)) * shape[-2] ** -0.5).astype(jnp.dtype(dtype))


def choices(x):
    """Each token chooses by its own values."""
    gates, experts = jax.lax.top_k(x[:, :EXPERTS], 3)
    return experts, gates


def experts_of(x, w, multiply):
    owners = choices(x)[0][:, 0]
    order, sizes = jnp.argsort(owners), jnp.bincount(owners, length=EXPERTS)
    return multiply(x[order], w, sizes)[jnp.argsort(order)]


def by_token(x, dtype=E4M3, terms=None):
    return lt.quantize(x, dtype, (1, terms))


def stored(w, dtype, block):
    return lt.quantize(w, dtype, block, contracting_axis=-2)


def labels(x):
    return jnp.argmax(x[:, :N], -1)


# Each takes rows, a weight, a second weight, a bias, and stacks of experts like the two weights.
DENSE = {
    "matmul": lambda x, a: lt.matmul(x, a["w"]),
    "two contracted axes": lambda x, a: lt.dot_general(
        x.reshape(-1, 3, K // 3), a["w"].reshape(3, -1, N), (((2, 1), (1, 0)), ((), ()))
    ),
    "linear": lambda x, a: lt.linear(x, a["w"], a["bias"], activation="gelu"),
    "mlp": lambda x, a: lt.mlp(
        x, a["w"], a["down"], w_gate=a["w"][::-1], up_bias=a["bias"], activation="silu"
    ),
    "ragged_dot": lambda x, a: experts_of(x, a["ups"], lt.ragged_dot),
    "moe": lambda x, a: lt.moe(x, *choices(x), a["ups"], a["downs"], w_gate=a["ups"][::-1]),
    "losses": lambda x, a: lt.linear_cross_entropy(
        x, a["w"], labels(x), bias=a["bias"], z_loss=0.1, soft_cap=8.0, reduction="none"
    ),
}
QUANTIZED = {
    "int4": lambda x, a: lt.linear(x, stored(a["w"], "int4", (128, 1)), a["bias"]),
    "int8 weights": lambda x, a: lt.matmul(x, lt.quantize(a["w"], "int8", (None, 1))),
    "int8 groups": lambda x, a: lt.matmul(x, stored(a["w"], "int8", (128, 1))),
    "int8": lambda x, a: lt.linear(
        by_token(x, "int8"), stored(a["w"], "int8", (None, 1)), a["bias"], activation="silu"
    ),
    "fp8 rows": lambda x, a: lt.matmul(by_token(x), stored(a["w"], E4M3, (None, 1))),
    "fp8 blocks": lambda x, a: lt.matmul(by_token(x, terms=128), stored(a["w"], E4M3, (128, 128))),
    "int4 experts": lambda x, a: lt.moe(
        x, *choices(x), *(stored(a[name], "int4", (128, 1)) for name in ("ups", "downs"))
    ),
    "fp8 experts": lambda x, a: experts_of(
        x,
        stored(a["ups"], E4M3, (None, 1)),
        lambda x, *rest: lt.ragged_dot(by_token(x), *rest),
    ),
    "sparse": lambda x, a: lt.matmul(
        by_token(x), lt.sparsify(lt.quantize(lt.prune(a["w"]), E4M3, (None, 1)))
    ),
}
RECIPES = {
    "fp8_row": lambda x, a: lt.quantized_dot_general("fp8_row")(
        x, a["w"], (((1,), (0,)), ((), ()))
    ),
    "mlp in fp8_block": lambda x, a: lt.mlp(x, a["w"], a["down"], recipe="fp8_block"),
    "moe in fp8_row": lambda x, a: lt.moe(x, *choices(x), a["ups"], a["downs"], recipe="fp8_row"),
}
CASES = DENSE | QUANTIZED | RECIPES


def arrays_of(dtype):
    shapes = {"w": (K, N), "down": (N, K), "ups": (EXPERTS, K, N), "downs": (EXPERTS, N, K)}
    arrays = {name: weight(dtype, *shape) for name, shape in shapes.items()}
    return arrays | {"bias": normal((N,), dtype, 2)}


@places
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in CASES),
        *((name, "float32") for name in ("linear", "moe", "losses", "int4")),
        *((name, "float16") for name in ("linear", "ragged_dot", "int4", "int8 groups")),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch_and_inside_vmap_and_grad(place, name, dtype):
    f, x, arrays = CASES[name], normal((300, K), dtype), arrays_of(dtype)

    def with_gradient(x, arrays):
        def loss(x, arrays):
            y = f(x, arrays)
            return y.astype("float32").sum(), y

        return jax.grad(loss, (0, 1), has_aux=True)(x, arrays)

    with invariantly(place):
        whole = np.asarray(optimised(f)(x, arrays))
        assert_same_bits(optimised(f)(x[203:204], arrays), whole[203:204])
        mapped = optimised(jax.vmap(f, (0, None)))(x[:26][::-1].reshape(2, 13, K), arrays)
        assert_same_bits(np.concatenate(np.asarray(mapped)), whole[:26][::-1])
        if name not in QUANTIZED:
            gradients, y = optimised(with_gradient)(x[100:140], arrays)
            assert_same_bits(y, whole[100:140])
    with cpu():
        limit = TOLERANCES[dtype] if name in DENSE or name == "int4" else 5e-2
        assert relative_error(whole, wide(jax.jit(f)(x, arrays))) < limit
        if name not in QUANTIZED:
            wanted = jax.jit(with_gradient)(x[100:140], arrays)[0]
            for pair in zip(*map(jax.tree.leaves, (gradients, wanted)), strict=True):
                assert not pair[1].any() or relative_error(pair[0], wide(pair[1])) < 3 * limit


@pytest.mark.gpu
def test_a_long_sum_has_the_same_bits_at_every_tiling_and_layout():
    x, w = normal((2048, 8192), "bfloat16"), weight("bfloat16", 8192, 1024)
    with invariantly("gpu"):
        whole = np.asarray(lt.matmul(x, w))
        for rows in (1, 16, 129, 700):
            assert_same_bits(lt.matmul(x[-rows:], w), whole[-rows:])
        assert_same_bits(lt.matmul(x[5], w), whole[5])
        assert_same_bits(lt.matmul(w.T.copy(), x[:24].T.copy()).T, whole[:24])


@places
def test_f32_keeps_all_its_bits_at_the_highest_precision_and_its_infinities(place):
    a = np.array([[1], [np.inf], [np.nan], [1 + 2**-23], [3.4e38]], "float32")
    b = np.array([[2049, 1]], "float32")
    x, w = normal((40, 700)), normal((700, 24), seed=1)
    with invariantly(place), np.errstate(over="ignore"):
        np.testing.assert_array_equal(lt.matmul(a, b, precision="highest")[:3], (a * b)[:3])
        np.testing.assert_array_equal(lt.matmul(a, b, precision="highest")[:, 1], a[:, 0])
        assert relative_error(lt.matmul(x, w, precision="highest"), wide(x) @ wide(w)) < 4e-6


@places
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_llama_gives_a_sequence_the_same_logits_however_it_is_run(place, dtype):
    model = Llama(1, 256, 512, heads=4, shared_heads=2, words=320, cache=16)
    model = model._replace(layers=2) if dtype == "bfloat16" else model
    draw = functools.partial(weight, dtype)
    weights = jax.tree.map(lambda x: draw(*x.shape, seed=x.size % 7), model.weights(dtype))
    tokens = np.random.default_rng(0).integers(model.words, size=(64, model.cache), dtype="int32")
    step = jax.jit(lt.accelerate(model.logits))

    def logits(tokens):
        return np.asarray(step(weights, tokens, model.empty_cache(len(tokens), dtype), 0)[0])

    def trained(weights):
        y = lt.accelerate(model.logits)(weights, tokens[:2], model.empty_cache(2, dtype), 0)[0]
        return y.astype("float32").sum(), y

    with invariantly(place):
        alone = logits(tokens[:1])[0]
        for size, index in ((2, 1), (7, 3), (64, 41))[:: 1 if dtype == "bfloat16" else -3]:
            assert_same_bits(logits(np.roll(tokens[:size], index, 0))[index], alone)
        cache = model.empty_cache(1, dtype)
        for position in range(model.cache):
            y, cache = step(weights, tokens[:1, position, None], cache, position)
            assert_same_bits(y[0, 0], alone[position])
        assert_same_bits(jax.jit(jax.grad(trained, has_aux=True))(weights)[1][0], alone)
        arguments = weights, tokens[:1, :1], cache, 0
        reasons = [each.reason for each in lt.explain(lt.accelerate(model.logits), *arguments)]
        assert not [each for each in reasons if "cannot" in each]
    with cpu():
        plain = jax.jit(model.logits)(weights, tokens[:1], model.empty_cache(1, dtype), 0)[0][0]
        assert relative_error(alone, wide(plain)) < 2 * TOLERANCES[dtype]


@places
@pytest.mark.parametrize("divisor", [1.7, np.linspace(1, 2, 64, dtype="float32")], ids=np.ndim)
def test_a_divisor_that_the_rows_share_divides_one_row_as_it_does_many(place, divisor):
    x, f = normal((5, 64)), lt.accelerate(lambda x: jnp.divide(x, divisor))
    with cpu() if place == "cpu" else contextlib.nullcontext(), lt.options(batch_invariant=True):
        whole = np.asarray(jax.jit(f)(x))
        for way in (f, jax.jit(f), jax.jit(jax.vmap(f))):
            assert_same_bits(way(x[3:4]), whole[3:4])
        for result in (whole, jax.linear_transpose(f, x)(x)[0], jax.jvp(f, (x,), (x,))[1]):
            assert relative_error(result, wide(x) / divisor) < 1e-6


@places
@pytest.mark.parametrize("shape", [(40, 256), (4096, 128), (64, 4096)])
def test_a_function_has_the_same_bits_in_any_kernel(place, shape):
    functions = [jnp.tanh, jax.lax.erf, jnp.expm1, jnp.log1p, jnp.exp, jnp.log, jnp.sin, jnp.cos]
    functions += [jnp.sqrt, jax.lax.rsqrt, jax.nn.sigmoid, lambda x: x**3 / x**1.7]

    def normalised(x):
        """XLA gives some kernels of this form to Triton."""
        results = (f(row) for f, row in zip(functions, x, strict=True))
        return [y - y.max(-1, keepdims=True) for y in results]

    x = abs(normal((len(functions), *shape))) + np.float32(0.01)
    with cpu() if place == "cpu" else contextlib.nullcontext(), lt.options(batch_invariant=True):
        whole = jax.jit(lt.accelerate(normalised))(list(x))
        alone = jax.jit(
            lt.accelerate(lambda x: [f(row) for f, row in zip(functions, x, strict=True)])
        )
        for y, bare in zip(whole, map(np.asarray, alone(list(x[:, :8]))), strict=True):
            assert_same_bits(y[:8], bare - bare.max(-1, keepdims=True))


@pytest.mark.parametrize("terms", [1, 3, 4096, 150_000])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_sum_is_accurate_and_ignores_the_order_of_its_terms(terms, size):
    x = np.exp(3 * normal((2, terms))) * np.float32(size / 1e3)
    x[1] *= np.sign(normal((terms,), seed=1))
    total = jax.jit(functools.partial(EXACT_SUM.on, axes=(1,)))
    assert_same_bits(total(x[:, ::-1]), total(x))
    errors = wide(total(x)) - [math.fsum(row) for row in wide(x)]
    assert (abs(errors) <= 2e-7 * abs(wide(x)).sum(1)).all()


def test_a_sum_keeps_infinities_nans_and_the_ends_of_the_range():
    rows = [[np.inf, 1, 2], [np.inf, -np.inf, 0], [np.nan, 1, 1], [3e38, -3e38, 3e38], [0, 0, 0]]
    x = np.array([*rows, [2e-38, 0, 0], [3e38, 3e38, 0]], "float32")
    expected = np.array([np.inf, np.nan, np.nan, 3e38, 0, 2e-38, np.inf], "float32")
    np.testing.assert_array_equal(EXACT_SUM.on(x, axes=(1,)), expected)


@every_axis_type
def test_a_mesh_changes_no_bits(axis_type):
    mesh, x, w = make_mesh(axis_type), normal((8, 64)), normal((64, 16), seed=1)
    with invariantly("cpu"):
        f = jax.jit(lambda x, w: lt.linear(x, w, activation="gelu"))
        whole = f(x, w)
        with jax.set_mesh(mesh):
            assert_same_bits(f(put(mesh, x, "x,_"), put(mesh, w, "_,y")), whole)


def test_it_implies_deterministic_and_has_a_variable(monkeypatch):
    monkeypatch.setenv("JAX_LTBLAS_BATCH_INVARIANT", "on")
    assert resolve_options(None).batch_invariant
    with lt.options(deterministic=False):
        assert resolve_options(None).deterministic
    with lt.options(batch_invariant=False):
        assert not resolve_options(None).deterministic


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: lt.matmul(lt.quantize(x, E4M3), by_token(x).mT), "share a scale"),
        (lambda x: lt.mlp(x, x, x, recipe="fp8_tensor"), "share a scale"),
        (lambda x: lt.matmul(x, x, implementation="ffi"), "split K"),
        (lambda x: lt.matmul(x, x.astype("complex64")), "complex64"),
    ],
)
def test_what_cannot_keep_the_promise_says_why(f, cause):
    with invariantly("cpu"), pytest.raises(lt.UnsupportedError, match=f"batch_invariant.*{cause}"):
        f(normal((16, 16)))


def test_explain_lists_what_it_cannot_vouch_for():
    def f(x):
        return lt.accelerate(lambda x: jnp.cumsum(x @ x, 1))(x) + (x @ x).sum()

    with invariantly("cpu"):
        doubts = [each for each in lt.explain(f, normal((8, 8))) if "vouch" in each.reason]
    assert [each.problem for each in doubts] == [
        "cumsum (1)",
        "dot_general (1), reduce_sum (1)",
        "add (1)",
    ]
