"""What every `Op` owes its users. A new operation joins by adding one example.

An example is a public function of one array, with the same function in float64 NumPy. Derivatives
are checked against that function's finite differences.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import export

import jax_ltblas as lt
from jax_ltblas._autotune.candidates import offers_for, restore
from jax_ltblas._autotune.samples import distance, drawn_sets
from jax_ltblas._core.options import resolve_options
from jax_ltblas._op.op import Op
from jax_ltblas._ops.linalg.lu import LU
from jax_ltblas._ops.sparse.compression import COMPRESS
from jax_ltblas._runtime.extension import native
from jax_ltblas.tuning._results import find_problems

from support.fused import exact_loss
from support.matrices import conditioned, positive_definite
from support.meshes import every_axis_type, every_place, make_mesh, on_handlers, put
from support.numbers import ACTIVATIONS, assert_close, normal, small_integers, wide
from support.programs import collectives, count
from support.ragged import exact_rows, exact_sums
from support.replay import replaying
from support.ways import cpu, library_ways, running

pytestmark = [pytest.mark.every_case, pytest.mark.usefixtures("full_precision")]


class Example(NamedTuple):
    f: Callable
    exact: Callable
    # Its first axis has length 8, and the result has that axis too.
    x: np.ndarray
    tolerance: float = 1e-4
    has_derivative: bool = True
    # Whether handlers can run it when devices split the first axis.
    splits: bool = True


E4M3 = jnp.float8_e4m3fn
VALUES, WEIGHT = small_integers((16, 32)), small_integers((32, 16))
WEIGHT[::4] = WEIGHT[1::4] = 0
EXPERTS, SIZES = small_integers((3, 8, 16)), np.int32([2, 0, 6])
STACK, CHOICES = (EXPERTS / 8).astype("float16"), np.array([[0, 2], [2, 1], [1, 1]])
UP = STACK[0]
SCALE, MEAN = 2 + small_integers((16,)) / 4, normal((16,))
SOUND = conditioned((8, 5), condition=3)


def scaled_product(scale):
    values = (VALUES + jnp.zeros_like(scale)).astype(E4M3)
    x, w = lt.Quantized(values, scale, (1, None)), lt.Quantized(WEIGHT.astype(E4M3), 0.5)
    return lt.matmul(x, w, precision="default", preferred_element_type="float32")


def sparse_product(x):
    w = lt.sparsify(WEIGHT.astype(jnp.bfloat16))
    return lt.matmul(x.astype(jnp.bfloat16), w).astype("float32")


def portable_product(scale):
    values = (VALUES + jnp.zeros_like(scale)).astype(E4M3)
    w = lt.sparsify(lt.Quantized(WEIGHT.astype(E4M3), 0.5), implementation="xla")
    x = lt.Quantized(values, scale, (1, None))
    return lt.matmul(x, w, precision="default", preferred_element_type="float32")


def weight_only_product(x):
    w = lt.Quantized(WEIGHT.astype(jnp.int4), np.full((2, 16), 0.5), (16, 1))
    return lt.matmul(x.astype("float16"), w, precision="default").astype("float32")


def ragged_product(x):
    # Each item of the batch has the same groups of rows.
    numbers = jax.lax.RaggedDotDimensionNumbers((([2], [1]), ([], [])), [1], [0])
    halves = x.astype("float16"), EXPERTS.astype("float16")
    return lt.ragged_dot_general(*halves, SIZES, numbers, out_sharding=out_sharding(x)).astype(
        "float32"
    )


def ragged_sums(x):
    numbers = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([0], [0])), [1], [])
    sharding = out_sharding(x) and jax.P(None, "x")
    sums = lt.ragged_dot_general(*[x.astype("float16")] * 2, SIZES, numbers, out_sharding=sharding)
    return sums.swapaxes(0, 1).astype("float32")


def perceptron(x):
    return lt.mlp(
        x.astype("float16"), UP, UP.T, w_gate=STACK[1], activation="silu", precision="default"
    ).astype("float32")


def mixture(x):
    def layer(x):
        return lt.moe(x, CHOICES, x[:, :2], STACK, STACK.mT, precision="default")

    return jax.vmap(layer)(x.astype("float16")).astype("float32")


def exact_mixture(x):
    hidden = ACTIVATIONS["silu"](np.einsum("btd,tkdf->btkf", x, wide(STACK)[CHOICES]))
    return np.einsum("btk,btkf,tkdf->btd", x[..., :2], hidden, wide(STACK)[CHOICES])


def losses(x, reduction="none"):
    x, labels = x.astype("bfloat16"), jnp.zeros_like(x[..., 0], "int32") + np.arange(3)[None]
    return lt.linear_cross_entropy(
        x, UP.astype(x.dtype), labels, reduction=reduction, precision="default"
    )


def exact_losses(x):
    return exact_loss(x, UP, 0, np.arange(3), np.ones(3))[0]


def out_sharding(x):
    """lax infers no sharding for a ragged product."""
    return jax.P("x") if any(jax.typeof(x).sharding.spec) else None


def standardised(x, counted=None):
    counted = x if counted is None else counted
    return (x - counted.mean((0, 1))) / np.sqrt(counted.var((0, 1)) + 1e-5)


def lu_factors(x):
    """Only `accelerate` reaches this operation, and it never insists on the kernel."""
    return LU(x, options=resolve_options(None))[0]


def squared(vectors):
    """Hides their signs."""
    return vectors * vectors


EXAMPLES = {
    "matmul": Example(lambda x: lt.matmul(x, x.mT), lambda x: x @ x.mT, normal((8, 5, 12))),
    "gemv": Example(
        lambda x: lt.gemv(x, x[:, 0]), lambda x: (x @ x[:, 0, :, None])[..., 0], normal((8, 5, 12))
    ),
    "scaled_matmul": Example(
        scaled_product, lambda s: s * VALUES @ WEIGHT / 2, 4 + normal((8, 16, 1)), 1e-2
    ),
    "portable_sparse_matmul": Example(
        portable_product, lambda s: s * VALUES @ WEIGHT / 2, 4 + normal((8, 16, 1)), 1e-2
    ),
    "sparse_matmul": Example(sparse_product, lambda x: x @ WEIGHT, normal((8, 3, 32)), 3e-2),
    "weight_only": Example(weight_only_product, lambda x: x @ WEIGHT / 2, normal((8, 3, 32)), 3e-3),
    "ragged_rows": Example(
        ragged_product,
        lambda x: np.stack([exact_rows(each, EXPERTS, SIZES) for each in x]),
        normal((8, 9, 8)),
        3e-3,
    ),
    "ragged_sums": Example(
        ragged_sums,
        lambda x: np.stack([exact_sums(each, each, SIZES) for each in x]),
        normal((8, 9, 8)),
        3e-3,
    ),
    "mlp": Example(
        perceptron,
        lambda x: (ACTIVATIONS["silu"](x @ STACK[1]) * (x @ UP)) @ UP.T,
        normal((8, 3, 8)),
        3e-3,
    ),
    "moe": Example(mixture, exact_mixture, normal((8, 3, 8)), 4e-3),
    "cross_entropy": Example(losses, exact_losses, normal((8, 3, 8)), 2e-2),
    "summed_cross_entropy": Example(
        lambda x: losses(x, "mean") + x[:, 0, 0],
        lambda x: exact_losses(x).mean() + x[:, 0, 0],
        normal((8, 3, 8)),
        2e-2,
        splits=False,
    ),
    "quantize": Example(
        lambda x: lt.quantize(x, jnp.int8, (1, None)).dequantize(),
        lambda x: x,
        normal((8, 3, 40)),
        1e-2,
        has_derivative=False,
    ),
    "batch_norm": Example(
        lambda x: lt.batch_norm(x, SCALE, MEAN)[0],
        lambda x: standardised(x) * SCALE + MEAN,
        normal((8, 5, 16)),
        splits=False,
    ),
    "masked_batch_norm": Example(
        lambda x: lt.batch_norm(x, SCALE, MEAN, mask=np.arange(5)[:, None] < 3)[0],
        lambda x: standardised(x, x[:, :3]) * SCALE + MEAN,
        normal((8, 5, 16)),
        splits=False,
    ),
    "group_norm": Example(
        lambda x: lt.group_norm(x, SCALE, MEAN, num_groups=1, epsilon=1e-5),
        lambda x: standardised(x.T).T * SCALE + MEAN,
        normal((8, 5, 16)),
    ),
    "batch_norm_inference": Example(
        lambda x: lt.batch_norm_inference(x, SCALE, None, lt.Moments(MEAN, SCALE), epsilon=0),
        lambda x: (x - MEAN) * np.sqrt(SCALE),
        normal((8, 5, 16)),
    ),
    "geam": Example(
        lambda x: lt.geam(x, x, alpha=2, trans_b=True), lambda x: 2 * x + x.mT, normal((8, 5, 5))
    ),
    "inverse": Example(lt.inv, np.linalg.inv, SOUND),
    "cholesky": Example(
        lt.cholesky, lambda x: np.linalg.cholesky((x + x.mT) / 2), positive_definite((8, 5))
    ),
    "solve": Example(lambda x: lt.solve(x, x.mT), lambda x: np.linalg.solve(x, x.mT), SOUND),
    "solve_triangular": Example(
        lambda x: lt.solve_triangular(x, x, lower=True),
        lambda x: np.linalg.solve(np.tril(x), x),
        positive_definite((8, 5)),
    ),
    "lu": Example(lu_factors, lambda x: scipy.linalg.lu_factor(x)[0], SOUND),
    "det": Example(lt.det, np.linalg.det, 2 * SOUND),
    "slogdet": Example(lambda x: lt.slogdet(x)[1], lambda x: np.linalg.slogdet(x)[1], SOUND),
    "eigh": Example(
        lambda x: squared(lt.eigh(x)[1]),
        lambda x: squared(np.linalg.eigh(x + x.mT)[1]),
        positive_definite((8, 4)),
    ),
    "svd": Example(
        lambda x: squared(lt.svd(x, False)[0]),
        lambda x: squared(np.linalg.svd(x, False)[0]),
        conditioned((8, 5))[..., :3],
    ),
    "singular_values": Example(
        lambda x: lt.svd(x, compute_uv=False), np.linalg.svdvals, normal((8, 3, 5))
    ),
}

every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
ways = pytest.mark.parametrize("way", ["xla", "replay", pytest.param("ffi", marks=pytest.mark.gpu)])


def jitted(f):
    """A new function, so that no test meets another's trace."""
    return jax.jit(lambda *arrays: f(*arrays))


