"""Replays a call's plain data on NumPy buffers, under column-major BLAS rules.

This checks the layout logic without a GPU. It says nothing about the handlers.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from numpy.lib.stride_tricks import as_strided

from jax_ltblas._choice import lookup
from jax_ltblas._core import jax_internals
from jax_ltblas._ops.matmul import call as call_module

from support.numbers import ACTIVATIONS, wide

# Keeps programs that were compiled for the replay out of other tests' caches.
_replaying = jax.make_user_context(False)
replayed_calls = []


def _matrices(buffer, layout, batch):
    rows, columns, leading, batch_stride = layout
    assert leading >= rows
    assert (batch - 1) * batch_stride + (columns - 1) * leading + rows == buffer.size
    strides = np.array([batch_stride, 1, leading]) * buffer.itemsize
    return as_strided(buffer, (batch, rows, columns), strides)


def _replay(call, shape, alpha, beta, *operands):
    replayed_calls.append(call)
    assert {x.dtype.name for x in operands[:2]} == {call.input_type}
    assert {x.dtype.name for x in operands[2:][: call.has_addend + call.has_bias]} <= {
        call.output_type
    }
    a, b, *rest = (wide(x).ravel() for x in operands)
    if call.scales_on_device:
        *rest, (alpha,), (beta,) = rest
    a, b = _matrices(a, call.a, call.batch), _matrices(b, call.b, call.batch)
    value = alpha * ((a.mT if call.transpose_a else a) @ (b.mT if call.transpose_b else b))
    if call.has_addend:
        c = _matrices(rest.pop(0), call.d, call.batch)
        value = value + (beta * c if beta else 0)  # BLAS reads no C when beta is zero
    if call.has_bias:
        layout = (call.d.rows, 1, call.d.rows, call.bias_stride)
        value = value + _matrices(rest.pop(0), layout, call.batch)
    assert not rest
    if not call.output_type.startswith("complex"):
        value = value.real

    activation = None if call.activation == "none" else call.activation
    results = []
    for each in [ACTIVATIONS[activation](value), value][: 1 + call.keeps_preactivation]:
        memory = np.full(shape, np.nan, each.dtype)
        _matrices(memory, call.d, call.batch)[...] = each
        results.append(memory.astype(call.output_type))
    return results


def _call_numpy(call, algorithm, operands, *, result_shape, alpha, beta, overwrite_addend):
    results = [jax.ShapeDtypeStruct(result_shape, np.dtype(call.output_type))]
    alpha, beta = (scale if scale.imag else scale.real for scale in (alpha, beta))
    replay = functools.partial(_replay, call, result_shape, alpha, beta)
    return jax.pure_callback(replay, results * (1 + call.keeps_preactivation), *operands)


@contextlib.contextmanager
def without_gpu():
    """Lowers as a machine with no GPU does: with no search, and the first strategy."""
    with mock.patch.object(lookup, "local_gpu", return_value=None):
        yield


@contextlib.contextmanager
def replaying():
    """Sends the CPU down CUDA's lowering, with only the innermost call replaced."""
    with (
        _replaying(True),
        without_gpu(),
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(jax_internals, "lowering_platforms", return_value=("cuda",)),
        mock.patch.object(call_module, "call_library", _call_numpy),
    ):
        yield
