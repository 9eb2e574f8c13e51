"""`Quantized`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jax_ltblas._arrays.arguments import (
    Block,
    as_block,
    check_scale_type,
    check_type,
    stores_transposed,
)
from jax_ltblas._arrays.blocks import Blocked, Shape, block_counts, simplified
from jax_ltblas._arrays.frozen import guarded_scale
from jax_ltblas._arrays.storage import Storage
from jax_ltblas._core.auto_axes import with_auto_axes
from jax_ltblas._core.dtypes import F32
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._core.operands import as_operand


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """8-bit matrices with f32 scales, as a pytree. It means `values * scale`.

    Args:
        values: int8, `float8_e4m3fn` or `float8_e5m2`, of shape `[*batch, rows, columns]`. A vector
            is one row.
        scale: floats, of shape `[*batch, ceil(rows / block[0]), ceil(columns / block[1])]`. A
            dimension whose extent is `None` may be left out.
        block: how many rows and columns share a scale; `None` is the whole axis.
        contracting_axis: -2 for `w[K, N]`, -1 for `x[M, K]` or `w[N, K]`. The matrices are stored
            contiguous along it, which is how products read them. The meaning stays the same.
    """

    __module__ = "jax_ltblas"
    __slots__ = ("_learns_scale", "_scale", "_storage", "_values")

    _values: Any
    _scale: Any
    _storage: Storage
    # True only where the user has just given the scale, and no transformation has mapped over it.
    _learns_scale: bool

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block: Block = (None, None),
        *,
        contracting_axis: int | None = None,
    ) -> None:
        values = as_operand("Quantized", "values", values)
        check_type("Quantized", "values", values.dtype)
        transposed = stores_transposed("Quantized", contracting_axis, values.shape)
        block = as_block("Quantized", block)
        scale = as_operand("Quantized", "scale", float(scale) if type(scale) is int else scale)
        scale, self._learns_scale = _with_every_axis(scale, values.shape, block), True
        self._values, self._scale = (values.mT, scale.mT) if transposed else (values, scale)
        self._storage = Storage.of(values.shape, values.dtype, block, transposed)

    @property
    def values(self) -> jax.Array:
        """In logical order."""
        guarded_scale(self._values, self._scale, self._learns_scale)
        return self._logical(self._values)

    @property
    def scale(self) -> jax.Array:
        """In logical order, with an axis for the rows and one for the columns."""
        scale = guarded_scale(self._values, self._scale, self._learns_scale)
        return self._logical(scale) if self._rank > 1 else _viewed(jnp.atleast_2d, scale)

    @property
    def block(self) -> Block:
        return self._storage.logical_block(self._rank)

    @property
    def shape(self) -> Shape:
        shape = self._values.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._is_transposed else shape

    @property
    def mT(self) -> "Quantized":
        """With the last two axes swapped. It copies nothing."""
        if self._rank < 2:
            raise ValueError(f"Quantized.mT needs at least two axes, but the shape is {self.shape}")
        rows, columns = self.block
        storage = self._storage._replace(
            block=(columns, rows), transposed=not self._storage.transposed, is_row=False
        )
        swapped = self.tree_unflatten(storage, (self._values, self._scale))
        swapped._learns_scale = self._learns_scale
        return swapped

    def dequantize(self) -> jax.Array:
        """`values * scale`, in f32."""
        return _dequantize(self._as_operand("dequantize", "the Quantized"))

    def __repr__(self) -> str:
        try:
            shape = ",".join(map(str, self.shape))
            return f"Quantized({self._values.dtype}[{shape}], block={self.block})"
        except (AttributeError, ValueError):
            # JAX puts other things than arrays in a pytree.
            return f"Quantized({self._values!r}, {self._scale!r}, block={self._storage.block})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (tuple(self._storage), (self._values, self._scale))

    def tree_flatten_with_keys(self) -> tuple[Any, Storage]:
        keys = map(GetAttrKey, self._storage.leaf_names)
        return tuple(zip(keys, (self._values, self._scale), strict=True)), self._storage

    @classmethod
    def tree_unflatten(cls, storage: Any, leaves: Any) -> "Quantized":
        made = object.__new__(cls)
        made._storage, (made._values, made._scale) = Storage(*storage), leaves
        made._learns_scale = False
        return made

    @property
    def _rank(self) -> int:
        return len(self._values.shape)

    @property
    def _is_transposed(self) -> bool:
        if self._storage.transposed and self._rank < 2:
            raise ValueError(
                "a Quantized that is stored transposed has lost one of its last two axes. "
                "vmap and scan see the storage, so map over leading axes only"
            )
        return self._storage.transposed

    def _logical(self, leaf: Any) -> Any:
        return _viewed(lambda x: x.mT, leaf) if self._is_transposed else leaf

    def _as_operand(self, operation: str, name: str) -> "Quantized":
        """With JAX's arrays, as a checkpoint may have left NumPy's, and held against training."""
        leaves = self._values, self._scale
        values, scale = (as_operand(operation, f"a leaf of {name}", leaf) for leaf in leaves)
        scale = guarded_scale(values, scale, self._learns_scale)
        return self.tree_unflatten(self._storage, (values, scale))

    def _blocked(self) -> Blocked:
        """As it is stored. Transformations replace leaves unchecked, so this checks them."""
        values, scale = self._values, self._scale
        check_type("Quantized", "values", values.dtype)
        check_scale_type("Quantized", scale)
        if not self.shape or not self._storage.fits(values.shape, scale.shape):
            raise ValueError(
                f"Quantized: the stored scale, of shape {scale.shape}, does not fit stored values "
                f"of shape {values.shape} with block {self.block}. Its leaves have been replaced, "
                "cut or joined, as by a shard_map that does not keep blocks whole. If they are "
                "right, make it again with lt.Quantized(q.values, q.scale, q.block)"
            )
        extents = simplified(values.shape, self._storage.extents(self._rank))
        squeezed = [axis for axis, extent in enumerate(extents) if extent is None]
        return Blocked(values, jnp.squeeze(scale, squeezed).astype(F32), extents)


def _viewed(view: Callable[[Any], Any], leaf: Any) -> Any:
    return jax.eval_shape(view, leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else view(leaf)


@jax.jit
def _dequantize(x: Quantized) -> jax.Array:
    sharding = explicit_sharding(jax.typeof(x._values))
    return x._logical(with_auto_axes(lambda x: x._blocked().dequantized(), sharding, x))


def _with_every_axis(scale: jax.Array, shape: Shape, block: Block) -> jax.Array:
    """Gives it the rank of the values."""
    check_scale_type("Quantized", scale)
    batch, matrix = shape[:-2], (1, *shape)[-2:]
    counts = block_counts(matrix, block)
    may_lack = (block[0] is None or len(shape) == 1, block[1] is None)
    choices = ([(n,), ()] if lacks else [(n,)] for n, lacks in zip(counts, may_lack, strict=True))
    full = (*batch, *counts)[-len(shape) :]
    if scale.shape in [batch + rows + columns for rows, columns in itertools.product(*choices)]:
        return scale.astype(F32).reshape(full)
    if scale.ndim == 0 and block == (None, None):
        return jnp.broadcast_to(scale.astype(F32), full)
    raise ValueError(
        f"Quantized: a scale of shape {scale.shape} does not fit values of shape {shape} with "
        f"block {block}, which need a scale of shape {(*batch, *counts)}"
    )


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_ltblas.Quantized",
    serialize_auxdata=Storage.as_bytes,
    deserialize_auxdata=Storage.from_bytes,
)
