"""What runs a sharded product, and what `explain` and `tune` see of it."""

import concurrent.futures
import socket
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding

import jax_ltblas as lt
from jax_ltblas._ops.matmul import reference as matmul_reference
from jax_ltblas.tuning import Table
from jax_ltblas.tuning._results import find_problems

from support.doubling import double, entry, table_of
from support.meshes import as_on_cuda, every_axis_type, make_mesh, put, sharding, spec
from support.numbers import small_integers
from support.processes import run_script
from support.programs import collectives, lower_for_cuda


def sharded(mesh, text, *shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(mesh, text))


@every_axis_type
def test_explain_shows_each_devices_share(axis_type):
    mesh = make_mesh(axis_type)
    x, w = sharded(mesh, "x,_", 4096, 768), sharded(mesh, "_,y", 768, 3072)
    with as_on_cuda("auto"):
        (layer,) = lt.explain(lambda x, w: lt.linear(x, w, activation="gelu"), x, w)
    assert (layer.implementation, layer.problem[:12]) == ("ffi", "2048×768×768")
    assert "one device's share; XLA applies GELU in a pass of its own" in layer.reason


def test_a_split_sum_leaves_its_epilogue_and_here_the_product_to_xla():
    mesh = make_mesh()
    x, w = sharded(mesh, "_,y", 4096, 768), sharded(mesh, "y,_", 768, 3072)
    with as_on_cuda("auto"):
        (layer,) = lt.explain(lambda x, w: lt.linear(x, w, activation="gelu"), x, w)
    assert (layer.implementation, layer.problem[:13]) == ("xla", "4096×3072×192")
    assert "gelu" not in layer.problem
    assert "before a sum across devices" in layer.reason


def test_where_no_share_could_gain_the_program_is_jnps():
    mesh = make_mesh()
    arrays = sharded(mesh, "x,_", 4096, 1024), sharded(mesh, "_,y", 1024, 4096)
    assert "custom_call" not in lower_for_cuda(lt.matmul, *arrays, implementation="auto").text
    with as_on_cuda("auto"):
        (product,) = lt.explain(lt.matmul, *arrays)
    assert "however it is split" in product.reason


def test_an_int8_product_is_kept_off_xlas_faulty_kernel_by_its_share():
    mesh = make_mesh()
    a, b = (
        sharded(mesh, "x,y", 1024, 64, dtype="int8"),
        sharded(mesh, "y,_", 64, 1024, dtype="int8"),
    )
    with as_on_cuda("auto"):
        jitted = jax.jit(lambda a, b: lt.matmul(a, b, preferred_element_type="int32"))
        assert "f32[512,1024]" in jitted.lower(a, b).compile().as_text()


@pytest.mark.parametrize(("checks", "k"), [(True, 1024), (False, 16384), (False, 2**18)])
def test_so_is_one_that_goes_to_xla_whole(checks, k):
    def product(a):
        return lt.matmul(a, a.T, preferred_element_type="int32")

    mesh, a = make_mesh(), np.random.default_rng(0).integers(-128, -60, (4, k), "int8")
    specs = {"in_specs": spec(""), "out_specs": spec("")}
    f = jax.jit(jax.shard_map(product, mesh=mesh, axis_names={"x"}, **specs))
    flag = mock.patch.object(matmul_reference, "xla_checks_its_kernels", return_value=checks)
    with as_on_cuda("auto"), flag:
        lowered = f.lower(placed := put(mesh, a, "_,y"))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert {"xi8>" in line for line in products} == {False}
    np.testing.assert_array_equal(lowered.compile()(placed), a.astype("int32") @ a.T)


def test_a_shard_map_over_some_axes_takes_xla_and_says_why():
    mesh = make_mesh()
    a, b = put(mesh, small_integers((8, 16)), "x,y"), put(mesh, small_integers((16, 4)), "y,_")
    specs = {"in_specs": (spec("x,_"), spec("")), "out_specs": spec("x,_")}
    f = jax.jit(jax.shard_map(lt.matmul, mesh=mesh, axis_names={"x"}, **specs))
    with as_on_cuda("auto"):
        np.testing.assert_array_equal(f(a, b), a @ b)
        (product,) = lt.explain(f, a, b)
    assert (product.implementation, "only some mesh axes" in product.reason) == ("xla", True)
    with as_on_cuda(), pytest.raises(lt.UnsupportedError, match="only some mesh axes"):
        f(a, b)


