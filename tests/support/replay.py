"""Lowers for CUDA on a CPU, with each handler replaced by a replay of its plain data.

A replay checks the layouts, and all else that surrounds a call, without a GPU. It says nothing
about the handlers or the kernels.
"""

import contextlib
import functools
import math
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ltblas as lt
from jax_ltblas._core import jax_internals
from jax_ltblas._ops import geam, quantize_kernel
from jax_ltblas._ops.batch_norm import cudnn
from jax_ltblas._ops.linalg import inverse
from jax_ltblas._ops.matmul import cublaslt, gemv
from jax_ltblas._ops.matmul import op as matmul_op
from jax_ltblas._ops.matmul import reference as matmul_reference
from jax_ltblas._ops.matmul.cublaslt import MatmulCall
from jax_ltblas._ops.quantize_kernel import HELD_ROWS
from jax_ltblas._ops.scaled import op as scaled_op
from jax_ltblas._ops.scaled.arrangement import arrangements_for
from jax_ltblas._ops.sparse import compression, cusparselt
from jax_ltblas._ops.sparse.storage import Compression, FormatTag
from jax_ltblas._runtime import target
from jax_ltblas._runtime.gpu import Card, card_of
from jax_ltblas._runtime.launch import Kernel

from support.kernel_replays import flipped, replay_launch
from support.numbers import ACTIVATIONS, wide
from support.quantized import LIMITS

# Keeps programs that were compiled for the replay out of other tests' caches.
_replaying = jax.make_user_context("")
replayed_calls = []
H100 = Card("NVIDIA H100 80GB HBM3", (9, 0))


def _listed(xp, call, x):
    """`x`, which lists the call: with NumPy for `xp` as it runs, and else as it is compiled."""
    if xp is not np:
        replayed_calls.append(call)
        return x
    flag = jax.ShapeDtypeStruct((), "bool")
    ran = jax.pure_callback(lambda _: replayed_calls.append(call) or np.True_, flag, x)
    return jax.lax.select(ran, x, jax.numpy.zeros_like(x))


@contextlib.contextmanager
def lowering_for(gpu=None, card=H100):
    """With no `gpu`, nothing is searched and no table is read."""
    found = target.Target(card if gpu is None else card_of(gpu), gpu)
    with (
        mock.patch.object(target, "current_target", return_value=found),
        mock.patch.object(matmul_op, "xla_checks_its_kernels", return_value=True),
        mock.patch.object(matmul_reference, "xla_checks_its_kernels", return_value=True),
    ):
        yield


def described_gpu():
    """Describes an H100 for `lowering_for`. Nothing can run on it."""
    client = SimpleNamespace(platform_version="cuda 13000")
    return SimpleNamespace(device_kind=H100.name, compute_capability="9.0", client=client)


@contextlib.contextmanager
def without_gpu():
    """Lowers for an H100, by the arrangement that a real one would try first."""
    with (
        lowering_for(),
        mock.patch.object(scaled_op, "arrangements_for", lambda each: arrangements_for(each)[:1]),
    ):
        yield


@contextlib.contextmanager
def replaying(xp=np):
    """Sends the CPU down CUDA's lowering, with only the innermost call replaced.

    Partitioned and exported programs cannot call the host, so they need `jax.numpy` for `xp`.
    Their calls are then listed as they are compiled, not as they run.
    """
    listed = functools.partial(_listed, xp)
    with (
        _replaying(xp.__name__),
        without_gpu(),
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(jax_internals, "lowering_platforms", return_value=("cuda",)),
        mock.patch.object(
            cublaslt, "call_library", functools.partial(replay_matmul, xp, replayed_calls)
        ),
        mock.patch.object(gemv, "call_gemv", functools.partial(replay_gemv, xp, replayed_calls)),
        mock.patch.object(geam, "call_geam", functools.partial(replay_geam, listed)),
        mock.patch.object(inverse, "call_kernel", functools.partial(replay_kernel, listed)),
        mock.patch.object(inverse, "call_getri", functools.partial(replay_getri, listed)),
        mock.patch.object(Kernel, "launch", functools.partialmethod(replay_launch, listed)),
        mock.patch.object(compression, "format_for", replay_format),
        mock.patch.object(cusparselt, "call_compress", functools.partial(replay_compress, listed)),
        mock.patch.object(cusparselt, "call_sparse", functools.partial(replay_sparse, listed)),
        mock.patch.object(
            quantize_kernel, "_custom_call", functools.partial(replay_quantize, listed)
        ),
        mock.patch.object(
            cudnn,
            "_custom_call",
            functools.partial(replay_batch_norm, xp, replayed_calls),
        ),
    ):
        yield


