"""A weight-only product on one device: its launch, its key and its sample inputs."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ltblas._arrays.codes import scale_type
from jax_ltblas._autotune.samples import INTEGER_DEVIATION, Operand
from jax_ltblas._core.dtypes import I8, U8
from jax_ltblas._core.reports import sizes_text
from jax_ltblas._ops.matmul.product import Product, without
from jax_ltblas._ops.ragged.op import uneven_sizes
from jax_ltblas._ops.weight_only.kernels import Launch, Tiling, call_kernel
from jax_ltblas._ops.weight_only.layer import WEIGHT_NAMES, Layer, Operands

# Random 4-bit codes have about this deviation.
_CODE_DEVIATION = 4


class WeightOnlyProblem(NamedTuple):
    layer: Layer
    product: Product
    # These are the operands' shapes and types, as `Layer.merged` gives them.
    operands: Operands

    @property
    def is_empty(self) -> bool:
        return any(0 in x.shape for x in self.operands.present)

    @property
    def row_axes(self) -> tuple[int, ...]:
        """Gives the batch axes that count as more rows, because they share dense weights."""
        x, values = self.operands[:2]
        shared = (axis for axis in range(x.ndim - 2) if values.shape[axis] == 1)
        return tuple(shared) if self.operands.sizes is None else ()

    @property
    def launch(self) -> Launch:
        layer, (x, values, scale), sizes = self.layer, self.operands[:3], self.operands.sizes
        m = math.prod(x.shape[axis] for axis in (*self.row_axes, -2))
        batch = math.prod(x.shape[axis] for axis in without(range(x.ndim - 2), self.row_axes))
        n, k = values.shape[-1 if layer.is_flipped else -2], x.shape[-1]
        block_n, group = layer.block
        dense = Launch(
            *(batch, m, n, k),
            *(x.dtype, self.product.dtype, layer.coding.dtype, scale_type(scale.dtype)),
            *(group, block_n, layer.is_flipped),
            activation=self.product.activation,
            has_zeros=self.operands.zero_point is not None,
        )
        if sizes is None:
            return dense
        return dense._replace(groups=values.shape[-3], all_groups=sizes.shape[-1])

    @property
    def key(self) -> str:
        """Gives text such as `float16[m,k] @ int4[n,k] -> float16; b=1 m=8 n=8 k=8; ...`."""
        launch = self.launch
        sizes = f"b={launch.batch} m={launch.m} n={launch.n} k={launch.k}"
        return "; ".join([self._types, sizes, *self._notes])

    def __str__(self) -> str:
        launch = self.launch
        sizes = sizes_text(launch.batch, launch.m, launch.n, launch.k)
        return ", ".join([f"{sizes} weight-only product", self._types, *self._notes])

    @property
    def _types(self) -> str:
        launch = self.launch
        axes = "k,n" if launch.is_flipped else "n,k"
        return f"{launch.x_dtype}[m,k] @ {launch.code_dtype}[{axes}] -> {launch.dtype}"

    @property
    def _notes(self) -> list[str]:
        launch = self.launch
        notes = [f"{launch.scale_dtype} scales {launch.block_n or 'all'}x{launch.group or 'all'}"]
        notes += [name for name in self.operands.names[3:] if name != "sizes"]
        notes += ["ordered"] if self.product.keeps_order else []
        if launch.all_groups is not None:
            notes.append(f"{launch.groups} of {launch.all_groups} groups")
        return [*notes, launch.activation] if launch.activation else notes

    def run(self, tiling: Tiling, operands: Operands) -> jax.Array:
        launch, x, rank = self.launch, operands.x, operands.x.ndim - 2
        items = without(range(rank), self.row_axes)
        order = (*items, *self.row_axes, rank, rank + 1)
        shape = [x.shape[axis] for axis in order]
        full = [1 if axis in self.row_axes else x.shape[axis] for axis in range(rank)]

        def flat(arrays: Any, core_ranks: tuple[int, ...]) -> list[Any]:
            """The kernel steps through all of these arrays alike, or through none."""
            is_shared = all(math.prod(a.shape[:rank]) == 1 for a in arrays if a is not None)
            results = []
            for each, core in zip(arrays, core_ranks, strict=True):
                if each is not None:
                    whole = (
                        each if is_shared else jnp.broadcast_to(each, (*full, *each.shape[rank:]))
                    )
                    each = whole.reshape(-1, *each.shape[each.ndim - core :])
                results.append(each)
            return results

        rows = x.transpose(order).reshape(launch.batch, launch.m, launch.k)
        rest = *flat(operands[1:6], (2, 2, 2, 2, 1)), *flat(operands[6:], (1, 0))
        y = call_kernel(launch, tiling, rows, *rest).reshape(*shape[:-1], launch.n)
        return y.transpose([order.index(axis) for axis in range(rank + 2)])

    def random_operands(self) -> list[Operand]:
        launch, arrays = self.launch, self.operands
        details: dict[str, dict[str, Any]] = {
            "sizes": {"derive": lambda noise, *_: uneven_sizes(noise, launch.m)},
            "offset": {"indexes": 1},
        }
        return [
            random_leaf(name, x, launch.k, launch.bits)
            if name in WEIGHT_NAMES
            else Operand(x.shape, x.dtype, **details.get(name, {}))
            for name, x in zip(arrays.names, arrays.present, strict=True)
        ]


def random_leaf(name: str, like: Any, k: int, bits: int) -> Operand:
    """Describes one of a weight's `WEIGHT_NAMES`, which together bring its products near one."""
    size = k**-0.5 / (_CODE_DEVIATION if bits == 4 else INTEGER_DEVIATION)
    operand = Operand(like.shape, like.dtype)
    if name == "values" and bits == 4:
        # An odd multiplier spreads the drawn bits over all eight codes.
        return operand._replace(deviation=0x9E3779B, indexes=2**31 - 1)
    if name == "values":
        return operand._replace(deviation=INTEGER_DEVIATION)
    if like.dtype not in (I8, U8):
        return operand._replace(deviation=size / 5, mean=size)
    # e4m3 cannot hold so small a scale, so it gets bytes near one, and a row scale does the rest.
    middle = (
        7 if name == "zero_point" else 0x38 if like.dtype == I8 else 127 + round(math.log2(size))
    )
    return operand._replace(indexes=3, derive=lambda noise, *_: noise + (middle - 1))
