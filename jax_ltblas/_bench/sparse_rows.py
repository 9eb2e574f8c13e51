"""The benchmark's 2:4 products. XLA's column has the same weight dense, stored along K."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._bench.matmul_rows import KINDS, Shape
from jax_ltblas._bench.row import Kind, Row
from jax_ltblas._choice.data import Operand
from jax_ltblas._core.dtypes import BF16, E4M3
from jax_ltblas._ops.matmul.product import FAST_FP8_PRESETS
from jax_ltblas._ops.products import matmul
from jax_ltblas._ops.sparse.api import prune, sparsify
from jax_ltblas._ops.sparse.container import Sparse

_KINDS = {
    "bf16": KINDS["bf16"],
    "int8": KINDS["int8"]._replace(tolerance=1e-2),
    "fp8": Kind(E4M3, "default", BF16, 2e-2),
    "fp8 fast sums": Kind(E4M3, "default", BF16, 2e-2),
}
_ROUNDS = 15


def _sparsified(w: jax.Array) -> Sparse:
    return sparsify(w.T if w.dtype == BF16 else Quantized(w.T, 1.0), implementation="auto")


def _leaf(index: int, _: jax.Array, x: jax.Array, w: jax.Array, *rest: jax.Array) -> jax.Array:
    return jax.tree.leaves(_sparsified(w))[index]


def _searched_pytorch() -> Any:
    """It compresses each weight, and searches, on first sight."""
    compressed, found = dict[int, Any](), list[int]()

    def multiply(torch: Any, x: Any, w: Any, *_: Any) -> Any:
        keywords = {"transpose_result": True} | (
            {} if x.itemsize > 1 else {"out_dtype": torch.bfloat16}
        )
        if w.data_ptr() not in compressed:
            compressed[w.data_ptr()] = torch._cslt_compress(w)
        weight = compressed[w.data_ptr()]
        if not found:
            found.append(torch._cslt_sparse_mm_search(weight, x.t(), **keywords))
        return torch._cslt_sparse_mm(weight, x.t(), alg_id=found[0], **keywords)

    return multiply


def sparse_row(name: str, shape: Shape) -> Row:
    """In 8 bits, ours applies scales that it cannot know to be one. The others have none."""
    kind, (m, n, k) = _KINDS[name], shape[:3]
    w = Operand((n, k), kind.dtype, (k / 2) ** -0.5 if kind.dtype == BF16 else 1)
    w = w._replace(derive=lambda w, _: prune(w.T).T)
    leaves, tree = jax.tree.flatten(jax.eval_shape(_sparsified, jax.ShapeDtypeStruct(*w[:2])))
    stored = [
        Operand(leaf.shape, leaf.dtype, derive=functools.partial(_leaf, index))
        for index, leaf in enumerate(leaves)
    ]
    x_scale = [Operand((), np.dtype(np.float32), derive=lambda x, *_: jnp.ones_like(x))]

    def ours(x: jax.Array, _: jax.Array, *rest: jax.Array) -> jax.Array:
        weight = jax.tree.unflatten(tree, rest[: len(leaves)])
        precision = FAST_FP8_PRESETS[0] if name.endswith("fast sums") else None
        return matmul(x if x.dtype == BF16 else Quantized(x, rest[-1]), weight, precision=precision)

    return Row(
        f"2:4 {name} {shape}",
        kind,
        (Operand((m, k), kind.dtype), w, *stored, *x_scale * (kind.dtype != BF16)),
        m * n * k,
        lambda x, w, *_: jnp.matmul(x, w.T, preferred_element_type=kind.result_dtype),
        ours,
        _searched_pytorch(),
        reread_bytes=-n * k * kind.dtype.itemsize,
        rounds=_ROUNDS,
        by_device=True,
    )


def sparse_rows() -> list[Row]:
    shapes = Shape(4096, 4096, 4096), Shape(8192, 14336, 4096), Shape(32, 14336, 4096)
    return [sparse_row(name, shape) for shape in shapes for name in _KINDS]