def with_gradient(example):
    if not example.has_derivative:
        return example.f
    return lambda x: (pair := jax.vjp(example.f, x))[0] + 0 * pair[1](pair[0])[0].sum()


def slope(example, direction, step=1e-6):
    ends = (example.exact(wide(example.x) + sign * step * wide(direction)) for sign in (1, -1))
    return np.subtract(*ends) / (2 * step)


def operations(base=Op):
    for each in base.__subclasses__():
        if each.__module__.startswith("jax_ltblas"):
            yield from [each] if "name" in vars(each) else []
            yield from operations(each)


def test_every_operation_has_an_example():
    missing = {each.primitive_name or f"ltblas_{each.name}" for each in operations()}
    assert len(missing) >= len(EXAMPLES)
    with replaying():
        for example in EXAMPLES.values():
            functions = [example.f, with_gradient(example)]
            if example.has_derivative:
                functions.append(lambda x, f=example.f: jax.jvp(f, [x], [x]))
            missing -= {name for name in missing for f in functions if count(name, f, example.x)}
    # These have a reverse mode alone, or are no more than the fused form of another operation.
    # test_recipes.py and scaled/test_kernel.py check them.
    elsewhere = "scaled_ragged_rows", "scaled_ragged_sums", "scaled_mlp_hidden", "quantize_tokens"
    # Only batch_invariant=True binds these, and test_batch_invariance.py checks them.
    steady = "pin", "quotient", "exact_sum"
    assert missing == {f"ltblas_{name}" for name in (*elsewhere, *steady, "integer_product")}


