"""The benchmark's rows for our own 8-bit GEMM: experts, MLPs, int8 and 2:4 FP8."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ltblas as lt
from jax_ltblas._autotune.samples import Operand
from jax_ltblas._bench.fused import moe_row, swiglu_row
from jax_ltblas._bench.products import Shape
from jax_ltblas._bench.ragged import group_sizes
from jax_ltblas._bench.row import KINDS, Kind, Row
from jax_ltblas._core.dtypes import BF16, E4M3, F32, I8, I32

_BLOCKS = (1, 128), (128, 128)
_LINES = (1, None), (None, 1)
# These rows are compared with unquantised ones, through one product or through three.
_ONE_PRODUCT, _LAYER = Kind(E4M3, "default", BF16, 0.06), Kind(E4M3, "default", BF16, 0.15)
_NO_LIBRARY = "no library has it"


def _leaves(make: Any, *operands: Operand) -> tuple[list[Operand], Any]:
    """Describes the leaves of what `make` gives of a row's first operands, and their tree."""
    shapes = (jax.ShapeDtypeStruct(*each[:2]) for each in operands)
    leaves, tree = jax.tree.flatten(jax.eval_shape(make, *shapes))

    def leaf(index: int, _: jax.Array, *earlier: jax.Array) -> jax.Array:
        return jax.tree.leaves(make(*earlier[: len(operands)]))[index]

    pairs = enumerate(leaves)
    return [Operand(x.shape, x.dtype, derive=functools.partial(leaf, i)) for i, x in pairs], tree


def grouped_row(m: int, n: int, k: int, groups: int) -> Row:
    def quantized(x: jax.Array, w: jax.Array) -> Any:
        with lt.options(implementation="xla"):
            return lt.quantize(x, E4M3, _BLOCKS[0]), lt.quantize(
                w, E4M3, _BLOCKS[1], contracting_axis=-2
            )

    dense = Operand((m, k), BF16), Operand((groups, k, n), BF16, k**-0.5)
    stored, tree = _leaves(quantized, *dense)
    sizes = Operand((groups,), I32, derive=lambda *_: jnp.asarray(group_sizes(m, groups)))

    def ours(_: jax.Array, __: jax.Array, sizes: jax.Array, *leaves: jax.Array) -> jax.Array:
        x, w = tree.unflatten(leaves)
        return lt.ragged_dot(x, w, sizes)

    return Row(
        f"8-bit experts {m}x{n}x{k} in {groups}, block scales, against our bf16",
        _ONE_PRODUCT,
        (*dense, sizes, *stored),
        2 * m * n * k,
        lambda x, w, sizes, *_: lt.ragged_dot(x, w, sizes, implementation="auto"),
        ours,
        without_ffi=_NO_LIBRARY,
    )


def _with_recipe(row: Row, name: str, baseline: Any) -> Row:
    return dataclasses.replace(
        row, name=f"8-bit {name}", kind=_LAYER, baseline=baseline, pytorch=None
    )


def mlp_row(recipe: str, tokens: int, width: int, hidden: int) -> Row:
    row = swiglu_row(tokens, width, hidden, recipe)
    return _with_recipe(row, f"{row.name}, {recipe}, against bf16 jnp", row.baseline)


def experts_row(recipe: str, *sizes: Any) -> Row:
    row, plain = moe_row(*sizes, recipe=recipe), moe_row(*sizes)  # type: ignore[misc]
    name = row.name.replace("against our ragged_dot", f"{recipe}, against our bf16")
    return _with_recipe(row, name, lt.options(implementation="auto")(plain.ours))


def dynamic_int8_row(shape: Shape) -> Row:
    """Both operands come in bf16."""

    def rounded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.abs(x.astype(F32)).max(1, keepdims=True) / 127
        return jnp.round(x / scale).astype(I8), scale

    def baseline(x: jax.Array, w: jax.Array) -> jax.Array:
        (a, a_scale), (b, b_scale) = rounded(x), rounded(w)
        return (jnp.matmul(a, b.T, preferred_element_type=I32) * a_scale * b_scale.T).astype(BF16)

    def pytorch(torch: Any, *operands: Any) -> Any:
        scales = [x.abs().amax(1, keepdim=True).float() / 127 for x in operands]
        a, b = ((x / s).round().to(torch.int8) for x, s in zip(operands, scales, strict=True))
        return (torch._int_mm(a, b.t()) * scales[0]).mul_(scales[1].t()).bfloat16()

    return Row(
        f"8-bit int8 {shape}, row scales made in the program",
        KINDS["int8"]._replace(tolerance=2e-2),
        (Operand((shape.m, shape.k), BF16), Operand((shape.n, shape.k), BF16, shape.k**-0.5)),
        2 * shape.m * shape.n * shape.k,
        baseline,
        lambda x, w: lt.matmul(lt.quantize(x, I8, _LINES[0]), lt.quantize(w, I8, _LINES[0]).mT),
        pytorch,
        by_device=True,
    )


def scaled_sparse_row(shape: Shape) -> Row:
    def quantized(x: jax.Array, w: jax.Array) -> Any:
        with lt.options(implementation="xla"):
            weight = lt.quantize(lt.prune(w), E4M3, _LINES[1], contracting_axis=-2)
            return lt.quantize(x, E4M3, _LINES[0]), weight, lt.sparsify(weight)

    dense = Operand((shape.m, shape.k), BF16), Operand((shape.k, shape.n), BF16, shape.k**-0.5)
    stored, tree = _leaves(quantized, *dense)
    return Row(
        f"8-bit 2:4 fp8 {shape}, row scales, against our dense fp8",
        _ONE_PRODUCT._replace(tolerance=1.5e-2),
        (*dense, *stored),
        shape.m * shape.n * shape.k,
        lambda _, __, *leaves: lt.matmul(*tree.unflatten(leaves)[:2], implementation="auto"),
        lambda _, __, *leaves: lt.matmul(*tree.unflatten(leaves)[::2]),
        by_device=shape.m < 1024,
        without_ffi=_NO_LIBRARY,
    )


def eight_bit_rows() -> list[Row]:
    return [
        grouped_row(16384, 14336, 4096, 8),
        grouped_row(65536, 1536, 2048, 128),
        experts_row("fp8_block", 8192, 4096, 1536, 8, 128),
        *(mlp_row(recipe, 8192, 4096, 14336) for recipe in ("fp8_row", "fp8_block")),
        dynamic_int8_row(Shape(8192, 3072, 768)),
        *(scaled_sparse_row(Shape(m, 14336, 4096)) for m in (8192, 32)),
    ]
