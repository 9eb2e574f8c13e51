"""Batch norm under JAX's transformations, and on meshes, where it sees the whole batch."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jax_ltblas as lt

from support.meshes import (
    as_on_cuda,
    every_axis_type,
    every_place,
    make_mesh,
    on_handlers,
    put,
    sharding,
    spec,
)
from support.norms import (
    EPILOGUES,
    Arguments,
    Reference,
    activation_of,
    every_runner,
    inference,
    training,
    with_gradients,
)
from support.numbers import assert_all_close, assert_close, normal
from support.programs import collectives, saved_arrays
from support.ways import cpu, kernel_ways, library_calls, library_ways, running


def by_autodiff(epilogue, a, moments=None):
    """The textbook formula, with channels last."""
    axes = tuple(range(a.x.ndim - 1))
    mean, var = moments or (a.x.mean(axes), a.x.var(axes))
    y = (a.x - mean) * lax.rsqrt(var + 1e-5) * a.scale + a.bias
    y = y if a.residual is None else y + a.residual
    return getattr(jax.nn, activation_of(epilogue) or "identity")(y), (mean, var)


def loss_of(f):
    def loss(arguments):
        y, (mean, var) = f(arguments)
        return (jnp.sin(y) * y).sum() + (mean * var).sum()

    return loss


@pytest.mark.each_value
@library_ways
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("epilogue", ["none", "add_relu"])
def test_second_order_through_the_moments_against_finite_differences(epilogue, way):
    arguments = Arguments.draw((5, 4), dtype="float64", epilogue=epilogue)

    @jax.jit
    def f(arguments, moments):
        y, updated = training(epilogue, running=moments, momentum=0.5, unbiased=True)(arguments)
        return y, updated, inference(moments, epilogue)(arguments)

    with running(way):
        check_grads(f, (arguments, lt.Moments(arguments.bias, arguments.scale**2 + 1)), 2, eps=1e-6)


@pytest.mark.usefixtures("x64")
def test_second_order_under_a_mask():
    f = jax.jit(training("relu", mask=np.arange(6)[:, None] != 2))
    check_grads(f, (Arguments.draw((6, 3), dtype="float64"),), 2, eps=1e-6)


TRANSFORMATIONS = {
    "hessian": jax.hessian,
    "transposed pullback": lambda loss: (
        lambda a: jax.linear_transpose(jax.vjp(loss, a)[1], 1.0)((a,))
    ),
    "checkpoint": lambda loss: jax.grad(jax.checkpoint(loss)),
    "cond": lambda loss: jax.grad(lambda a: lax.cond(a.x.sum() > 0, loss, lambda a: -loss(a), a)),
    "accelerate outside": lambda loss: lt.accelerate(jax.grad(loss)),
}


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("epilogue", ["add_relu", "add_silu"])
@pytest.mark.parametrize("mask", [None, True], ids=["whole", "in steps"])
def test_transformations_agree_with_autodiff(mask, epilogue, name, way):
    arguments, transform = Arguments.draw((6, 4), epilogue=epilogue), TRANSFORMATIONS[name]
    expected = jax.jit(transform(loss_of(functools.partial(by_autodiff, epilogue))))(arguments)
    with running(way):
        found = jax.jit(transform(loss_of(training(epilogue, mask=mask))))(arguments)
        assert_all_close(found, expected, 1e-4)


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("name", Arguments._fields)
def test_the_gradient_of_one_argument(name, way):
    arguments = Arguments.draw((6, 4), epilogue="add_relu")

    def gradient(f):
        of_one = jax.grad(lambda x: loss_of(f)(arguments._replace(**{name: x})))
        return jax.jit(of_one)(getattr(arguments, name))

    expected = gradient(functools.partial(by_autodiff, "add_relu"))
    with running(way):
        assert_close(gradient(training("add_relu")), expected)


@pytest.mark.each_value
@every_runner
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
@pytest.mark.parametrize(
    "in_axes",
    [(0, None, None, 0), (1, 0, 1, 2), (2, None, 0, None), (None, 0, None, None)],
    ids=str,
)
@pytest.mark.parametrize("mask", [None, True], ids=["whole", "in steps"])
def test_vmap_adds_no_calls(mask, in_axes, order, way):
    one = Arguments.draw((6, 4), epilogue="add_relu")
    arguments = Arguments(
        *(
            x if axis is None else np.stack([x, x[::-1] / 2, x**2], axis)
            for x, axis in zip(one, in_axes, strict=True)
        )
    )

    def mapped(f):
        vmap = functools.partial(jax.vmap, in_axes=(Arguments(*in_axes),))
        if order == "vmap of grad":
            return vmap(jax.value_and_grad(loss_of(f)))
        return jax.value_and_grad(lambda a: vmap(loss_of(f))(a).sum())

    expected = jax.jit(mapped(functools.partial(by_autodiff, "add_relu")))(arguments)
    with running(way):
        before = library_calls()
        assert_all_close(
            jax.jit(mapped(training("add_relu", mask=mask)))(arguments), expected, 1e-4
        )
        assert way in ("xla", "auto") or library_calls() == before + (4 if mask else 2)


@library_ways
def test_instance_and_group_normalisation_and_nested_vmap(way):
    x = normal((3, 5, 2, 8))

    def normalised(x, axis):
        return Reference(
            Arguments(x, *(np.full([x.shape[a] for a in axis], v) for v in (1, 0))), axis=axis
        ).y

    def one(x, axis=-1):
        return lt.batch_norm(x, None, None, axis=axis)[0]

    groups = x.reshape(3, 5, 2, 4, 2)
    with running(way):
        assert_close(jax.vmap(one)(x), normalised(x, (0, 3)))
        assert_close(jax.vmap(functools.partial(one, axis=-2))(groups), normalised(groups, (0, 3)))
        assert_close(jax.vmap(jax.vmap(one, 1, 1))(x), normalised(x, (0, 2, 3)))


@pytest.mark.each_value
@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("mode", ["training", "masked", "inference"])
def test_a_gradient_keeps_x_and_at_most_one_more_activation(mode, epilogue, implementation):
    arguments = jax.tree.map(jnp.asarray, Arguments.draw((8, 32, 64), -1, "bfloat16", epilogue))
    keywords = {"epilogue": epilogue, "implementation": implementation}
    f = {
        "training": training(**keywords),
        "masked": training(mask=np.ones((8, 32, 1), bool), **keywords),
        "inference": inference((arguments.bias, arguments.scale**2), **keywords),
    }[mode]
    assert saved_arrays(jax.jit(f), arguments, size=arguments.x.size) <= 1 + ("add_" in epilogue)
    pullback = jax.vjp(jax.jit(f), arguments)[1]
    assert sum(x.nbytes for x in jax.tree.leaves(pullback)) < 2.3 * arguments.x.nbytes


@pytest.mark.every_case
@pytest.mark.parametrize("mask", [None, True], ids=["whole", "in steps"])
@pytest.mark.parametrize(("shape", "axis"), [((64, 64), -1), ((4096, 4), -1), ((64, 8, 7, 7), 1)])
def test_a_residual_and_relu_cost_the_gradient_a_bit_an_element(shape, axis, mask):
    arguments = jax.tree.map(jnp.asarray, Arguments.draw(shape, axis, "bfloat16", "add_relu"))
    pullback = jax.vjp(jax.jit(training("add_relu", axis=axis, mask=mask)), arguments)[1]
    large = {id(x): x.nbytes for x in jax.tree.leaves(pullback) if x.size > 256}
    assert sum(large.values()) == arguments.x.nbytes + arguments.x.size // 8


@pytest.mark.parametrize("way", kernel_ways.args[1])
def test_the_passes_may_run_on_different_implementations(way):
    arguments = Arguments.draw((33, 8), epilogue="add_relu")
    expected = Reference(arguments, "add_relu")
    dy, f = expected.cotangent("float32"), training("add_relu", implementation="auto")

    def forward(arguments):
        return jax.vjp(f, arguments, has_aux=True)[1]

    with cpu():
        from_xla = jax.device_get(jax.jit(forward)(arguments))
    with running(way):
        from_kernel = jax.device_get(jax.jit(lambda a: forward(a))(arguments))
        before = library_calls()
        assert_all_close(jax.jit(lambda p: p(dy))(from_xla), expected.gradients(dy))
        assert library_calls() > before
    with cpu():
        assert_all_close(jax.jit(lambda p: p(dy))(from_kernel), expected.gradients(dy))


@library_ways
def test_within_one_program_that_check_costs_nothing(way):
    arguments = Arguments.draw((33, 8), epilogue="add_relu")
    with running(way):
        program = with_gradients(training("add_relu")).lower(arguments, arguments.x).compile()
        jax.block_until_ready(program(arguments, arguments.x))
    assert "conditional(" not in program.as_text()


SHAPE = (16, 12, 6, 8)
# Each of eight devices sends three moments, and a gradient needs a few sums.
MOST_MOVED = (3 * 8 + 6) * SHAPE[-1]


def assert_only_channels_move(program):
    moved = collectives(program)
    assert "all-gather" not in moved
    assert sum(moved.values()) <= MOST_MOVED


def case(mask=True):
    arguments = Arguments.draw(SHAPE, epilogue="add_relu")
    expected = Reference(arguments, "add_relu", mask=mask)
    dy = expected.cotangent("float32")
    return arguments, dy, (expected.y, expected.mean, expected.var, expected.gradients(dy))


@pytest.mark.each_value
@every_axis_type
@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("is_set", [False, True], ids=["mesh not set", "mesh set"])
@pytest.mark.parametrize("layout", ["xy,_,_,_", "x,y,_,_", "x,_,_,y", "_,_,_,y"])
def test_a_sharded_batch(layout, is_set, implementation, axis_type):
    mesh, (arguments, dy, expected) = make_mesh(axis_type), case()
    layouts = Arguments(layout, "_", "_", layout)
    placed = Arguments(*map(put, [mesh] * 4, arguments, layouts)), put(mesh, dy, layout)
    with as_on_cuda(implementation), jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        program = with_gradients(training("add_relu")).lower(*placed).compile()
        results = program(*placed)
    assert_all_close(results, expected)
    assert results[0].sharding.is_equivalent_to(sharding(mesh, layout), 4)
    if layout[-1] == "_":
        assert_only_channels_move(program)
    assert sum(collectives(program).values()) <= MOST_MOVED


@pytest.mark.each_value
@every_place
@every_axis_type
@pytest.mark.parametrize("is_masked", [False, True], ids=["whole", "masked"])
@pytest.mark.parametrize("how", ["sharded", "axis_name"])
def test_each_device_runs_the_kernels_with_one_exchange_a_pass(how, is_masked, axis_type, place):
    mesh, rows = make_mesh(axis_type, place), spec("xy,_,_,_")
    mask = np.arange(16).reshape(-1, 1, 1, 1) > (4 if is_masked else -1)
    arguments, dy, expected = case(mask)
    x, residual, dy, mask = (put(mesh, each, "xy,_,_,_") for each in (*arguments[::3], dy, mask))

    def f(a, mask):
        name = ("x", "y") if how == "axis_name" else None
        return training("add_relu", axis_name=name, mask=mask if is_masked else None)(a)

    if how == "axis_name":
        specs = Arguments(rows, spec(""), spec(""), rows), rows
        f = jax.shard_map(f, in_specs=specs, out_specs=(rows, spec("")))
    both, placed = with_gradients(lambda a: f(a, mask)), arguments._replace(x=x, residual=residual)
    with jax.set_mesh(mesh), on_handlers(place):
        program = both.lower(placed, dy).compile()
        assert_all_close(program(placed, dy), expected)
        assert mesh.size == 1 or len({x.problem for x in lt.explain(both, placed, dy)}) >= 4
    assert_only_channels_move(program)
    assert program.as_text().count(" all-reduce(") <= 2


def test_rows_that_devices_split_unevenly():
    mesh, arguments = make_mesh(), Arguments.draw((11, 3, 8), epilogue="relu")
    expected = Reference(arguments, "relu")
    dy = expected.cotangent("float32")

    def f(a):
        x = lax.with_sharding_constraint(a.x, sharding(mesh, "xy,_,_"))
        y, moments = training("relu")(a._replace(x=x))
        return lax.with_sharding_constraint(y, sharding(mesh, "xy,_,_")), moments

    with on_handlers():
        results = with_gradients(f)(arguments, dy)
        assert "mask" not in str(lt.explain(f, arguments))
    assert_all_close(results, (expected.y, expected.mean, expected.var, expected.gradients(dy)))


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_a_batch_that_only_a_constraint_shards(implementation):
    mesh, (arguments, dy, expected) = make_mesh(), case()

    def f(a):
        x = lax.with_sharding_constraint(a.x, sharding(mesh, "xy,_,_,_"))
        return training("add_relu", implementation=implementation)(a._replace(x=x))

    assert_all_close(with_gradients(f)(arguments, dy), expected)
    by_rows = sharding(mesh, "xy,_,_,_")
    forward = jax.jit(lambda a: f(a)[0], out_shardings=by_rows)
    assert_only_channels_move(forward.lower(arguments).compile())


@pytest.mark.each_value
@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize(("layout", "axis"), [("xy,_,_,_", -1), ("x,y,_,_", -1), ("xy,_,_,_", 1)])
@pytest.mark.parametrize("batch", [8, 64])
def test_a_batch_that_only_in_shardings_shards(batch, layout, axis, implementation):
    x, rows = normal((batch, 8, 6, 8)), sharding(make_mesh(), layout)
    f = training(axis=axis, implementation=implementation)
    program = jax.jit(lambda x: f(Arguments(x, 1, 0))[0], in_shardings=rows).lower(x).compile()
    assert_close(program(x), Reference(Arguments(x, np.ones(8), np.zeros(8)), axis=axis).y)
    assert_only_channels_move(program)


@every_axis_type
def test_a_sharded_mask_and_a_large_mean(axis_type):
    mesh, mask = make_mesh(axis_type), normal((16, 12, 1, 1)) > 0
    x = normal(SHAPE) + 1e4
    expected = Reference(Arguments(x, np.ones(8), np.zeros(8)), mask=mask)
    with jax.set_mesh(mesh):
        for each in (mask, put(mesh, mask, "xy,_,_,_")):
            _, moments = lt.batch_norm(put(mesh, x, "xy,_,_,_"), None, None, mask=each)
            np.testing.assert_allclose(moments.var, expected.var, rtol=1e-5)


@pytest.mark.each_value
@every_axis_type
@pytest.mark.parametrize("implementation", ["auto", "xla"])
@pytest.mark.parametrize("is_masked", [False, True], ids=["whole", "unevenly masked"])
def test_axis_name_under_shard_map(is_masked, implementation, axis_type):
    mesh, rows = make_mesh(axis_type), spec("xy,_,_,_")
    mask = np.arange(16).reshape(-1, 1, 1, 1) > (4 if is_masked else -1)
    arguments, dy, expected = case(mask)

    @jax.shard_map(
        in_specs=(Arguments(rows, spec(""), spec(""), rows), rows), out_specs=(rows, spec(""))
    )
    def f(a, mask):
        return training("add_relu", axis_name=("x", "y"), mask=mask if is_masked else None)(a)

    x, residual, dy, mask = (put(mesh, each, "xy,_,_,_") for each in (*arguments[::3], dy, mask))
    arguments = arguments._replace(x=x, residual=residual)
    with as_on_cuda(implementation), jax.set_mesh(mesh):
        program = with_gradients(lambda a: f(a, mask)).lower(arguments, dy).compile()
        assert_all_close(program(arguments, dy), expected)
    assert_only_channels_move(program)


@pytest.mark.parametrize("mapping", ["vmap", "pmap", "groups"])
def test_axis_name_keeps_the_variance_at_a_large_mean(mapping):
    x = normal((8, 5, 4)) + 1e4
    groups = [[0, 1, 2, 3], [4, 5, 6, 7]] if mapping == "groups" else None

    def variance(x):
        keywords = {"axis_name": "i", "axis_index_groups": groups, "unbiased": True}
        return lt.batch_norm(x, None, None, **keywords)[1].var

    if mapping == "vmap":
        actual = jax.vmap(variance, axis_name="i")(x)
    else:
        actual = jax.pmap(variance, "i", devices=jax.devices("cpu"))(x)
    parts = x.astype(float).reshape(len(groups or [0]), -1, 4)
    np.testing.assert_allclose(actual, parts.var(1, ddof=1).repeat(8 // len(parts), 0), rtol=1e-3)


def test_groups_of_different_sizes():
    x, groups = normal((8, 5, 4)), [[0, 2, 7], [1, 3, 4, 5, 6]]

    def means(groups):
        f = training(axis_name="i", axis_index_groups=groups)
        return jax.vmap(lambda x: f(Arguments(x, 1, 0))[1].mean, axis_name="i")(x)

    for group in groups:
        assert_close(means(groups)[group[-1]], x[group].mean((0, 1)))
    with pytest.raises(ValueError, match="must hold each of the 8 indices of 'i' once"):
        means(groups[:1])
    with pytest.raises(TypeError, match="axis_index_groups must be lists of integers"):
        means([0, 1])


@every_place
@every_axis_type
def test_each_devices_own_statistics_run_on_the_handlers(axis_type, place):
    mesh, rows = make_mesh(axis_type, place), spec("xy,_,_,_")
    arguments = Arguments.draw(SHAPE, epilogue="add_relu")
    specs = {"in_specs": (Arguments(rows, spec(""), spec(""), rows),), "out_specs": rows}
    x, residual = (put(mesh, each, "xy,_,_,_") for each in arguments[::3])

    def by_device(implementation):
        f = training("add_relu", implementation=implementation)
        mapped = jax.shard_map(lambda a: f(a)[0], **specs)
        return with_gradients(mapped)(arguments._replace(x=x, residual=residual), residual)

    with jax.set_mesh(mesh), on_handlers(place):
        assert_all_close(by_device("ffi"), by_device("xla"), 1e-4)


@every_place
@every_axis_type
def test_inference_partitions_onto_the_handlers(axis_type, place):
    mesh, arguments = make_mesh(axis_type, place), Arguments.draw(SHAPE, epilogue="add_relu")
    moments = arguments.bias, arguments.scale**2 + 1
    x, residual = (put(mesh, each, "x,_,_,y") for each in arguments[::3])
    placed = arguments._replace(x=x, residual=residual)
    with on_handlers(place):
        program = jax.jit(inference(moments, "add_relu")).lower(placed).compile()
        assert_close(program(placed), Reference(arguments, "add_relu", moments=moments).y)
    assert not collectives(program)


@every_axis_type
def test_vmap_over_a_sharded_axis(axis_type):
    mesh, x, scale = make_mesh(axis_type), normal(SHAPE), normal((8,))
    loss = jax.vmap(lambda x, scale: lt.batch_norm(x, scale, None)[0] ** 3, (0, None))
    gradient = jax.jit(jax.grad(lambda *arrays: loss(*arrays).sum(), (0, 1)))
    expected = gradient(x, scale)
    with jax.set_mesh(mesh):
        assert_all_close(gradient(put(mesh, x, "xy,_,_,_"), scale), expected)


@every_runner
@pytest.mark.parametrize("epilogue", ["none", "add_relu"])
@pytest.mark.parametrize("name", ["jvp", "jvp of running", "grad", "vmap", "vmap of running"])
def test_a_pass_that_updates_the_running_moments_itself(name, epilogue, way):
    a = Arguments.draw((40, 16), epilogue=epilogue)
    old = lt.Moments(normal((16,), seed=5), normal((16,), seed=6) ** 2)

    def ours(a, old):
        return training(epilogue, running=old, momentum=0.75, unbiased=True)(a)

    def apart(a, old):
        y, batch = training(epilogue, unbiased=True, implementation="xla")(a)
        return y, jax.tree.map(lambda x, y: 0.75 * x + 0.25 * y, old, batch)

    def stacked(tree):
        return jax.tree.map(lambda x: jnp.stack([x, 2 * x + 1], -1), tree)

    transformed = {
        "jvp": lambda f: jax.jvp(f, (a, old), (a, old)),
        "jvp of running": lambda f: jax.jvp(functools.partial(f, a), (old,), (old,)),
        "grad": lambda f: jax.grad(
            lambda *xs: sum(jnp.sin(x).sum() for x in jax.tree.leaves(f(*xs))), (0, 1)
        )(a, old),
        "vmap": lambda f: jax.vmap(f, (-1, None))(stacked(a), old),
        "vmap of running": lambda f: jax.vmap(f, (None, -1), (None, 0))(a, stacked(old)),
    }[name]
    with cpu():
        expected = transformed(apart)
    with running(way):
        assert_all_close(jax.jit(lambda: transformed(ours))(), expected, 1e-4)