@ways
@every_example
def test_jit_vmap_and_scan(example, way):
    def transformed(stack):
        scanned = jax.lax.scan(lambda _, x: (None, example.f(x)), None, stack)[1]
        mapped = jax.vmap(example.f, 2)(jnp.moveaxis(stack, 0, 2))
        unmapped = jax.vmap(lambda _: example.f(stack[0]))(stack)
        return example.f(stack[0]), unmapped[1], scanned, mapped

    stack = np.stack([example.x, 2 * example.x[::-1]])
    expected = np.stack([example.exact(x) for x in wide(stack)])
    with running(way):
        results = jax.device_get(jitted(transformed)(stack))
    for result, exact in zip(results, (expected[0], expected[0], expected, expected), strict=True):
        assert_close(result, exact, example.tolerance)


@ways
@every_example
def test_jvp_and_grad(example, way):
    x, direction = example.x, normal(example.x.shape, seed=1)
    if not example.has_derivative:
        with running(way, empty=True), pytest.raises(TypeError, match="has no derivative"):
            jax.make_jaxpr(lambda x: jax.jvp(example.f, [x], [x]))(x)
        return
    expected = slope(example, direction)
    # With the tangent as its weights, the loss's slope along the direction cannot cancel.
    weights = expected.astype("float32")

    def derivatives(x, direction):
        gradient = jax.grad(lambda x: (example.f(x) * weights).sum())(x)
        return jax.jvp(example.f, [x], [direction]), gradient

    with running(way):
        (value, tangent), gradient = jax.device_get(jitted(derivatives)(x, direction))
    assert_close(value, example.exact(wide(x)), example.tolerance)
    assert_close(tangent, expected, example.tolerance)
    assert (wide(gradient) * direction).sum() == pytest.approx(
        (expected**2).sum(), example.tolerance
    )


