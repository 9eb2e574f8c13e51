"""What a release stores: weights, models and programs, made through public names alone."""

import functools
import json
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jax_ltblas as lt

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def pattern(*shape, dtype="float32"):
    """Small integers, which every type holds, in an order that shows a transposition."""
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return jnp.asarray((index * index // 7 + index // 3) % 7 - 3, dtype)


def _quantized(dtype, shape, block, **keywords):
    matrix = (1, *shape)[-2:]
    counts = (-(-n // extent) if extent else 1 for n, extent in zip(matrix, block, strict=True))
    scale = 2.0 ** pattern(*shape[:-2], *counts)
    return lt.Quantized(pattern(*shape, dtype=dtype), scale, block, **keywords)


def quantized_weights():
    return {
        "int8 tensor": _quantized("int8", (6, 10), (None, None)),
        "int8 rows": _quantized("int8", (6, 10), (1, None), contracting_axis=-1),
        "int8 vector": _quantized("int8", (10,), (1, 4)),
        "e4m3 columns along K": _quantized(E4M3, (6, 10), (None, 1), contracting_axis=-2),
        "e4m3 short blocks": _quantized(E4M3, (6, 10), (4, 4), contracting_axis=-2),
        "e4m3 swapped": _quantized(E4M3, (6, 10), (1, 4)).mT,
        "e5m2 stack": _quantized(E5M2, (2, 6, 10), (None, 1), contracting_axis=-2),
    }


def _in_act_order():
    tensors = {
        "qweight": np.int32(pattern(2, 8) * 123_456_789),
        "qzeros": np.int32([[0x1234567], [0x7654321]]),
    }
    tensors |= {"scales": np.float16(2.0 ** pattern(2, 8)), "g_idx": np.int32([1, 0, 0, 1] * 4)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 8}
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        save_file(tensors, folder / "model.safetensors")
        return lt.load_safetensors(folder)["weight"]


def four_bit_weights():
    w = pattern(44, 6, dtype="bfloat16") / 3
    zeros = pattern(1, 6, dtype="int8")
    return {
        "int4": lt.quantize(w, jnp.int4, (16, 1)),
        "int4 swapped": lt.quantize(w.astype("float32"), jnp.int4, (None, 1)).mT,
        "uint4 stack": lt.quantize(pattern(2, 6, 40, dtype="float16"), jnp.uint4, (1, 32)),
        "uint4 in act-order": _in_act_order(),
        "mxfp4": lt.quantize(w, jnp.float4_e2m1fn, (32, 1)),
        "nvfp4": lt.quantize(w, jnp.float4_e2m1fn, (16, 1)),
        "int8 with zero points": _quantized("int8", (10, 6), (None, 1), zero_point=zeros),
    }


def sparse_weights(fp8_implementation=None):
    """In cuSPARSELt's format on a GPU, except in f32, and in FP8 unless "ffi" is asked for."""
    w = lt.prune(pattern(30, 16))

    def scaled(dtype, block):
        scale = 2.0 ** pattern(1, 16 if block[1] else 1)
        return lt.Quantized(w.astype(dtype), scale, block)

    dense = {
        **{name: w.astype(name) for name in ("float16", "bfloat16", "float32")},
        "bfloat16 stack": lt.prune(pattern(2, 30, 16, dtype="bfloat16")),
        "int8 columns": scaled("int8", (None, 1)),
        "e4m3 tensor": scaled(E4M3, (None, None)),
        "e5m2 columns": scaled(E5M2, (None, 1)),
    }
    return {
        f"sparse {name}": lt.sparsify(
            each, implementation=fp8_implementation if each.dtype in (E4M3, E5M2) else None
        )
        for name, each in dense.items()
    }


def weights(fp8_implementation=None):
    return quantized_weights() | four_bit_weights() | sparse_weights(fp8_implementation)


def meaning(weight):
    weight = weight.todense() if isinstance(weight, lt.Sparse) else weight
    dense = weight.dequantize() if isinstance(weight, lt.Quantized) else weight
    return np.asarray(dense, np.float32)


CONVERSIONS = {
    "swapped": {},
    "recipe": {"recipe": "fp8_row"},
    "int8": {"quantize": "int8"},
    "e4m3 blocks and inputs": {"quantize": E4M3, "block": (128, 128), "quantize_inputs": True},
    "sparse": {"sparsify": True, "prune": True},
    "sparse int8": {"sparsify": True, "prune": True, "quantize": "int8", "quantize_inputs": True},
    "sparse e4m3": {"sparsify": True, "prune": True, "quantize": E4M3, "quantize_inputs": True},
}


def dense_model(seed):
    from flax import nnx

    shared = {"dtype": jnp.bfloat16, "rngs": nnx.Rngs(seed)}
    return nnx.Sequential(
        lt.nnx.Linear(16, 8, activation="relu", bias_init=nnx.initializers.normal(1), **shared),
        nnx.BatchNorm(8, use_running_average=True, scale_init=nnx.initializers.normal(1), **shared),
        nnx.Linear(8, 8, **shared),
        nnx.LinearGeneral(8, (2, 4), **shared),
    )


def converted(model, name, fp8_implementation=None):
    with lt.options(implementation=fp8_implementation if name == "sparse e4m3" else None):
        lt.nnx.convert(model, **CONVERSIONS[name])
    return model


def _batch_norm_step(x, scale):
    def loss(x, scale):
        y, moments = lt.batch_norm(x, scale, scale, residual=x, activation="relu")
        return (y * y).sum(), moments

    return jax.grad(loss, (0, 1), has_aux=True)(x, scale)


def _training_step(x, w):
    dot = lt.quantized_dot_general("fp8_row")
    y, pullback = jax.vjp(lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))), x, w)
    return y, *pullback(jnp.ones_like(y))


def programs():
    """Each is a function and its arguments. Together they reach every exportable target."""
    x, w, bias = (pattern(*shape, dtype="bfloat16") for shape in [(8, 32), (32, 16), (16,)])
    square, channels = pattern(3, 5, 5) + 9 * jnp.eye(5), pattern(16) / 4 + 0.1
    a, image = pattern(6, 5), pattern(2, 3, 3, 16)
    return {
        "linear": (functools.partial(lt.linear, activation="gelu"), x, w, bias),
        "gemm": (lambda a, c, alpha: lt.gemm(a, a, c, alpha=alpha, trans_a=True), a, a[:5], 0.5),
        "scaled": (
            lt.matmul,
            _quantized(E4M3, (8, 32), (1, None)),
            _quantized(E4M3, w.shape, (None, 1)),
        ),
        "gemv": (lambda a, x: lt.gemv(a, x, alpha=2), a, a[0]),
        "geam": (lambda a: lt.geam(a, a, beta=2, trans_b=True), square),
        "inverse": (lt.inv, square),
        "getri": (lambda a: lt.inv(jnp.kron(jnp.eye(13), a))[-5:, -10:], square[0]),
        "quantize rows": (lambda x: lt.quantize(jnp.tile(x, 16), E4M3, (1, None)).scale, x),
        "quantize": (lambda x: lt.quantize(jnp.tile(x, 5), E4M3).dequantize()[:, -8:], x),
        "training": (_training_step, x, w),
        "batch norm": (_batch_norm_step, image, channels),
        "batch norm inference": (
            lambda x, moments: lt.batch_norm_inference(x, None, None, moments),
            *(image, lt.Moments(channels, channels**2)),
        ),
    }


def sparse_programs(fp8_implementation=None):
    x, w = pattern(8, 30, dtype="bfloat16"), lt.prune(pattern(30, 16, dtype="bfloat16"))
    weights = sparse_weights(fp8_implementation)
    x8 = lt.Quantized(x.astype(E4M3), 0.5)
    return {
        "sparse": (lambda x, w: lt.linear(x, lt.sparsify(w), x[0, :16], activation="relu"), x, w),
        "sparse e4m3": (lt.matmul, x8, weights["sparse e4m3 tensor"]),
    }


# The programs whose problems the table holds: one for each operation.
TUNED = "linear", "scaled", "geam", "inverse", "quantize", "batch norm", "sparse e4m3"
