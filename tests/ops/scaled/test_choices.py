"""What runs an 8-bit product: heuristics, refusals, copies, tables and the handler."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jax_ltblas as lt
from jax_ltblas._autotune.candidates import StaleError
from jax_ltblas._autotune.samples import distance, drawn_sets
from jax_ltblas._ops.matmul.cublaslt import (
    Algorithm,
    AlgorithmFields,
    MatmulCall,
    MatrixLayout,
    call_library,
    time_algorithms,
)
from jax_ltblas._ops.scaled import op as scaled_op
from jax_ltblas._ops.scaled.arrangement import arrangements_for
from jax_ltblas._ops.scaled.op import config_of
from jax_ltblas._runtime.gpu import card_of, local_gpu
from jax_ltblas._runtime.libraries import Library
from jax_ltblas._runtime.target import Target
from jax_ltblas.tuning._results import find_problems

from support.meshes import as_on_cuda, every_place, on_handlers
from support.numbers import assert_all_close, relative_error
from support.programs import lower_for_cuda, shaped
from support.quantized import (
    ALONG_COLUMN,
    ALONG_ROW,
    COLUMN,
    E4M3,
    E5M2,
    INT8,
    MATRICES,
    RECIPES,
    ROW,
    SQUARE,
    TENSOR,
    dequantized,
    exact,
    reference_step,
    step,
    uneven,
)
from support.replay import lowering_for, replaying
from support.tuning import on_samples, restored, samples_of
from support.ways import cpu, library_calls, running

SCALINGS = [
    (E4M3, TENSOR, TENSOR),
    (E4M3, ROW, COLUMN),
    (E4M3, ALONG_ROW, SQUARE),
    (INT8, ROW, COLUMN),
]


def abstract(shape, dtype=E4M3, block=TENSOR, axis=None):
    quantize = functools.partial(lt.quantize, dtype=dtype, block=block, contracting_axis=axis)
    return jax.eval_shape(quantize, shaped(*shape))


def explained(f, *args, implementation="auto"):
    with as_on_cuda(implementation):
        return lt.explain(f, *args)


def training(recipe, m=1024, n=2048, k=4096):
    return step(lt.quantized_dot_general(recipe)), shaped(m, k), shaped(k, n), shaped(m, n)


@pytest.mark.parametrize(
    ("a", "b", "why"),
    [
        ((INT8, TENSOR), (E4M3, TENSOR), "no product of int8 and float8_e4m3fn"),
        ((INT8, ALONG_ROW), (INT8, SQUARE), "int8 with scales that vary along K"),
        ((E4M3, (1, 32)), (E4M3, SQUARE), "only every 128 terms"),
    ],
)
def test_what_the_library_lacks_is_explained_or_refused(a, b, why):
    operands = abstract((256, 256), *a), abstract((256, 256), *b)
    (entry,) = explained(lt.matmul, *operands)
    assert (entry.implementation, why in entry.reason) == ("xla", True)
    with pytest.raises(lt.UnsupportedError, match=why):
        lower_for_cuda(lt.matmul, *operands)


def test_only_our_kernel_multiplies_two_e5m2_operands():
    operands = [abstract((256, 256), E5M2)] * 2
    assert explained(lt.matmul, *operands)[0].implementation == "xla"
    (forced,) = explained(lt.matmul, *operands, implementation="ffi")
    assert "our kernel" in forced.reason
    assert "no product of float8_e5m2 and float8_e5m2" in forced.reason


@pytest.mark.parametrize(
    ("capability", "version", "block", "why"),
    [
        ("8.0", 130100, TENSOR, "FP8 needs compute capability 8.9, and the card has 8.0"),
        ("8.9", 130100, ROW, "need compute capability 9.0, and the card has 8.9"),
        ("10.0", 130100, ALONG_ROW, "need compute capability 9.0, and the card has 10.0"),
        ("9.0", 120804, ALONG_ROW, "need version 12.9, and this is 12.8.4"),
    ],
)
def test_other_cards_and_versions_go_to_xla(monkeypatch, capability, version, block, why):
    client = types.SimpleNamespace(platform_version="cuda 12080")
    card = types.SimpleNamespace(device_kind="card", compute_capability=capability, client=client)
    monkeypatch.setattr(scaled_op, "load_cublaslt", lambda _: Library("a path", version))
    a = abstract((256, 256), E4M3, block)
    with as_on_cuda("auto"), lowering_for(card):
        (entry,) = lt.explain(lambda a: lt.matmul(a, a.mT), a)
    assert (entry.implementation, why in entry.reason) == ("xla", True)


@pytest.mark.parametrize(
    ("batch", "size", "block", "runner"),
    [
        ((), 4096, ROW, "ffi"),
        ((8,), 4096, ROW, "ffi"),
        ((8,), 256, ROW, "xla"),
        ((), 1024, ALONG_ROW, "ffi"),
        ((8,), 256, ALONG_ROW, "xla"),
        ((), 4096, ALONG_ROW, "ffi"),
        # Where its tiles fill the card, our kernel takes a batch in one launch.
        ((64,), 256, ROW, "kernel"),
        ((64,), 256, ALONG_ROW, "kernel"),
    ],
)
def test_the_default_gives_the_library_no_batch_of_small_matrices(batch, size, block, runner):
    a = abstract((*batch, size, size), E4M3, block)
    assert explained(lambda a: lt.matmul(a, a.mT), a)[0].implementation == runner


@pytest.mark.each_value
@pytest.mark.parametrize(("dtype", "a_block", "b_block"), SCALINGS)
@pytest.mark.parametrize("given_as", ["[K,N]", "[N,K]"])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_weight_that_is_laid_out_is_never_transposed(dtype, a_block, b_block, given_as, stack):
    x = abstract((2, 8, 1024), dtype, a_block)
    if given_as == "[K,N]":
        w = abstract((*stack, 1024, 576), dtype, b_block, -2)
    else:
        w = abstract((*stack, 576, 1024), dtype, b_block[::-1], -1).mT

    def f(x, w):
        return (
            jax.lax.scan(lambda _, w: (None, lt.matmul(x, w)), None, w)[1]
            if stack
            else lt.matmul(x, w)
        )

    (entry,) = explained(f, x, w, implementation="ffi")
    assert "no copies" in entry.reason
    program = lower_for_cuda(f, x, w)
    assert len(program.calls) == 1
    assert not re.search(r"stablehlo.(transpose|pad).*x(f8E4M3FN|i8)>", program.text)


def test_a_weight_that_is_not_laid_out_is_reported():
    (entry,) = explained(lt.matmul, abstract((16, 64)), abstract((64, 32)), implementation="ffi")
    assert "rhs transposed" in entry.reason


@pytest.mark.parametrize(
    ("dtype", "fused"),
    [("bfloat16", "bias and gelu fused"), ("float32", "bias and gelu left to XLA")],
)
def test_bias_and_activation_are_fused_where_the_library_can(dtype, fused):
    f = functools.partial(lt.linear, activation="gelu", preferred_element_type=dtype)
    (entry,) = explained(f, abstract((16, 64), E4M3, ROW), abstract((64, 32), axis=-2), shaped(32))
    assert fused in entry.reason


@pytest.mark.parametrize("block", [ROW, ALONG_ROW])
def test_with_no_gpu_to_ask_fine_scales_take_the_surest_way(block):
    f = jax.jit(lambda x, b: lt.linear(x, x.mT, b, activation="gelu", implementation="ffi"))
    traced = f.trace(abstract((20, 256), E4M3, block), shaped(20))
    with lowering_for():
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert all(part in text for part in ('activation = "none"', "has_bias = false", "1x32x32xbf16"))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "a_block", "b_block"), SCALINGS[:3])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_library_takes_the_fused_form(dtype, a_block, b_block, activation):
    f = functools.partial(lt.linear, activation=activation, implementation="ffi")
    x, w = abstract((20, 272), dtype, a_block), abstract((272, 256), dtype, b_block, -2)
    with lt.options(on_miss="heuristic"):
        assert f"bias and {activation} fused" in lt.explain(f, x, w, shaped(256))[0].reason


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_has_three_8_bit_products_and_reads_each_array_once(recipe):
    program = lower_for_cuda(*training(recipe))
    types = [{call.attribute("input_type")} for call in program.calls]
    if recipe != "int8_row":
        types = [
            each | {call.attribute("b_type")}
            for each, call in zip(types, program.calls, strict=True)
        ]
    forward = {INT8} if recipe == "int8_row" else {E4M3}
    assert types == [forward, *[{E4M3, E5M2} if recipe == "fp8_tensor" else forward] * 2]
    assert program.text.count("@ltblas_quantize(") == 3
    assert program.text.count("@ltblas_find_maxima(") == (0 if recipe == "fp8_block" else 3)
    assert not any("hs transposed" in entry.reason for entry in explained(*training(recipe)))


@pytest.mark.parametrize(
    ("shape", "block", "implementation"),
    [
        ((4, 512, 1024), ROW, "ffi"),
        ((16, 4096), ROW, "xla"),
        ((8192, 256), ROW, "xla"),
        ((256, 40_000), ROW, "xla"),
        ((2048, 1024), ALONG_ROW, "xla"),
    ],
)
def test_the_default_quantises_many_long_rows_itself(shape, block, implementation):
    (entry,) = explained(lambda x: lt.quantize(x, E4M3, block), shaped(*shape))
    assert entry.implementation == implementation


def test_a_layout_that_no_gradient_needs_is_dropped():
    dot = lt.quantized_dot_general("fp8_row")
    f = jax.grad(lambda x, w: jnp.sum(dot(x, w, MATRICES) ** 2))
    problems = [entry.problem for entry in explained(f, shaped(256, 384), shaped(384, 512))]
    assert sorted(p.count("all") for p in problems if "quantisation" in p) == [1, 1, 2]


def problems_of(f, *args):
    with replaying():
        return find_problems(f, args)[0]


def test_keys_that_stored_tables_depend_on():
    problems = problems_of(*training("fp8_block", 256, 384, 512))
    problems += problems_of(
        lambda x, w: lt.linear(x, w, np.ones(32), activation="relu"),
        abstract((2, 8, 64)),
        abstract((64, 32), E5M2, COLUMN),
    )
    assert {(found.op.name, found.problem.key) for found in problems} >= {
        ("quantize", "bfloat16[1,256,384] -> float8_e4m3fn; 1x128, 128x1 transposed"),
        ("quantize", "bfloat16[1,256,512] -> float8_e4m3fn; 1x128, 128x128 transposed"),
        ("quantize", "bfloat16[1,512,384] -> float8_e4m3fn; 128x128 transposed, 128x128"),
        (
            "scaled_matmul",
            "float8_e4m3fn[m,k]/1x128 @ float8_e4m3fn[n,k]/128x128 -> bfloat16; "
            "b=1 m=256 n=384 k=512",
        ),
        (
            "scaled_matmul",
            "float8_e4m3fn[m,k]/8xall @ float8_e5m2[k,n]/allx1 -> bfloat16; b=1 m=16 n=32 k=64; "
            "bias relu",
        ),
    }


def test_the_tuner_s_hard_case_fits_e4m3():
    f = functools.partial(lt.matmul, preferred_element_type="float32")
    (found,) = problems_of(f, shaped(256, 50257, dtype=E4M3), shaped(50257, 2, dtype=E4M3))
    with cpu():
        samples = samples_of(found)
        (case,) = samples.hard_cases(next(drawn_sets(samples.operands)))
        assert np.isfinite(samples.reference(*case.operands)[0]).all()


def test_stored_settings_are_checked():
    for found in problems_of(*training("fp8_row", 32, 32, 32)):
        for settings in ({"padded": {"m": 10**9}}, {"fused": ["bias"]}, {"x": 1}):
            with pytest.raises(StaleError, match="name no way"):
                restored(found, settings)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(400, 400, 400), (8, 1040, 2064), (1040, 272, 4096)])
@pytest.mark.parametrize(
    ("left", "right"),
    [(ROW, COLUMN), (ALONG_ROW, SQUARE), (SQUARE, ALONG_COLUMN), (ALONG_ROW, ALONG_COLUMN)],
)
def test_all_that_the_first_compile_can_pick_is_right(m, n, k, left, right):
    (found,) = problems_of(
        lt.matmul, abstract((m, k), block=left), abstract((k, n), block=right, axis=0)
    )
    found.target = Target(card_of(local_gpu()), local_gpu())
    samples, arrangement = samples_of(found), arrangements_for(found.problem)[0]
    timings = time_algorithms(arrangement.call, local_gpu(), race_seconds=1)
    offered = [
        AlgorithmFields.from_text(each.configuration) for each in timings if not each.failure
    ]
    assert offered
    runs = [on_samples(found, config_of(arrangement, each)) for each in offered]
    with running("ffi"):
        operands = jax.device_get(next(drawn_sets(samples.operands)))
        results = jax.device_get(jax.jit(lambda *xs: [run(*xs) for run in runs])(*operands))
    with cpu():
        expected = jax.jit(samples.reference)(*operands)
        errors = [float(distance(list(result), expected)) for result in results]
    assert max(errors) < samples.tolerance, list(zip(offered, errors, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe",
    # Without its autotuner, XLA is no reference for int8.
    [pytest.param(x, marks=[pytest.mark.alone(XLA_FLAGS="")] * ("int8" in x)) for x in RECIPES],
)
def test_tuning(recipe, tmp_path):
    f, table = step(lt.quantized_dot_general(recipe)), tmp_path / "table.json"
    arrays = [uneven(shape, "bfloat16") for shape in [(400, 400)] * 3]
    report = lt.tune(f, *arrays, budget=0.3, table=table)
    assert len(report) == len(lt.tuning.Table.load(table)) >= 2
    assert not [each for outcome in report for each in outcome.candidates if each.dropped]
    with lt.options(implementation="ffi", table=table, on_miss="error"):
        assert all("tuned (ffi" in entry.reason for entry in lt.explain(f, *arrays))
        before, results = library_calls(), jax.device_get(jax.jit(f)(*arrays))
    assert library_calls() >= before + 6
    for actual, expected in zip(results, reference_step(recipe, *arrays), strict=True):
        assert relative_error(actual, expected) < 4e-3


@pytest.mark.gpu
def test_the_default_runs_the_handlers_where_the_rules_say_so():
    f, before = step(lt.quantized_dot_general("fp8_block")), library_calls()
    assert (np.asarray(jax.jit(f)(*[np.ones((1024, 1024), jnp.bfloat16)] * 3)) == 1024).all()
    assert library_calls() == before + 6


@pytest.mark.parametrize("recipe", ["fp8_block", "int8_row"])
def test_the_default_exports_with_a_symbolic_batch(recipe):
    (rows,) = export.symbolic_shape("rows")
    f, *shapes = training(recipe, rows, 24, 200)
    exported = export.export(jax.jit(f), platforms=["cpu", "cuda"])(*shapes)
    for rows in (3, 200):
        arrays = [uneven(x.shape, "bfloat16") for x in training(recipe, rows, 24, 200)[1:]]
        with cpu():
            assert_all_close(exported.call(*arrays), reference_step(recipe, *arrays))


@every_place
def test_ffi_exports_a_function_of_a_quantized(place):
    x, w = uneven((16, 256)), exact((256, 32), E4M3, SQUARE, -2)

    def f(x, w):
        return lt.matmul(lt.quantize(x, E4M3, ALONG_ROW), w, preferred_element_type="float32")

    with on_handlers(place):
        exported = export.export(
            jax.jit(f),
            platforms=["cuda" if place == "gpu" else "cpu"],
            disabled_checks=list(
                map(export.DisabledSafetyCheck.custom_call, ("ltblas_quantize", "ltblas_matmul"))
            ),
        )(x, w)
        y = export.deserialize(exported.serialize()).call(x, jax.device_get(w))
        assert relative_error(y, x @ dequantized(w)) < 0.04


LAYOUT = MatrixLayout(16, 16, 16, 256)
PRODUCT = MatmulCall(
    *(LAYOUT, LAYOUT, LAYOUT, True, False, 1, E4M3, "float32"),
    *(False, False, False, 0, "none", False, False),
    a_scaling="line",
    b_scaling="line",
)


def multiply(call, scale_length=16):
    def f(x, scale):
        keywords = {"result_shape": (16, 16), "alpha": 1.0, "beta": 0.0, "overwrite_addend": False}
        return call_library(call, Algorithm(), [x, x, scale, scale], **keywords)[0]

    ones = np.ones((16, 16), jnp.dtype(E4M3))
    return np.asarray(jax.jit(f)(ones, np.full(scale_length, 2, np.float32)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "scale_length", "message"),
    [
        ({}, 15, "A's scale has 15 elements but needs 16"),
        ({"b_scaling": None}, 16, "only one operand has factors"),
        ({"a_scaling": "rows"}, 16, "unknown scaling 'rows'"),
        ({"b_type": "float8_e5m2"}, 16, "B is not float8_e5m2"),
        ({"a_scaling": "block128", "b_scaling": "block128"}, 16, "scaled by block128 and by"),
    ],
)
def test_a_bad_product_raises_and_the_process_goes_on(changes, scale_length, message):
    with pytest.raises(Exception, match=f"ltblas_matmul: .*{message}"):
        multiply(dataclasses.replace(PRODUCT, **changes), scale_length)
    assert (multiply(PRODUCT) == 64).all()
