"""Our Hopper GEMM: each tiling and schedule, and dense products under implementation="kernel"."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._ops.gemm_kernel import Gemm, Tiling, call_gemm
from jax_ltblas._runtime.gpu import Card
from jax_ltblas._runtime.launch import Kernel

from support.numbers import (
    ACTIVATIONS,
    assert_all_close,
    assert_close,
    normal,
    small_integers,
    wide,
)
from support.programs import lower_for_cuda, shaped, targets
from support.ragged import exact_rows, exact_sums, routed_sizes
from support.replay import lowering_for, replaying
from support.ways import cpu, kernel_ways, running

TILINGS = [
    Tiling(256),
    Tiling(256, cluster_m=2, draws_tiles=True),
    Tiling(192, cluster_m=2),
    Tiling(128, cluster_n=2, draws_tiles=True),
    Tiling(64, cluster_n=2, stages=2),
]


def case(schedule, m, n, k, dtype, result):
    """Gives a launch, its arrays, and the exact result of the first item of its batch."""
    groups, along_k = 1 if schedule == "Dense" else 37, schedule != "RaggedSums"
    gemm = Gemm(
        schedule, 2, m, n, k, along_k, along_k and n % 2 == 1, dtype, result, groups, groups
    )
    a, b = normal((2, m, k), dtype), normal((groups if along_k else 1, k, n), dtype)
    sizes = routed_sizes((m if along_k else k) * 9 // 10, groups)
    if schedule == "Dense":
        exact = wide(a[0]) @ wide(b)
    else:
        exact = exact_rows(a[0], b, sizes)[None] if along_k else exact_sums(a[0].T, b[0], sizes)
    arrays = a if gemm.a_along_k else a.mT, b.mT if gemm.b_along_k else b
    return gemm, (*arrays, None if schedule == "Dense" else sizes[None]), exact


@pytest.mark.gpu
@pytest.mark.every_case
@pytest.mark.parametrize("schedule", ["Dense", "RaggedRows", "RaggedSums"])
@pytest.mark.parametrize(
    "problem",
    [
        *((333, 328, 200, BF16, F32), (700, 77, 75, F16, F16), (2300, 1032, 520, BF16, BF16)),
        (13, 333, 1000, BF16, BF16),
    ],
    ids=["f32", "odd", "several tiles a block", "few rows"],
)
def test_every_tiling_gives_the_same_right_bits(schedule, problem):
    gemm, arrays, exact = case(schedule, *problem)

    def by_each(a, b, sizes):
        first, *others = (call_gemm(gemm, each, a, b, sizes=sizes)[0] for each in TILINGS)
        return first[: len(exact)], [(each == first).all() for each in others]

    with running("kernel"):
        first, are_same = jax.device_get(jax.jit(by_each)(*arrays))
    assert_close(first, exact)
    assert all(are_same)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "result"), [(328, BF16), (333, BF16), (333, F32)], ids=str)
def test_every_tiling_s_whole_epilogue(n, result):
    gemm, (a, b, _), exact = case("Dense", 333, n, 40, BF16, result)
    gemm, bias = gemm._replace(activation="gelu", keeps_preactivation=True), normal((n,), result)

    def by_each(a, b, bias):
        return [[x[:1] for x in call_gemm(gemm, each, a, b, bias=bias)] for each in TILINGS[1:4]]

    with running("kernel"):
        results = jax.device_get(jax.jit(by_each)(a, b, bias))
    before = exact + wide(bias)
    assert_all_close(results, [[ACTIVATIONS["gelu"](before), before]] * len(results))


@pytest.mark.parametrize(
    ("schedule", "tiling", "result"),
    [("Dense", TILINGS[0], F32), ("RaggedRows", TILINGS[3], BF16), ("RaggedSums", TILINGS[1], F16)],
)
def test_launches_compile_and_pass_the_handler_s_checks(nvrtc, schedule, tiling, result):
    gemm, (a, b, sizes), _ = case(schedule, 512, 520, 512, BF16, result)
    with mock.patch.object(Kernel, "launch", Kernel.describe):
        call = call_gemm(gemm, tiling, jnp.asarray(a), jnp.asarray(b), sizes=sizes)
    (blocks, *_), _ = call.dry_run((9, 0), multiprocessors=7)
    assert blocks == (7 if schedule == "Dense" else 6)


@kernel_ways
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    "shape", [(200, 136, 72), (131, 77, 67), (1, 40, 9), (300, 1, 64)], ids=str
)
@pytest.mark.parametrize("types", [(BF16, BF16), (F16, F16), (BF16, F32)], ids=str)
def test_either_operand_either_way_round(way, trans_a, trans_b, shape, types):
    (m, n, k), (dtype, result) = shape, types
    a, b = small_integers((m, k), dtype), small_integers((k, n), dtype, 1)
    f = functools.partial(lt.gemm, trans_a=trans_a, trans_b=trans_b, preferred_element_type=result)
    with running(way):
        y = jax.device_get(jax.jit(f)(a.T if trans_a else a, b.T if trans_b else b))
    np.testing.assert_array_equal(y, (wide(a) @ wide(b)).astype(result))


@kernel_ways
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(("n", "dtype"), [(136, BF16), (77, F16)], ids=str)
def test_bias_and_activation_with_their_gradients(way, activation, n, dtype):
    x, w, bias = (
        small_integers((2, 70, 24), dtype),
        small_integers((24, n), dtype) / 8,
        normal((n,), dtype),
    )

    def with_gradients(*arrays):
        y, pullback = jax.vjp(functools.partial(lt.linear, activation=activation), *arrays)
        return y, pullback(jnp.ones_like(y))

    with running("xla"):
        expected = jax.device_get(with_gradients(*(each.astype(F32) for each in (x, w, bias))))
    with running(way):
        results = jax.device_get(jax.jit(with_gradients)(x, w.astype(dtype), bias))
    assert_close(results[0], ACTIVATIONS[activation](wide(x) @ wide(w) + wide(bias)))
    assert_all_close(results, expected, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activations_at_the_extremes(activation):
    values = np.float32(
        [np.nan, np.inf, 3e38, -3e38, -100, -9, -5, -3, -1e-3, 0, 1e-30, 4, 100, 1e20, -1e20, 1]
    )
    x, w = np.zeros((16, 8), BF16), np.zeros((8, 16), BF16)
    f = functools.partial(lt.linear, activation=activation, preferred_element_type=F32)
    with running("kernel"):
        y = jax.device_get(jax.jit(f)(x, w, values))
    np.testing.assert_allclose(y[3], ACTIVATIONS[activation](wide(values)), rtol=1e-4, atol=1e-15)


@kernel_ways
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda a, b, c: lt.gemm(a, b, c, alpha=2, beta=-1), [(3, 40, 24), (24, 16), (40, 16)]),
        (lambda a, b: lt.matmul(a, b), [(40, 24), (3, 24, 17)]),
        (jax.vmap(lt.matmul, 1, 1), [(40, 3, 24), (24, 3, 16)]),
        (lambda a, b: lt.accelerate(lambda: jnp.einsum("mk,kn->nm", a, b))(), [(41, 24), (24, 16)]),
    ],
    ids=["scales", "shared lhs", "batch inside", "transposed result"],
)
def test_other_arrangements(way, f, shapes):
    arrays = [small_integers(shape, F16, seed) for seed, shape in enumerate(shapes)]
    with cpu(), lt.options(implementation="xla"):
        expected = f(*arrays)
    with running(way):
        np.testing.assert_array_equal(jax.jit(lambda *xs: f(*xs))(*arrays), expected)


def test_the_default_writes_a_large_odd_result_in_place():
    operands = shaped(4096, 768), shaped(768, 50257)
    text = lower_for_cuda(lt.matmul, *operands, implementation="auto").text
    assert ("@ltblas_launch" in text, "stablehlo.slice" in text) == (True, False)
    with replaying():
        [entry] = lt.explain(lt.matmul, *operands)
    assert (entry.implementation, "rows padded" in entry.reason) == ("kernel", True)
    assert targets(lt.matmul, *operands) == ["ltblas_matmul"]


def test_the_library_keeps_an_odd_result_whose_slice_a_reader_can_fuse():
    def loss(x, w):
        return jax.nn.logsumexp(lt.matmul(x, w), -1)

    found = targets(loss, shaped(4096, 768), shaped(768, 50257), implementation="auto")
    assert found == ["ltblas_matmul"]


def test_another_card_keeps_the_library():
    with replaying(), lowering_for(card=Card("A100", (8, 0))):
        [entry] = lt.explain(lt.matmul, shaped(4096, 768), shaped(768, 50257))
    assert entry.implementation == "ffi"


def test_kernel_names_a_type_that_it_lacks():
    with pytest.raises(lt.UnsupportedError, match="our kernel has no product of float32"):
        targets(lt.matmul, *[shaped(8, 8, dtype="float32")] * 2, implementation="kernel")