def test_an_abstract_mesh_lowers_and_compiles_later():
    mesh = make_mesh()
    x = put(mesh, small_integers((8, 8)), "x,_")
    abstract = jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=NamedSharding(mesh.abstract_mesh, spec("x,_"))
    )
    with as_on_cuda():
        traced = jax.jit(lambda x: lt.matmul(x, x)).trace(abstract)
        lowered = traced.lower(lowering_platforms=("cpu",))
        program = lowered.compile(device_assignment=tuple(mesh.devices.flat))
    np.testing.assert_array_equal(program(x), x @ x)


def test_tuning_sees_each_devices_share_and_its_neighbours():
    mesh = make_mesh()
    x, w = sharded(mesh, "x,_", 64, 32), sharded(mesh, "_,y", 32, 128)
    with as_on_cuda("auto"):
        problems, _ = find_problems(lambda x, w: lt.matmul(lt.matmul(x, w) + 1, w.T), (x, w))
    assert [str(found)[:8] for found in problems] == ["32×32×32"] * 2
    (first,), (second,) = (found.surroundings for found in problems)
    assert (list(first.neighbours), first.array_bytes[2], second.neighbours) == ([2], 2048, {})


def doubled(size, text="xy"):
    return sharded(make_mesh(), text, size, dtype="float32")


def test_another_operation_is_partitioned_and_tuned_by_stating_a_rule(world, cache):
    world.rule_prefers_handler = False
    assert lt.explain(double, doubled(64))[0].implementation == "xla"
    (outcome,) = lt.tune(double, doubled(64), budget=0.3)
    assert (outcome.problem, len(Table.load(cache))) == ("doubling of 8", 1)
    (decision,) = lt.explain(double, doubled(64))
    assert (decision.problem, "the quick kernel" in decision.reason) == ("doubling of 8", True)


@pytest.mark.usefixtures("world")
def test_an_untuned_share_is_a_miss(cache):
    with lt.options(on_miss="error"):
        with pytest.raises(lt.TuningMissError, match="however it is split"):
            jax.jit(double).lower(doubled(64))
        table_of(entry(("quick", 1), ("plain", 2), size=8)).save(cache)
        assert lt.explain(double, doubled(64))[0].implementation == "ffi"
        assert lt.explain(double, doubled(64, "x"))[0].implementation == "missing"
        # XLA passes on the message of an error in its partitioner, but not the type.
        with pytest.raises(jax.errors.JaxRuntimeError, match="forbids the untuned doubling of 32"):
            jax.jit(double).lower(doubled(64, "x")).compile()


def test_one_product_on_meshes_of_different_sizes():
    programs, whole = [], small_integers((48, 48))
    for count in (2, 3, 2, 8):
        x = put(make_mesh(shape=(count, 1)), whole, "x,_")
        with as_on_cuda():
            programs.append(jax.jit(lambda x: lt.matmul(x, whole)).lower(x).compile())
        assert not collectives(programs[-1])
        np.testing.assert_array_equal(programs[-1](x), whole @ whole)


def test_tuning_changes_a_sharded_programs_cache_key_and_searching_does_not(world, cache):
    def text():
        return jax.jit(lambda x: double(x)).lower(doubled(64)).as_text()

    untuned = text()
    table_of(entry(("searched", 5), origin="search")).save(cache)
    assert text() == untuned
    table_of(entry(("quick", 1), ("plain", 2))).save(cache)
    assert text() != untuned


def test_arrays_on_two_meshes():
    wide, tall = make_mesh(), make_mesh(shape=(4, 2))
    a, b = put(wide, small_integers((8, 16)), "x,_"), small_integers((16, 8))

    def f(a):
        return lt.matmul(a, lax.with_sharding_constraint(b, sharding(tall, "_,y")))

    with as_on_cuda():
        np.testing.assert_array_equal(jax.jit(f)(a), a @ b)


def test_two_processes_compile_one_program_and_get_jnps_results():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def host(index):
        return run_script("host.py", port, index, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        first, second = threads.map(host, (0, 1))
    assert first == second
    assert first["ours"] == first["jnp"]
    assert first["calls"] == 5
    assert "Tune in a single process" in first["tune"]


@pytest.mark.gpu
def test_the_gpus_own_partitioner_calls_back_searches_and_runs_a_share():
    report = run_script("first_of_many.py")
    assert (report["devices"], report["shard"]) == (8, [512, 128])
    assert (report["searches"], report["launches"], report["copies"]) == (1, 1, 0)
    assert report["collectives"] == ["reduce-scatter"]
