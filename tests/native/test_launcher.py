"""The handler `ltblas_launch`, and the Python that describes a launch to it."""

import contextlib
import dataclasses
import functools
import json
import textwrap
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from native import launches
from native.launches import DEFINES, on_hopper, portable

import jax_ltblas as lt
from jax_ltblas._runtime.extension import statistics
from jax_ltblas._runtime.gpu import Card, card_of, local_gpu
from jax_ltblas._runtime.launch import MULTIPROCESSORS, Dim, In, Int32, Kernel, Out, TensorMap

from support.processes import IMPORT_PATH, run_python

H100 = (9, 0)
SCALARS = (
    *(np.True_, np.int8(-3), jnp.bfloat16.dtype.type(1.5), np.int32(-(2**31)), np.float32(0.1)),
    *(np.int64(-(2**40) - 1), np.float64(np.pi), np.complex128(1e300 - 2j)),
)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def counting(*shape, dtype="float32"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def echo(x, how):
    sizes = Dim(x, 0) * 2**33 + 1, Int32(Dim(x, -1))
    arguments = Out((11, 16), np.uint8, zeroed=True), None, *SCALARS, *sizes
    return how(portable("echo"), *arguments, defines=DEFINES, grid=1, block=1)


def echoed(x):
    values = np.int64(0), *SCALARS, np.int64(x.shape[0] * 2**33 + 1), np.int32(x.shape[-1])
    return [np.asarray(value).tobytes() for value in values]


def report_build(kernel=None, how=Kernel.launch, **geometry):
    kernel = kernel or portable("report_build")
    return how(kernel, Out((7,), np.uint32), defines=DEFINES, **{"grid": 1, "block": 1} | geometry)


# These tests need no GPU.


def test_every_kind_of_argument_reaches_the_handler(nvrtc):
    x = shaped(3, 5)
    _, (_, *values) = echo(x, Kernel.describe).dry_run(H100)
    assert values == echoed(x)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (lambda x: (Dim(x, 0).ceil_div(32), Dim(x, 1), 2), [32, 7, 2]),
        (lambda x: Dim(x, 2).ceil_div(32), [0, 1, 1]),
        (lambda x: (1 + Dim(x, 0) // Dim(x, 1)) * 3, [429, 1, 1]),
        (
            lambda x: (Dim(x, 0).at_most(MULTIPROCESSORS // 8 * 8), Dim(x, 1).at_most(9)),
            [128, 7, 1],
        ),
    ],
)
def test_a_grid_comes_from_buffers_and_the_card(nvrtc, size, expected):
    call = report_build(how=Kernel.describe, grid=size(shaped(1000, 7, 0)))
    assert call.dry_run(H100, multiprocessors=132)[0] == expected


def test_tensor_maps_and_clusters_match_their_kernels(nvrtc):
    boxes = launches.add_one_by_boxes(shaped(37, 100), how=Kernel.describe)
    assert boxes.dry_run(H100)[0] == [4, 3, 1]
    assert launches.rotate_in_cluster(shaped(8, 64), 4, Kernel.describe).dry_run(H100)[0][0] == 8


def test_a_buffer_that_is_named_twice_is_passed_once_and_results_keep_their_order():
    x, first, second = shaped(8, 8), Out((1,), "int32"), Out((8, 8), "int32")
    arguments = Dim(second, 0), In(x, alignment=64), first, TensorMap(second, (8, 8)), x, second
    call = portable("echo").describe(*arguments, grid=Dim(x, 0), block=1)
    assert (call.operands, call.results) == ([x], [first, second])


def test_scratch_is_not_returned_and_aliases_reach_xla():
    def lowered(f, x):
        return jax.jit(f).trace(x).lower(lowering_platforms=("cuda",))

    reversal = lowered(launches.reverse, shaped(5, dtype="int32"))
    assert len(reversal.out_info) == 1
    assert "-> (tensor<5xi32>, tensor<5xi32>)" in reversal.as_text()
    in_place = lowered(functools.partial(launches.scaled_conjugate, in_place=True), shaped(5, 3))
    assert "operand_index = 0" in in_place.as_text()


def test_an_export_carries_the_source_its_headers_and_64_bit_records():
    text = export.deserialize(launches.symbolic_export().serialize()).mlir_module()
    for part in ("void scaled_conjugate(", "long long FirstIndex()", "Number Conjugate("):
        assert part in text
    assert "block = dense<[128, 1, 1]> : tensor<3xi64>" in text


def test_an_edit_to_a_header_changes_the_digest(tmp_path):
    (tmp_path / "kernel.cu").write_text('#include "header.cuh"\n')
    kernel, digests = Kernel(tmp_path / "kernel.cu", "report_build", capability=(8, 0)), []
    for text in ("// One.", "// Two.", "// One."):
        (tmp_path / "header.cuh").write_text(text)
        digests.append(report_build(kernel, Kernel.describe).attributes["digest"])
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("kernel", "runs_on", "message"),
    [
        (portable("echo"), [(8, 0), (9, 0), (12, 1)], r"8\.0 or later"),
        (portable("echo").as_ptx(), [(8, 0), (9, 0), (12, 1)], r"8\.0 or later"),
        (on_hopper("rotate_in_cluster"), [(9, 0)], r"9\.0 exactly \(sm_90a\)"),
    ],
)
def test_a_kernel_names_the_cards_that_it_needs(kernel, runs_on, message):
    for capability in [(7, 5), (8, 0), (9, 0), (12, 1)]:
        refusal = pytest.raises(lt.UnsupportedError, match=f"the X1 cannot run .*{message}")
        with contextlib.nullcontext() if capability in runs_on else refusal:
            kernel.check_card(Card("X1", capability))


def test_a_ptx_build_is_for_the_least_capability(nvrtc):
    assert b".target sm_80" in portable("echo").as_ptx().compile(DEFINES, H100)


X, Y = shaped(64, 64), Out((64, 64), "float32")


@pytest.mark.parametrize(
    ("arguments", "geometry", "message"),
    [
        ((X, Y), {}, "takes 3 arguments but was given 2"),
        ((X, Y, np.int32(1)), {}, "argument 2 has 4 bytes, and the kernel's parameter has 8"),
        ((X, Y, Int32(Dim(X, 0) * 2**25)), {}, "size 2147483648 is beyond 32 bits"),
        ((X, Y, Dim(X, 0) * 2**62), {}, "overflows 64 bits"),
        ((In(X, alignment=512), Y), {}, "operand 0 cannot be aligned to 512"),
        ((Y,), {"grid": (1, 65536)}, "65536 blocks along y, and the limit is 65535"),
        ((Y,), {"grid": Dim(X, 0) // 0}, "divided by zero"),
        ((Y,), {"grid": -1}, "a size cannot be -1"),
        ((Y,), {"block": (64, 32)}, "cannot have 2048 threads"),
        ((Y,), {"block": 0}, "cannot have 0 threads along x"),
        ((Y,), {"grid": 3, "cluster": 2}, "do not divide into clusters of 2"),
        ((Y,), {"grid": (4, 4), "cluster": (4, 4)}, "cluster cannot have 16 blocks"),
        ((Y,), {"shared_bytes": -1}, "-1 bytes of shared memory"),
        ((TensorMap(Y, (8,)),), {}, "box has 1 axes, and its buffer 2"),
        ((TensorMap(Y, (257, 8)),), {}, "1 to 256 elements"),
        ((TensorMap(Y, (8, 6)),), {}, "multiple of 16 bytes, not 24"),
        ((TensorMap(Y, (8, 64), 128),), {}, "256 bytes, which exceeds its swizzle of 128"),
        ((TensorMap(Y, (8, 4), 16),), {}, "cannot swizzle 16 bytes"),
        ((TensorMap(shaped(8, 9), (8, 8)), Y), {}, "multiples of 16 bytes and under 2.40, not 36"),
        ((TensorMap(shaped(0, 8), (8, 8)), Y), {}, "an axis of 0 elements"),
    ],
)
def test_the_handler_s_checks_refuse(nvrtc, arguments, geometry, message):
    geometry = {"grid": 1, "block": 32} | geometry
    call = portable("scaled_conjugate").describe(*arguments, defines=DEFINES, **geometry)
    with pytest.raises(RuntimeError, match=message):
        call.dry_run(H100)


def describe(*arguments, grid=1, kernel=None):
    return (kernel or portable("echo")).describe(*arguments, defines=DEFINES, grid=grid, block=1)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: describe(Y, 3), TypeError, r"as np\.int32\(1\)"),
        (lambda: describe(X), ValueError, "needs an Out"),
        (lambda: describe(Y, Dim(Out(like=X), 0)), ValueError, "the kernel is not given"),
        (lambda: describe(Y, shaped(8, dtype="int4")), TypeError, "whole bytes"),
        (lambda: describe(Y, grid=export.symbolic_shape("n")), TypeError, "come from Dim"),
        (lambda: describe(Y, grid=(1, 1, 1, 1)), ValueError, "at most three axes"),
        (lambda: describe(*(Out(like=X, aliases=X) for _ in "ab")), ValueError, "two results"),
        (lambda: describe(Y, kernel=portable("gone")).dry_run(H100), RuntimeError, "named gone"),
        (lambda: Out(like=X, aliases=X, zeroed=True), ValueError, "both be zeroed and alias"),
        (lambda: Out((3,)), TypeError, "a shape and a dtype"),
        (lambda: Dim(X, 2), ValueError, "has no axis 2"),
        (lambda: Kernel("a.cu", "a"), TypeError, "a capability or an architecture"),
        (lambda: Kernel("a.cu", "a", architecture="hopper"), ValueError, "as sm_90a"),
        (lambda: Kernel("a.cu", "a", capability=H100).compile({}, H100), RuntimeError, "no kernel"),
        (lambda: on_hopper("a").as_ptx(), ValueError, "for sm_90a alone"),
        (lambda: portable("echo").compile({}, H100), lt.UnsupportedError, "number_defines gives"),
    ],
)
def test_python_refuses(nvrtc, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


# These tests run the handler.


@pytest.fixture
def hopper():
    if card_of(local_gpu()).capability != H100:
        pytest.skip("needs compute capability 9.0")


def launched(f, *operands):
    before = statistics()["launches"]
    results = jax.device_get(jax.jit(lambda *arrays: f(*arrays))(*operands))
    assert statistics()["launches"] > before
    return results


def in_new_process(source, **environment):
    header = "import json, pathlib, jax, numpy as np\nfrom native import launches\n"
    header += "from jax_ltblas._runtime.extension import statistics\n"
    source = header + textwrap.dedent(source) + "\nprint(json.dumps(statistics()))"
    return json.loads(run_python(source, PYTHONPATH=IMPORT_PATH, **environment))


@pytest.mark.gpu
def test_every_kind_of_argument_reaches_the_kernel():
    x = counting(3, 5)
    [rows] = launched(lambda x: echo(x, Kernel.launch), x)
    assert [row.tobytes() for row in rows] == [each.ljust(16, b"\0") for each in echoed(x)]


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_shared_headers_a_persistent_grid_and_aliasing(in_place):
    x = counting(1001, 77, dtype="complex64") * np.complex64(1 + 2j)
    y, same_x = launched(lambda x: [*launches.scaled_conjugate(x, 2, in_place), x], x)
    np.testing.assert_array_equal(y, 2 * x.conj())
    np.testing.assert_array_equal(same_x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 1000])
def test_a_result_is_zeroed_at_each_launch(length):
    def in_a_loop(rows):
        return jax.lax.map(lambda x: launches.histogram(x[1:])[0], rows)

    rows = np.random.default_rng(0).integers(0, 8, (3, length + 1), np.int32)
    expected = [np.bincount(x[1:], minlength=8) for x in rows]
    np.testing.assert_array_equal(launched(in_a_loop, rows), expected)


@pytest.mark.gpu
def test_addresses_that_mislead_ptxas_are_right():
    def read_back(places):
        how = {"grid": 1, "block": 32, "shared_bytes": 8192}
        defines = launches.DEFINES | {"MISLEADS_ASSEMBLER": 1}
        out = Out(like=places, aliases=places)
        return launches.portable("mixed_sizes").launch(out, defines=defines, **how)[0]

    lanes = np.arange(32, dtype="int32")
    np.testing.assert_array_equal(launched(read_back, 5 * lanes), lanes)


@pytest.mark.gpu
def test_scratch_and_more_shared_memory_than_the_default_limit():
    most_kib = 227 if card_of(local_gpu()).capability == H100 else 99
    # The last is to show that a smaller call leaves the limit raised.
    arrays = [counting(kib * 256, dtype="int32") for kib in (1, most_kib, 50)]
    results = launched(lambda *arrays: [launches.reverse(x) for x in arrays], *arrays)
    for x, [y] in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(y, x[::-1])


@pytest.mark.gpu
def test_two_kernels_that_are_one_function_keep_their_shared_memory():
    first = portable("report_build")
    second = dataclasses.replace(first, capability=(7, 5))
    for kernel, kib in [(first, 96), (second, 64), (first, 96)]:
        [report] = launched(
            functools.partial(report_build, kernel, block=3, shared_bytes=kib << 10)
        )
        assert report[4] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("as_ptx", [False, True])
def test_the_build_and_three_axes(as_ptx):
    kernel = portable("report_build").as_ptx() if as_ptx else portable("report_build")
    [report] = launched(lambda: report_build(kernel, grid=(2, 3, 4), block=(5, 6, 7)))
    major, minor = (8, 0) if as_ptx else card_of(local_gpu()).capability
    assert report.tolist() == [100 * major + 10 * minor, 2, 3, 4, 5, 6, 7]


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tensor_maps_swizzle_and_stop_at_the_edges(hopper, swizzle):
    x = counting(37, 100)
    y, staged = launched(lambda x: launches.add_one_by_boxes(x, swizzle), x)
    np.testing.assert_array_equal(y, x + 1)

    down, across, rows, columns = staged.shape
    padded = np.pad(x, [(0, down * rows - 37), (0, across * columns - 100)])
    boxes = padded.reshape(down, rows, across, columns).swapaxes(1, 2).reshape(down, across, -1)
    # A swizzle XORs the number of each 16 bytes with the low bits of the number of its 128 bytes.
    index = np.arange(rows * columns)
    place = index ^ (index // 32 % max(swizzle // 16, 1) * 4)
    np.testing.assert_array_equal(staged.reshape(down, across, -1)[..., place], boxes)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [2, 8])
def test_a_cluster_shares_its_memory(hopper, blocks):
    x = counting(400, 64)
    [y] = launched(lambda x: launches.rotate_in_cluster(x, blocks), x)
    np.testing.assert_array_equal(y, np.roll(x.reshape(-1, blocks, 64), -1, 1).reshape(x.shape))


@pytest.mark.gpu
def test_a_cuda_graph_replays_and_follows_its_buffers(hopper):
    source = """
        @jax.jit
        def step(x, labels):
            y, _ = launches.add_one_by_boxes(x)
            return *launches.rotate_in_cluster(y, 2), *launches.histogram(labels)

        def operands(i):
            x = np.arange(40 * 64, dtype="float32").reshape(40, 64) + i
            return x, np.full(100, i % 8, "int32")

        def check(results, i):
            x, labels = operands(i)
            assert (results[0] == (x + 1).reshape(20, 2, 64)[:, ::-1].reshape(x.shape)).all()
            assert (results[1] == np.bincount(labels, minlength=8)).all()

        still = jax.device_put(operands(0))
        for _ in range(60):
            check(jax.device_get(step(*still)), 0)
        # Replays bypass the handler.
        assert 0 < statistics()["launches"] < 3 * 60 / 2

        # Arrays that stay alive have addresses of their own.
        moving = [jax.device_put(operands(i)) for i in range(40)]
        results = [step(*each) for each in moving]
        assert len({y.unsafe_buffer_pointer() for y, _ in results}) == 40
        for i, each in enumerate(results):
            check(jax.device_get(each), i)
        check(jax.device_get(step(*still)), 0)
    """
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    assert in_new_process(source, XLA_FLAGS=flags)["launches"] > 0


@pytest.mark.gpu
def test_a_symbolic_export_from_a_cpu_runs_in_a_new_process(tmp_path, cache):
    path = str(tmp_path / "export")
    writing = f"pathlib.Path({path!r}).write_bytes(launches.symbolic_export().serialize())"
    assert in_new_process(writing, JAX_PLATFORMS="cpu")["compiles"] == 0
    counts = in_new_process(f"""
        exported = jax.export.deserialize(bytearray(pathlib.Path({path!r}).read_bytes()))
        for rows in (1, 50_001):
            x = np.arange(3 * rows, dtype="float32").reshape(rows, 3)
            np.testing.assert_array_equal(exported.call(x)[0], 2 * x)
    """)
    assert (counts["launches"], counts["compiles"]) == (2, 1)
    assert len(list((cache.parent / "kernels").glob("*.bin"))) == 1


@pytest.mark.gpu
def test_a_new_process_finds_the_program_and_its_kernels_on_disk(tmp_path):
    source = """
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        x = np.ones((5, 3), "float32")
        [y] = jax.jit(lambda x: launches.scaled_conjugate(*launches.scaled_conjugate(x, 3), 5))(x)
        assert (np.asarray(y) == 15).all()
        assert ("/jax/compilation_cache/cache_hits" in events) == {}
    """
    settings = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    first, second = (in_new_process(source.format(hits), **settings) for hits in (False, True))
    assert (first["launches"], first["compiles"], first["binaries_read"]) == (2, 2, 0)
    assert (second["launches"], second["compiles"], second["binaries_read"]) == (2, 0, 2)


@pytest.mark.gpu
def test_compiles_start_while_tracing():
    before, x = statistics()["compiles"], np.ones((5, 3), "float32")
    traced = jax.jit(lambda x: [launches.scaled_conjugate(x, scale) for scale in (11, 13)]).trace(x)
    deadline = time.monotonic() + 60
    while statistics()["compiles"] < before + 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    results = jax.device_get(traced.lower().compile()(x))
    np.testing.assert_array_equal(results, [[11 * x], [13 * x]])
    assert statistics()["compiles"] == before + 2


def altered(call, **attributes):
    return call._replace(attributes=call.attributes | attributes)


def on_a_shorter_operand(x):
    return launches.reverse(x, how=Kernel.describe)._replace(operands=[x[1:]]).run()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda _: report_build(shared_bytes=2**20), "1048576 bytes of dynamic shared memory"),
        (lambda x: launches.reverse(x, block=512), "launch bounds allow 256"),
        (on_a_shorter_operand, "operand 0 has 63 elements but needs 64"),
        (lambda _: report_build(portable("echo")), "takes 12 arguments but was given 1"),
        (lambda _: altered(report_build(how=Kernel.describe), abi=99).run(), "launch ABI 99"),
        (
            lambda _: report_build(Kernel("numbers.cuh", "any", architecture="sm_50")),
            r"needs compute capability 5\.0 exactly",
        ),
        (
            lambda x: launches.scaled_conjugate(x.reshape(8, 8).astype("float32"), "unheard_of"),
            r'(?s)portable_kernels\.cu\(\d+\): error.*"unheard_of" is undefined',
        ),
    ],
)
def test_the_handler_refuses_and_the_card_still_works(f, message):
    x = counting(64, dtype="int32")
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        launched(f, x)
    np.testing.assert_array_equal(launched(launches.reverse, x), [x[::-1]])