@library_ways
@every_example
def test_an_empty_batch(example, way):
    x = example.x[:0]
    with replaying() if way == "replay" else lt.options(), lt.options(implementation="ffi"):
        result = jitted(with_gradient(example))(x)
        reasons = [each.reason for each in lt.explain(example.f, x)]
    assert result.shape == (0, *example.exact(wide(example.x)).shape[1:])
    # jnp.where drops its operands if they are empty, and with them the whole loss.
    assert example.f is losses or any("it is empty" in reason for reason in reasons)


@every_place
@every_axis_type
@every_example
def test_a_sharded_batch(example, axis_type, place):
    mesh = make_mesh(axis_type, place)
    # Such an operation is XLA's across devices, so only shard_map keeps it on the handlers.
    f, exact = example.f, example.exact
    if not example.splits:
        f = jax.shard_map(example.f, out_specs=jax.P("x"), in_specs=jax.P("x"))
        exact = lambda x: np.concatenate([*map(example.exact, np.split(x, mesh.shape["x"]))])  # noqa: E731
    with jax.set_mesh(mesh), on_handlers(place):
        x = put(mesh, example.x, "x")
        program = jitted(f).lower(x).compile()
        result = jax.block_until_ready(program(x))
    assert_close(result, exact(wide(example.x)), example.tolerance)
    assert collectives(program) == {}


def exported_and_loaded(example, **keywords):
    exported = export.export(jitted(example.f), **keywords)(example.x)
    return export.deserialize(exported.serialize())


@every_example
def test_a_default_export_runs_without_the_package(example):
    with cpu():
        loaded = exported_and_loaded(example, platforms=("cpu", "cuda"))
        assert_close(loaded.call(example.x), example.exact(wide(example.x)), example.tolerance)
    assert "@ltblas_" not in loaded.mlir_module()


@pytest.mark.gpu
@every_example
def test_a_forced_export_runs_the_handlers(example):
    allowed = list(map(export.DisabledSafetyCheck.custom_call, native.handlers()))
    with running("ffi"):
        result = jax.device_get(
            exported_and_loaded(example, disabled_checks=allowed).call(example.x)
        )
    assert_close(result, example.exact(wide(example.x)), example.tolerance)


def candidates_of(op, problem, target):
    """Gives a candidate for each config. On a GPU, each has been through a table's JSON."""
    for configs in offers_for(op, problem, target).configs.values():
        for config in configs:
            try:
                candidate = op.search(problem, config, target, target.gpu is not None).candidate
            except lt.UnsupportedError:
                # A real library may refuse some of several configs.
                assert target.gpu is not None
                assert len(configs) > 1
                continue
            stored = json.loads(json.dumps(candidate.config))
            yield restore(op, problem, "ffi", stored, target) if target.gpu else candidate


@library_ways
@every_example
def test_every_config_agrees_with_the_reference(example, way):
    with running(way):
        problems, _ = find_problems(with_gradient(example), [example.x])
        # Compressing has no reference. The products that read its bytes check it.
        tunable = [each for each in problems if each.op is not COMPRESS]
        assert tunable
        for each in tunable:
            samples = each.op.sample_inputs(each.problem)
            candidates = list(candidates_of(each.op, samples.problem, each.target))
            assert candidates
            operands = next(drawn_sets(samples.operands))
            runs = [samples.reference, *(samples.adapt(x.run) for x in candidates)]
            expected, *results = jax.jit(lambda *xs, runs=runs: [f(*xs) for f in runs])(*operands)
            for candidate, result in zip(candidates, results, strict=True):
                error = distance(list(result), list(expected))
                assert error <= samples.tolerance, candidate.description
