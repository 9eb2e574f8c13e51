"""Bad input fails while tracing, with JAX's exception type and the operand's name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ltblas as lt

from support.ways import cpu

A, B = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "named"),
    [
        (A, A, {}, r"a: float32\[2,3\], b: float32\[2,3\]"),
        (np.ones((2, 2, 3)), np.ones((5, 3, 4)), {}, r"b: float32\[5,3,4\]"),
        (2.0, B, {}, r"a: ~?float32\[\]"),
        (A, [[1.0]], {}, "b must be an array"),
        (None, B, {}, "a must be an array"),
        (np.array(["text"]), B, {}, "a must be an array"),
        (A, B, {"precision": "utmost"}, "Precision"),
        (A, B, {"preferred_element_type": "float33"}, "float33"),
    ],
)
def test_matmul(a, b, keywords, named):
    with pytest.raises((TypeError, ValueError)) as theirs:
        jnp.matmul(a, b, **keywords)
    with pytest.raises(theirs.type, match=named):
        jax.eval_shape(lambda: lt.matmul(a, b, **keywords))


@pytest.mark.parametrize(
    "numbers",
    [
        (((0,), (0,)), ((), ())),
        (((2,), (0,)), ((), ())),
        (((1,), (0,)), ((0,), ())),
        (((-1,), (0,)), ((), ())),
    ],
)
def test_dot_general(numbers):
    with pytest.raises(TypeError):
        lax.dot_general(A, B, numbers)
    with pytest.raises(TypeError, match=r"lhs: float32\[2,3\]"):
        lt.dot_general(A, B, numbers)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lt.linear(A, A), TypeError, r"x: float32\[2,3\], w: float32\[2,3\]"),
        (lambda: lt.linear(A, B[None]), ValueError, "w must be a matrix"),
        (lambda: lt.linear(A, B, np.ones(3)), ValueError, r"bias must have shape \(4,\)"),
        (lambda: lt.linear(A, B, np.ones(4, complex)), TypeError, "bias is complex64"),
        (lambda: lt.linear(A, B, activation="swish"), ValueError, "activation .* not 'swish'"),
        (lambda: lt.linear(A.astype(int), B.astype(int), activation="gelu"), TypeError, "gelu"),
        (lambda: lt.linear(A * 1j, B, activation="relu"), TypeError, "real product"),
        (lambda: lt.gemm(A[0], B), ValueError, "a must have at least two axes"),
        (lambda: lt.gemm(A, B, trans_b=True), TypeError, r"b: float32\[3,4\]"),
        (lambda: lt.gemm(A, B, trans_a="N"), TypeError, "trans_a must be True or False, not 'N'"),
        (lambda: lt.gemm(A, B, np.ones((2, 5))), TypeError, r"c: float32\[2,5\]"),
        (lambda: lt.gemm(A, B, np.ones((7, 2, 4))), ValueError, "c of shape"),
        (lambda: lt.gemm(A, B, alpha=np.ones(4)), ValueError, "alpha must be a scalar"),
        (lambda: lt.gemm(A, B, A @ B, beta="2"), TypeError, "beta must be"),
        (lambda: lt.gemm(A, B, alpha=1j), TypeError, "alpha is complex64"),
        (lambda: lt.gemm(A.astype(int), B.astype(int), alpha=0.5), TypeError, "alpha is float32"),
        (lambda: lt.matmul(A, B, implementation="cuda"), ValueError, "implementation must be"),
    ],
)
def test_other_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, lambda f: jax.grad(lambda *xs: f(*xs).sum())]
)
def test_ffi_never_falls_back_to_the_cpu(transform):
    with (
        cpu(),
        pytest.raises(lt.UnsupportedError, match="need an NVIDIA GPU, and the platform is cpu"),
    ):
        transform(functools.partial(lt.matmul, implementation="ffi"))(A, B)
