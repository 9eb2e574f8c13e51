"""What runs a batch norm: heuristics, refusals, tables and cuDNN's handlers."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jax_ltblas as lt
from jax_ltblas._autotune.candidates import StaleError
from jax_ltblas._autotune.samples import drawn_sets
from jax_ltblas._autotune.timing import Budget
from jax_ltblas._op.neighbours import CALLS_READ_IN_PLACE
from jax_ltblas._ops.batch_norm import cudnn, op
from jax_ltblas._ops.batch_norm.cudnn import Call, workspaces_for
from jax_ltblas._runtime.gpu import local_gpu
from jax_ltblas.tuning._results import find_problems

from support.meshes import as_on_cuda, make_mesh, put
from support.norms import Arguments, Reference, inference, training, with_gradients
from support.numbers import assert_all_close, normal
from support.processes import nvidia_file, run_python
from support.programs import lower_for_cuda, shaped
from support.replay import described_gpu, lowering_for, replaying
from support.tuning import restored
from support.ways import cpu, library_calls, library_ways, running


def step(x, epilogue="relu", **keywords):
    def loss(x):
        y, _ = training(epilogue, **keywords)(Arguments(x, 1, 0, x if "add" in epilogue else None))
        return (y * y).sum()

    return jax.grad(loss)(x)


def forward(x):
    return lt.batch_norm(x, None, None, activation="relu")


def serve(x):
    return lt.batch_norm_inference(x, None, None, lt.Moments(0.0, 1.0))


def explained(f, *args, implementation="auto", **options):
    with as_on_cuda(implementation, **options):
        (entry,) = lt.explain(f, *args)
    return entry


@pytest.mark.parametrize(
    ("f", "x", "runner", "reason"),
    [
        (step, shaped(32, 10, 10, 384), "kernel", "nearer to the memory's bandwidth"),
        (step, shaped(40, 64), "kernel", "slabs 1"),
        (step, shaped(4, 64), "xla", "so few values"),
        (step, shaped(2**21, 1024), "ffi", "our kernel"),
        (functools.partial(step, axis=1), shaped(32, 384, 10, 10), "kernel", "our kernel"),
        (jax.vmap(step), shaped(2, 3200, 384), "kernel", "our kernel"),
        (forward, shaped(1000, 384), "kernel", "our kernel"),
        (step, shaped(4, 2**20), "xla", "so many channels of so few values"),
        (step, shaped(3200, 384, dtype="float8_e4m3fn"), "xla", "no batch norm for float8"),
        (step, shaped(0, 64), "xla", "empty"),
        (serve, shaped(3200, 384), "xla", "one pass"),
    ],
)
def test_the_default(f, x, runner, reason):
    entry = explained(f, x)
    assert entry.implementation == runner
    assert reason in entry.reason


def test_ffi_takes_cudnn_wherever_it_serves():
    assert "cuDNN, channels last" in explained(step, shaped(40, 64), implementation="ffi").reason
    with as_on_cuda():
        steps = lt.explain(functools.partial(step, mask=True), shaped(40, 64))
    assert ["our kernel" in each.reason for each in steps] == [True] * 4


def test_deterministic_takes_our_sums_but_xlas_inference():
    assert explained(step, shaped(4, 2**20), deterministic=True).implementation == "kernel"
    assert explained(serve, shaped(4, 64), deterministic=True).implementation == "xla"


@pytest.mark.parametrize(
    ("f", "x", "cause"),
    [
        (functools.partial(step, mask=True), shaped(4, 8, dtype="float8_e5m2"), "float8_e5m2"),
        (forward, shaped(4, 8, dtype="float8_e5m2"), "float8_e5m2"),
        (serve, shaped(2**31, 2), r"2\*\*31"),
    ],
)
def test_ffi_never_falls_back(f, x, cause):
    with pytest.raises(lt.UnsupportedError, match=f"cannot run .*batch norm.*{cause}"):
        lower_for_cuda(f, x)


def test_ffi_raises_on_a_cpu_and_for_a_sharded_batch_that_has_no_kernel():
    with cpu(), pytest.raises(lt.UnsupportedError, match="need an NVIDIA GPU"):
        step(normal((8, 4)), implementation="ffi")
    with as_on_cuda(), pytest.raises(lt.UnsupportedError, match="only inside a full shard_map"):
        forward(put(make_mesh(), normal((8, 4), "float8_e5m2"), "xy,_"))


@pytest.mark.parametrize("axis", [-1, 1, 0, (1, 2, 3)])
def test_the_usual_layouts_are_not_transposed(axis):
    text = lower_for_cuda(functools.partial(step, axis=axis), shaped(8, 12, 5, 16)).text
    assert text.count("@ltblas_batch_norm_") == 2
    assert "stablehlo.transpose" not in text


def test_without_cudnn_our_kernel_serves(monkeypatch, nvrtc):
    def unavailable():
        raise lt.UnsupportedError("cuDNN is unavailable")

    monkeypatch.setattr(op, "load_cudnn", unavailable)
    for implementation in ("auto", "ffi"):
        f = jax.jit(functools.partial(step, implementation=implementation))
        with lowering_for(described_gpu()):
            text = f.trace(shaped(3200, 384)).lower(lowering_platforms=("cuda",)).as_text()
        assert "@ltblas_launch" in text
        assert "@ltblas_batch_norm" not in text


@pytest.mark.gpu
def test_products_run_after_cudnn_has_failed_to_load():
    output = run_python("""
        import _jax_ltblas, numpy as np, jax_ltblas as lt
        from jax_ltblas._runtime import libraries
        load = _jax_ltblas.load_cudnn
        libraries.native.load_cudnn = lambda _: load(["libcudnn.so.99"])
        ones = np.ones((64, 64), np.float32)
        with lt.options(implementation="ffi"):
            print(lt.explain(lt.batch_norm, ones, None, None))
            assert not lt.batch_norm(ones, None, None)[0].any()
        assert (lt.matmul(ones, ones, implementation="ffi") == 64).all()
        assert _jax_ltblas.statistics()["launches"] == 2
    """)
    assert "our kernel" in output


def test_a_cudnn_without_its_parts_is_an_error_and_no_abort(tmp_path):
    (lone := tmp_path / "libcudnn.so.9").write_bytes(nvidia_file("lib", lone.name).read_bytes())
    source = f"""
        import _jax_ltblas
        try:
            print(_jax_ltblas.load_cudnn(["{lone}"]))
        except RuntimeError as error:
            print(error)
    """
    output = run_python(source, LD_LIBRARY_PATH="")
    # A system's own cuDNN may supply the parts.
    assert "libcudnn_graph.so.9" in output or output.startswith(f"('{lone}', 9")


def problem_of(f, x):
    with replaying():
        (found,), _ = find_problems(f, [x])
    return found


# Stored tables depend on these.
@pytest.mark.parametrize(
    ("f", "key"),
    [
        (forward, "bfloat16[r=30,c=40]; training; relu"),
        (serve, "bfloat16[r=30,c=40]; inference"),
        (functools.partial(step, epilogue="none", axis=1), "bfloat16[r=2,c=3,r=200]; gradient"),
        (
            functools.partial(step, epilogue="add_relu"),
            "bfloat16[r=30,c=40]; gradient; add_relu; reserve",
        ),
    ],
)
def test_keys(f, key):
    found = problem_of(f, shaped(2, 3, 5, 40))
    assert (found.op.name, found.problem.key) == ("batch_norm", key)


def test_a_failure_of_cudnn_is_no_verdict_for_xla(monkeypatch):
    def fail(*_):
        raise lt.UnsupportedError("cudnnCreate returned an allocation failure")

    found = problem_of(step, shaped(30, 8))
    monkeypatch.setattr(op, "workspaces_for", fail)
    with pytest.raises(lt.UnsupportedError, match="allocation failure"):
        found.op.shortlist(found.problem, "cudnn", found.target, [], 0, Budget(1))


def test_stored_settings_are_checked():
    restore = functools.partial(restored, problem_of(step, shaped(30, 8)))
    assert "fused" in restore({"channels_last": True, "fused": True}).description
    for settings in ({}, {"channels_last": False, "fused": True}, {"channels_last": [], "x": 1}):
        with pytest.raises(StaleError, match="name no way"):
            restore(settings)


@pytest.mark.gpu
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "epilogue"),
    [
        ((32, 10, 10, 384), -1, "bfloat16", "relu"),
        ((16, 9, 9, 64), -1, "float16", "add_relu"),
        ((16, 6, 9, 9), 1, "float32", "none"),
        ((70, 5), -1, "float64", "relu"),
    ],
)
def test_tuning(shape, axis, dtype, epilogue, tmp_path):
    arguments, table = Arguments.draw(shape, axis, dtype, epilogue), tmp_path / "table.json"
    expected = Reference(arguments, epilogue, axis)
    dy, train = expected.cotangent(arguments.x.dtype), with_gradients(training(epilogue, axis=axis))

    def f(arguments, dy):
        y, moments, gradients = train(arguments, dy)
        return y, gradients, inference(moments, epilogue, axis=axis)(arguments)

    report = lt.tune(f, arguments, dy, budget=0.5, table=table)
    assert len(report) == len(lt.tuning.Table.load(table)) == 2
    assert not [each for outcome in report for each in outcome.candidates if each.dropped]
    with lt.options(table=table, on_miss="error"):
        entries, before = lt.explain(f, arguments, dy), library_calls()
        results = jax.jit(f)(arguments, dy)
        assert_all_close(results, (expected.y, expected.gradients(dy), expected.y))
    on_handlers = [each.implementation != "xla" for each in entries]
    assert on_handlers == [each.implementation != "xla" for each in report]
    assert all("tuned (ffi" in each.reason for each in entries)
    assert library_calls() - before >= np.dot([2, 1], on_handlers)


@pytest.mark.gpu
def test_the_default_runs_two_stages_a_pass():
    x, before = normal((32, 10, 10, 384), "bfloat16"), library_calls()
    with running("auto"):
        assert np.isfinite(jax.jit(lambda x: step(x))(x).astype("float32")).all()
    assert library_calls() == before + 4


def test_a_residual_chain_is_not_computed_again_for_each_block():
    def blocks(x, first, second):
        for branch in (first, second):
            x, _ = lt.batch_norm(branch, None, None, residual=x, activation="relu")
        return x.sum()

    def barriers(f):
        program = lower_for_cuda(f, *[shaped(4, 2**20)] * 3, implementation="auto")
        return program.text.count("optimization_barrier")

    assert barriers(blocks) == 0
    assert barriers(jax.grad(blocks)) > 0


FUSIONS = ("none", "relu", "add_relu")
CALL = Call("float32", True, 64, 8, 1, "add_relu")
X, ONES = normal((64, 1, 8)), np.ones(8, np.float32)


def call_forward(call=CALL, epsilon=1e-5, workspace=2**16, operands=(X, ONES, ONES, X)):
    return jax.device_get(
        jax.jit(lambda *x: cudnn.call_forward(call, epsilon, workspace, *x))(*operands)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"call": CALL._replace(batch=65)}, "x has 512 elements but needs 520"),
        ({"call": CALL._replace(type="float16")}, "x is not float16"),
        ({"call": CALL._replace(fusion="gelu")}, "unknown fusion"),
        ({"call": CALL._replace(fusion="relu")}, "expected 3 operands"),
        ({"call": CALL._replace(channels=6)}, r"cudnn\w+ returned CUDNN_STATUS_NOT_SUPPORTED"),
        ({"operands": (X, ONES, ONES)}, "residual is missing"),
        ({"epsilon": -1.0}, "epsilon = -1"),
        ({"workspace": 16}, r"the workspace has 16 bytes but cuDNN needs \d+"),
    ],
)
def test_a_bad_call_raises_and_the_process_goes_on(keywords, message):
    with pytest.raises(Exception, match=f"ltblas_batch_norm_forward: .*{message}"):
        call_forward(**keywords)
    np.testing.assert_allclose(call_forward()[1], X.mean((0, 1)), atol=1e-6)


@pytest.mark.gpu
def test_both_passes_check_the_reserve_space_against_cudnn(monkeypatch):
    y, mean, inverse, _, reserve = call_forward()
    refusal = rf"the reserve space has 64 bytes but cuDNN needs {reserve.size}"
    backward = jax.jit(lambda *x: cudnn.call_backward(CALL, 1e-5, 2**16, *x))
    with pytest.raises(Exception, match=refusal):
        jax.block_until_ready(backward(X, X, ONES, ONES, mean, inverse, y, reserve[:64]))
    monkeypatch.setattr(cudnn, "reserve_bytes", lambda *_: 64)
    with pytest.raises(Exception, match=refusal):
        call_forward()


@pytest.mark.gpu
def test_a_cudnn_that_wants_more_reserve_space_adds_no_residual(monkeypatch):
    monkeypatch.setattr(cudnn, "reserve_bytes", lambda *_: 64)
    x = normal((23, 12))
    (entry,) = lt.explain(
        lambda x: lt.batch_norm(x, 1, 0, residual=x, activation="relu", implementation="ffi"), x
    )
    assert "channels last, activation in XLA" in entry.reason


@pytest.mark.gpu
def test_sizes_that_are_fixed_without_a_gpu_are_enough():
    types = ("bfloat16", "float32")
    sizes = itertools.product((1, 33, 4097, 1_000_003), (4, 68, 1000, 200_000), types, FUSIONS)
    for rows, channels, dtype, fusion in sizes:
        if rows * channels < 2**31:
            last = Call(dtype, True, rows, channels, 1, fusion)
            for call in (last, Call(dtype, False, 1, channels, rows, "none")):
                assert max(workspaces_for(call, local_gpu())) <= min(workspaces_for(call, None))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("rows", [6, 3000])
@pytest.mark.parametrize(("axis", "epilogue"), [(1, "none"), *((-1, each) for each in FUSIONS)])
@pytest.mark.parametrize("way", ["ffi", "kernel"])
def test_results_do_not_depend_on_what_their_buffers_held(way, axis, epilogue, rows, dtype):
    arguments = Arguments.draw((rows, 8, 8), axis, dtype, epilogue)
    train = with_gradients(training(epilogue, axis=axis))
    serve = inference(lt.Moments(0.0, 1.0), axis=axis)

    def f(spare, arguments):
        return train(arguments, arguments.x), serve(arguments._replace(residual=None))

    with running(way):
        expected = jax.jit(f)(None, arguments)
        spare = jax.tree.map(lambda x: x * np.nan, expected)
        results = jax.jit(f, donate_argnums=0, keep_unused=True)(spare, arguments)
        assert_all_close(results, expected, 0)
    assert all(x.is_deleted() for x in jax.tree.leaves(spare))


@library_ways
@pytest.mark.parametrize("is_differentiated", [False, True])
def test_the_tuner_runs_the_update_of_running_moments_too(is_differentiated, way):
    def f(x):
        return step(x, "add_relu", running=lt.Moments(0.0, 1.0), momentum=0.5)

    def g(x):
        return lt.batch_norm(x, None, None, running=lt.Moments(0.0, 1.0))

    with running(way):
        (found,), _ = find_problems(f if is_differentiated else g, [normal((48, 16))])
        samples = found.op.sample_inputs(found.problem)
        operands = next(drawn_sets(samples.operands))
        expected = samples.reference(*operands)
        assert [each.ndim for each in expected[:3]] == [1, 1, 2]
        for routine in found.op.routines:
            config = found.op.configs(samples.problem, routine, found.target)[0]
            run = found.op.candidate(samples.problem, config, found.target).run
            assert_all_close(list(jax.jit(run)(*operands)), list(expected), samples.tolerance)


@pytest.mark.skipif(not CALLS_READ_IN_PLACE, reason="this XLA copies every slice")
def test_an_unaligned_slice_is_copied_for_a_backward_pass_on_a_sum_too():
    def loss(x, residual, w):
        y, _ = lt.batch_norm(x[1:], None, None, residual=residual, activation="relu")
        return ((y @ w) ** 2).sum() + ((y @ w.T) ** 2).sum()

    shapes = shaped(2**16 + 1, 20), shaped(2**16, 20), shaped(20, 20)
    lowered = lower_for_cuda(jax.grad(loss), *shapes, implementation="auto")
    assert str(lowered).count("optimization_barrier") == 2