# Products are replayed on flat buffers, under column-major BLAS rules.


def _offsets(xp, layout, batch, size):
    """Where each element of each matrix is, in a buffer of `size` elements."""
    rows, columns, leading, batch_stride = layout
    assert (batch - 1) * batch_stride + (columns - 1) * leading + rows == size
    matrix = xp.arange(rows)[:, None] + xp.arange(columns)[None] * leading
    return xp.arange(batch)[:, None, None] * batch_stride + matrix[None]


def _check_fp8_limits(call):
    """As cuBLASLt's manual states them."""
    assert call.transpose_a
    assert not call.transpose_b
    assert call.a.rows % 16 == call.d.rows % 16 == 0
    assert not call.input_type == call.b_type == "float8_e5m2"
    assert not (call.has_bias and call.output_type == "float32")
    modes = {call.a_scaling, call.b_scaling}
    assert modes in ({None}, {"matrix"}, {"line"}, {"vector128"}, {"vector128", "block128"})
    assert "vector128" not in modes or call.d.columns % 4 == 0


def _factors(xp, buffer, mode, batch, depth, lines):
    """The scale of each element of matrices that have a column for each line."""
    line, block = xp.arange(lines)[None], xp.arange(depth)[:, None] // 128
    blocks = math.ceil(depth / 128)
    padded_blocks = 4 * math.ceil(blocks / 4)
    index, count = {
        "matrix": (0 * line, 1),
        "line": (line, lines),
        "vector128": (block * lines + line, blocks * lines),
        "block128": (line // 128 * padded_blocks + block, math.ceil(lines / 128) * padded_blocks),
    }[mode]
    stride = 4 * math.ceil(count / 4)
    assert (batch - 1) * stride + count <= buffer.size <= batch * stride
    return buffer[xp.arange(batch)[:, None, None] * stride + index]


def _run_matmul(xp, calls, call, shape, alpha, beta, *operands):
    """`xp` is NumPy, which computes in 64 bits, or `jax.numpy`, in 32."""
    calls.append(call)
    assert [x.dtype.name for x in operands[:2]] == [call.input_type, call.b_type or call.input_type]
    assert {x.dtype.name for x in operands[2:][: call.has_addend + call.has_bias]} <= {
        call.output_type
    }

    def matrices(buffer, layout):
        return buffer[_offsets(xp, layout, call.batch, buffer.size)]

    a, b, *rest = ((wide(x) if xp is np else x.astype("float32")).ravel() for x in operands)
    a, b = matrices(a, call.a), matrices(b, call.b)
    if call.input_type.startswith("float8"):
        _check_fp8_limits(call)
    if call.a_scaling:
        *rest, a_scale, b_scale = rest
        a = a * _factors(xp, a_scale, call.a_scaling, *a.shape)
        b = b * _factors(xp, b_scale, call.b_scaling, *b.shape)
    if call.scales_on_device:
        *rest, (alpha,), (beta,) = rest
    value = alpha * ((a.mT if call.transpose_a else a) @ (b.mT if call.transpose_b else b))
    if call.has_addend:
        # BLAS reads no C when beta is zero.
        value = value + beta * xp.where(beta == 0, 0, matrices(rest.pop(0), call.d))
    if call.has_bias:
        value = value + matrices(rest.pop(0), (call.d.rows, 1, call.d.rows, call.bias_stride))
    assert not rest
    if not call.output_type.startswith("complex"):
        value = value.real

    activation = None if call.activation == "none" else call.activation
    activate = ACTIVATIONS[activation] if xp is np else getattr(jax.nn, activation or "identity")
    in_memory = xp.argsort(_offsets(xp, call.d, call.batch, math.prod(shape)).ravel())
    return [
        each.ravel()[in_memory].reshape(shape).astype(call.output_type)
        for each in [activate(value), value][: 1 + call.keeps_preactivation]
    ]


def replay_matmul(
    xp, calls, call, algorithm, operands, *, result_shape, alpha, beta, overwrite_addend
):
    results = [jax.ShapeDtypeStruct(result_shape, np.dtype(call.output_type))]
    alpha, beta = (scale if scale.imag else scale.real for scale in (alpha, beta))
    replay = functools.partial(_run_matmul, xp, calls, call, result_shape, alpha, beta)
    if xp is not np:
        return replay(*operands)
    return jax.pure_callback(replay, results * (1 + call.keeps_preactivation), *operands)


def replay_gemv(xp, calls, call, operands, result, alpha, beta):
    """As the product of x's row and the matrix."""
    assert call.x.rows == call.y.rows == 1
    product = MatmulCall(
        *(call.x, call.a, call.y, False, not call.transpose, call.batch),
        *(call.input_type, call.output_type, False, call.has_addend, False, 0, "none", False),
        call.scales_on_device,
    )
    a, x, *rest = operands
    keywords = {"result_shape": result.shape, "alpha": alpha, "beta": beta}
    return replay_matmul(
        xp, calls, product, None, [x, a, *rest], overwrite_addend=True, **keywords
    )[0]


# Batch norm is replayed as cuDNN's manual describes its calls.


class _BatchNorm:
    def __init__(self, xp, call, epsilon):
        self.xp, self.call, self.epsilon = xp, call, epsilon
        self.axes, self.count = (0, 1 if call.channels_last else 2), call.batch * call.extent
        assert call.fusion == "none" or (call.channels_last and call.type != "float64")
        assert call.fusion != "add_relu" or call.channels % 4 == 0

    def spread(self, by_channel):
        assert by_channel.shape == (self.call.channels,)
        return self.xp.expand_dims(by_channel, self.axes)

    def normalised(self, x, mean, inverse):
        assert x.shape == self.call.array.shape
        return (x - self.spread(mean)) * self.spread(inverse)

    def inference(self, x, scale, bias, mean, variance):
        assert self.call.batch <= 65_535
        gain = scale * (variance + self.epsilon) ** -0.5
        return [self.normalised(x, mean, gain) + self.spread(bias)]

    def forward(self, x, scale, bias, *residual):
        xp, mean, variance = self.xp, x.mean(self.axes), x.var(self.axes)
        inverse, reserve = (variance + self.epsilon) ** -0.5, []
        y = sum(residual, self.normalised(x, mean, scale * inverse) + self.spread(bias))
        if residual:
            bits = xp.packbits(y.ravel() > 0)
            reserve = [xp.pad(bits, (0, self.call.reserve_bytes - bits.size))]
        y = y if self.call.fusion == "none" else xp.maximum(y, 0)
        unbiased = variance * (self.count / (self.count - 1) if self.count > 1 else xp.nan)
        return [y, mean, inverse, unbiased, mean * xp.nan, *reserve]

    def backward(self, dy, x, scale, bias, mean, inverse, y=None, reserve=None):
        xp, normalised = self.xp, self.normalised(x, mean, inverse)
        assert (y is None) == (self.call.fusion == "none")
        if self.call.fusion == "add_relu":
            dy = xp.where(xp.unpackbits(reserve.astype("uint8"))[: x.size].reshape(x.shape), dy, 0)
        elif y is not None:
            dy = xp.where(y > 0, dy, 0)
        dscale, dbias = (dy * normalised).sum(self.axes), dy.sum(self.axes)
        dx = dy - (self.spread(dbias) + normalised * self.spread(dscale)) / self.count
        return [dx * self.spread(scale * inverse), dscale, dbias, *[dy] * (reserve is not None)]


def _run_batch_norm(xp, calls, name, call, epsilon, types, *operands):
    calls.append((name, call))
    widened = (x.astype("float32") if xp is jax.numpy else wide(x) for x in operands)
    results = getattr(_BatchNorm(xp, call, epsilon), name)(*widened)
    return [x.astype(each.dtype) for x, each in zip(results, types, strict=True)]


def replay_batch_norm(xp, calls, name, call, epsilon, operands, types):
    workspace = [None] * (name != "inference")
    types = types[: len(types) - len(workspace)]
    run = functools.partial(_run_batch_norm, xp, calls, name, call, epsilon, types)
    results = run(*operands) if xp is jax.numpy else jax.pure_callback(run, types, *operands)
    return [*results, *workspace]


# Quantisation, geam and the inverses are replayed in `jax.numpy`.


def _extents(call, layout):
    return layout.rows or call.rows, layout.columns or call.columns


def _maxima(call, layout, x):
    rows, columns = _extents(call, layout)
    x = jnp.pad(jnp.abs(x), [(0, 0), (0, -call.rows % rows), (0, -call.columns % columns)])
    x = x.reshape(call.batch, -1, rows, x.shape[2] // columns, columns)
    return jnp.where(jnp.isnan(x).any((2, 4)), jnp.nan, x.max((2, 4)))


def _quantized(call, layout, x, maxima):
    limit, (rows, columns) = LIMITS[call.output_type], _extents(call, layout)
    scale = jnp.where(maxima == 0, 1, jnp.maximum(maxima * jnp.float32(1 / limit), 2.0**-126))
    scale = jnp.where(jnp.isfinite(maxima), scale, jnp.nan)
    inverse = (1 / scale)[:, jnp.arange(call.rows) // rows][
        ..., jnp.arange(call.columns) // columns
    ]
    values = jnp.clip(x * inverse, -limit, limit)
    values = (jnp.round(values) if limit == 127 else values).astype(call.output_type)
    values = lax.optimization_barrier(flipped(values, layout.transposed))
    return values, flipped(scale, layout.scale_transposed)


def replay_quantize(listed, target, call, operands, types):
    x, *given = listed(call, operands[0]), *operands[1:]
    assert (x.shape, x.dtype.name) == ((call.batch, call.rows, call.columns), call.input_type)
    whole, results = x.astype("float32"), []
    all_weights = [given.pop(0) if layout.weighted else None for layout in call.layouts]
    for layout, weights in zip(call.layouts, all_weights, strict=True):
        x = whole
        if layout.weighted:
            x = x * (weights[:, :, None] if layout.transposed else weights[:, None, :])
        assert layout.has_maxima or 0 not in layout[:2] or call.layouts == (HELD_ROWS,)
        if target == "ltblas_find_maxima":
            results.append(flipped(_maxima(call, layout, x), layout.scale_transposed))
        elif layout.has_maxima:
            results += _quantized(call, layout, x, flipped(given.pop(0), layout.scale_transposed))
        else:
            results += _quantized(call, layout, x, _maxima(call, layout, x))
    assert not given
    assert [(x.shape, x.dtype) for x in results] == [(t.shape, t.dtype) for t in types]
    return results


def replay_geam(listed, call, operands, shape, alpha, beta):
    assert {x.dtype.name for x in operands} == {call.type}
    matrices = [listed(call, operands[0]), *operands[1 : 1 + call.has_b]]
    scales = operands[len(matrices) :] if call.scales_on_device else (alpha, beta)
    assert len(operands) == len(matrices) + 2 * call.scales_on_device
    terms = []
    for x, transposed, scale in zip(
        matrices, (call.transpose_a, call.transpose_b), scales, strict=False
    ):
        x, scale = x.mT if transposed else x, jnp.asarray(scale, call.type).reshape(-1, 1, 1)
        assert (x.shape, len(scale)) == (tuple(shape), shape[0] if call.scales_each_matrix else 1)
        terms.append(jnp.where(scale == 0, 0, scale * x))
    return sum(terms[1:], terms[0])


def _inverted(a, if_singular):
    is_zero = jnp.diagonal(lax.linalg.lu(a)[0], axis1=1, axis2=2) == 0
    info = jnp.where(is_zero.any(1), is_zero.argmax(1) + 1, 0).astype("int32")
    return jnp.where(info[:, None, None] == 0, jnp.linalg.inv(a), if_singular), info


def replay_kernel(listed, a, in_place):
    assert a.shape[-1] <= 64
    return _inverted(listed("kernel", a), jnp.nan)


def replay_getri(listed, a):
    inverse, info = _inverted(listed("getri", a).mT, 0)
    return inverse.mT, info


# cuSPARSELt's replay takes the dense weight's bytes for its format.


FORMAT_TAG = FormatTag(1, 90)


def replay_format(storage, values):
    if storage.dtype.itemsize > 2:
        raise lt.UnsupportedError(f"cuSPARSELt has no 2:4 product of {storage.dtype}")
    return Compression(FORMAT_TAG, math.prod(storage.padded) * storage.dtype.itemsize)


def _check_multiples(weights, tokens=0):
    """As the manual states them."""
    multiple = 32 // jnp.dtype(weights.type).itemsize
    assert weights.columns % multiple == weights.depth % multiple == 2 * tokens % multiple == 0


def replay_compress(listed, weights, w, byte_count, scratch):
    _check_multiples(weights)
    assert (w.shape, w.dtype.name) == (tuple(weights[1:4]), weights.type)
    return lax.bitcast_convert_type(listed(weights, w), "uint8").reshape(weights.batch, byte_count)


def replay_sparse(listed, call, algorithm, operands):
    (x, compressed, *rest), weights = operands, call.weights
    _check_multiples(weights, call.tokens)
    assert (x.shape, x.dtype.name) == ((weights.batch, call.tokens, weights.depth), weights.type)
    types = ["float32"] * call.has_scale + [call.output_type] * call.has_bias
    assert [(each.shape, each.dtype.name) for each in rest] == [(weights[1:3], t) for t in types]
    w = compressed.reshape(*weights[1:4], *[2] * (x.dtype.itemsize - 1))
    w = lax.bitcast_convert_type(w, x.dtype).astype("float32")
    y = listed(call, x).astype("float32") @ w.mT
    if call.has_scale:
        y *= rest[0][:, None]
    if call.has_bias:
        y += rest[-1][:, None].astype("float32")
    return (jnp.maximum(y, 0) if call.has_relu else y).astype(call.output_type)
