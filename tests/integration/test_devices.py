"""Programs for another card, for several, beside collectives and in CUDA graphs."""

import types

import jax
import jax.numpy as jnp
import pytest

import jax_ltblas as lt
from jax_ltblas._core import jax_internals
from jax_ltblas._op.partitioning.partitioner import Partitioner
from jax_ltblas._runtime import extension, target
from jax_ltblas._runtime.gpu import Card
from jax_ltblas._runtime.launch import Kernel

from support.meshes import as_on_cuda, make_mesh, put
from support.processes import run_script
from support.programs import shaped
from support.replay import H100, lowering_for

A100, E4M3 = Card("NVIDIA A100", (8, 0)), jnp.float8_e4m3fn


def scaled(block):
    def product(x):
        q = lt.quantize(x, E4M3, block)
        return lt.matmul(q, q.mT)

    return product


def lowered_text(f, *arguments):
    traced = jax.jit(lambda *x: f(*x)).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("block", [(None, None), (1, None), (1, 128)])
@pytest.mark.parametrize("card", [None, A100, H100])
def test_a_card_gets_only_calls_that_it_can_run(card, block, deterministic):
    with lowering_for(card=card), lt.options(deterministic=deterministic):
        text = lowered_text(scaled(block), shaped(4096, 4096))
    assert ("@ltblas_" in text) == (card == H100)


def test_ffi_says_what_a_described_card_lacks():
    with (
        lowering_for(card=A100),
        lt.options(implementation="ffi"),
        pytest.raises(lt.UnsupportedError, match=r"the NVIDIA A100 has 8\.0"),
    ):
        lowered_text(scaled((1, None)), shaped(256, 256))


def test_a_lowering_rule_learns_the_devices_of_its_program(monkeypatch):
    seen, device = [], jax.devices("cpu")[5]
    monkeypatch.setattr(jax_internals, "lowering_platforms", lambda _: ("cuda",))

    def spy(_):
        seen.append(jax_internals.devices_of_program())
        return target.Target(None, None)

    monkeypatch.setattr(target, "current_target", spy)
    jax.jit(lambda x: lt.matmul(x, x)).lower(jax.device_put(jnp.ones((4, 4)), device))
    assert seen == [(device,)]


def described(name, number):
    capability = {"H100": "9.0", "A100": "8.0"}[name]
    return types.SimpleNamespace(
        device_kind=name, compute_capability=capability, platform="gpu", id=number
    )


FIRST, SECOND, OLDER = described("H100", 0), described("H100", 1), described("A100", 2)


@pytest.mark.parametrize(
    ("local", "program", "card", "gpu"),
    [
        ([FIRST, SECOND], [SECOND], "H100", SECOND),
        ([FIRST, SECOND], [described("H100", 9), SECOND], "H100", SECOND),
        ([FIRST, OLDER], [OLDER], "A100", OLDER),
        ([FIRST, OLDER], [FIRST, OLDER], None, None),
        ([FIRST, OLDER], None, None, None),
        ([FIRST, SECOND], None, "H100", FIRST),
        ([FIRST], [OLDER], "A100", None),
        ([], [OLDER], "A100", None),
        ([], None, None, None),
    ],
)
def test_the_target_is_the_programs_own_device(monkeypatch, local, program, card, gpu):
    relowered = []
    monkeypatch.setattr(target, "local_gpus", lambda: local)
    monkeypatch.setattr(target, "local_gpu", lambda: local[0])
    monkeypatch.setattr(jax_internals, "devices_of_program", lambda: program)
    monkeypatch.setattr(jax_internals, "lower_anew_for_each_device", relowered.append)
    found = target.current_target("a primitive")
    assert (found.card and found.card.name, found.gpu) == (card, gpu)
    assert bool(relowered) == (OLDER in local)


def test_a_primitive_can_be_lowered_anew_for_each_device():
    primitive, seen = jax.extend.core.Primitive("spy"), []
    primitive.def_abstract_eval(lambda x: x)

    def rule(_, x):
        jax_internals.lower_anew_for_each_device(primitive)
        seen.extend(jax_internals.devices_of_program())
        return [x]

    jax.interpreters.mlir.register_lowering(primitive, rule, cacheable=False)
    f, devices = jax.jit(lambda x: primitive.bind(x)), jax.devices("cpu")[:3]
    for device in devices:
        f(jax.device_put(jnp.ones(3), device))
    assert seen == devices


def test_a_sharded_programs_cache_key_has_the_libraries_versions(monkeypatch):
    x, texts = put(make_mesh(), jnp.ones((64, 64)), "x,y"), []
    for version in ("cuBLASLt 13.1.0", "cuBLASLt 13.1.0", "cuBLASLt 13.2.0"):
        monkeypatch.setattr(Partitioner, "_libraries", lambda _, version=version: version)
        with as_on_cuda():
            texts.append(jax.jit(lambda x: lt.matmul(x, x)).lower(x).as_text())
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.every_case
@pytest.mark.parametrize("has_kernel", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (2, 4)])
def test_beside_other_devices_the_default_takes_no_persistent_kernel(
    shape, deterministic, has_kernel, monkeypatch
):
    def refuse(*_):
        raise lt.UnsupportedError("NVRTC is unavailable")

    def loss(x):
        return lt.batch_norm(x, None, None, activation="relu")[0].astype("float32").sum()

    if not has_kernel:
        monkeypatch.setattr(Kernel, "check_target", refuse)
    mesh, spec = make_mesh(shape=shape), jax.P(("x", "y"))
    step = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=spec, out_specs=spec)
    with lowering_for(), lt.options(deterministic=deterministic):
        text = lowered_text(step, shaped(mesh.size * 3200, 384))
    takes_cudnn = deterministic and not has_kernel
    assert ("@ltblas_launch" in text) == has_kernel
    assert ("@ltblas_batch_norm" in text) == takes_cudnn
    assert ("channels_last = true" in text) == (takes_cudnn and mesh.size == 1)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", ["", "FUSION,CUSTOM_CALL"])
def test_no_first_call_waits_for_another_stream(graphs):
    arguments = ["with graphs"] if graphs else []
    flags = f"--xla_gpu_enable_command_buffer={graphs}"
    found = run_script("beside_a_collective.py", *arguments, XLA_FLAGS=flags)
    assert not found["waited"]
    in_programs = (name for name in extension.native.handlers() if not name.endswith("_search"))
    assert found["targets"] == sorted(in_programs)


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["warm", "cold"])
@pytest.mark.parametrize(
    "case",
    ["matmul", "batch_norm", "linear_algebra", "ragged", "weight_only", "quantized", "sparse"],
)
def test_inside_a_cuda_graph(case, start):
    flags = "--xla_gpu_enable_command_buffer=FUSION,CUSTOM_CALL --xla_gpu_graph_min_graph_size=1"
    counts = run_script("cuda_graph.py", case, start, XLA_FLAGS=flags)
    # Replays of the graph bypass the handlers.
    assert 0 < counts["launches"] < counts["calls"] / 2
