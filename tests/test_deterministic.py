"""Under `deterministic=True`, gradients leave XLA no sum whose order it could pick by timing."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jax_ltblas as lt

from support.numbers import assert_close, small_integers
from support.programs import lower_for_cuda
from support.ways import cpu, library_ways, running


def layer(a, b, c, bias, alpha, beta):
    return lt.gemm(a, b, c, bias=bias, alpha=alpha, beta=beta, precision="highest")


def gradients(f):
    def step(*arrays):
        result, pullback = jax.vjp(f, *arrays)
        return pullback(result)

    return step


def operands(dtype, mapped=()):
    shapes = (2, 5, 7), (7, 3), (5, 1), (3,)
    arrays = [small_integers(shape, dtype) for shape in shapes]
    return *arrays, *(np.full(mapped, scale, dtype) for scale in (0.5, 2))


STEPS = {
    "once": (gradients(layer), ()),
    "twice": (gradients(gradients(layer)), ()),
    "mapped scales": (gradients(jax.vmap(layer, (0, None, None, None, 0, 0))), (2,)),
}


@library_ways
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in STEPS), ("once", "bfloat16"), ("once", "complex64")],
)
def test_sums_in_gradients_run_on_the_library(way, name, dtype):
    step, mapped = STEPS[name]
    arrays = operands(dtype, mapped)
    with cpu(), lt.options(implementation="xla"):
        expected = jax.device_get(jax.jit(step)(*arrays))
    with lt.options(deterministic=True):
        text = lower_for_cuda(step, *arrays, implementation="auto").text
        with running(way):
            jax.tree.map(assert_close, jax.jit(step)(*arrays), expected)
    # Undoing the addend's squeeze sums one term.
    assert set(re.findall(r"stablehlo\.reduce.*: \(tensor<(\w+)>", text)) <= {"5x1xf32"}
    assert "dot_general" not in text


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "shard_map"])
def test_sharded_gradients_stay_right(axis_type):
    arrays, rows = operands("float32"), PartitionSpec("x")
    kind = getattr(jax.sharding.AxisType, axis_type, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])

    dense = lt.linear
    if axis_type == "shard_map":
        dense = jax.shard_map(dense, in_specs=(rows, *[PartitionSpec()] * 2), out_specs=rows)
    a, b, _, bias, *_ = arrays
    with jax.set_mesh(mesh), lt.options(deterministic=True):
        _, weight, gradient = jax.jit(gradients(dense))(jax.device_put(a, rows), b, bias)
    assert_close(gradient, (a @ b + bias).sum((0, 1)))
    assert_close(weight, np.einsum("bmk,bmn->kn", a, a @ b + bias))
