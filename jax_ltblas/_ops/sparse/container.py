"""`Sparse`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.tree_util import GetAttrKey

from jax_ltblas._arrays.arguments import check_scale_type
from jax_ltblas._arrays.blocks import Shape
from jax_ltblas._arrays.frozen import HOW_TO_FREEZE
from jax_ltblas._arrays.quantized import Quantized
from jax_ltblas._core.auto_axes import with_auto_axes
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._core.operands import as_operand, dispatch
from jax_ltblas._core.options import Options, resolve_options
from jax_ltblas._ops.sparse import portable
from jax_ltblas._ops.sparse.primitive import decompress
from jax_ltblas._ops.sparse.stamp import REMEDY
from jax_ltblas._ops.sparse.storage import Storage
from jax_ltblas._primitive.derivatives import with_jvp


@jax.tree_util.register_pytree_with_keys_class
class Sparse:
    """2:4 sparse weights `[*stack, K, N]`, as a pytree. `sparsify` makes one.

    It is either portable or in cuSPARSELt's format, as its `repr` says.
    """

    __module__ = "jax_ltblas"
    __slots__ = ("_leaves", "_storage")

    _leaves: tuple[Any, ...]
    _storage: Storage

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("make a Sparse with lt.sparsify(w)")

    @property
    def shape(self) -> Shape:
        return *self._leaves[0].shape[:-2], self._storage.depth, self._storage.columns

    @property
    def dtype(self) -> np.dtype:
        """Of the values, so 8 bits if the weight was `Quantized`."""
        return self._storage.dtype

    def todense(self) -> jax.Array | Quantized:
        """The weight that `sparsify` was given, exactly, if that was finite.

        cuSPARSELt cannot decompress, so its format takes a product with the identity.
        """
        # That product is not worth a search, nor an entry in a table.
        return self._dense(resolve_options(None)._replace(on_miss="heuristic"))

    def __repr__(self) -> str:
        storage = self._storage
        try:
            shape = ",".join(map(str, self.shape))
        except AttributeError:
            # JAX puts other things than arrays in a pytree.
            shape = f"...,{storage.depth},{storage.columns}"
        block = f", block={storage.block}" if storage.block else ""
        form = storage.compression.stamp if storage.compression else "portable"
        return f"Sparse({self.dtype}[{shape}]{block}, {form})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unpickled, (self._storage.as_bytes(), self._leaves)

    @classmethod
    def _unpickled(cls, storage: bytes, leaves: Any) -> "Sparse":
        """Pickles name it."""
        return cls.tree_unflatten(Storage.from_bytes(storage), leaves)

    def tree_flatten_with_keys(self) -> tuple[Any, Storage]:
        keys = map(GetAttrKey, self._storage.leaf_names)
        return tuple(zip(keys, self._leaves, strict=True)), self._storage

    @classmethod
    def tree_unflatten(cls, storage: Storage, leaves: Any) -> "Sparse":
        made = object.__new__(cls)
        made._storage, made._leaves = storage, tuple(leaves)
        return made

    def _dense(self, options: Options) -> jax.Array | Quantized:
        return dispatch(_dense, self._storage, options, *self._checked_leaves())

    def _checked_leaves(self) -> list[jax.Array]:
        """Transformations and checkpoints replace leaves unchecked."""
        storage, stack = self._storage, self.shape[:-2]
        leaves = [as_operand("Sparse", "a leaf", leaf) for leaf in self._leaves]
        shapes = [leaf.shape for leaf in leaves]
        wanted = [stack + shape for shape in storage.leaf_shapes]
        if storage.block:
            check_scale_type("Sparse", leaves[-1])
        dtypes = [np.uint8] if storage.compression else [self.dtype, np.uint8]
        if shapes == wanted and [leaf.dtype for leaf in leaves[: len(dtypes)]] == dtypes:
            return leaves
        found = ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
        raise ValueError(
            f"the leaves {found} do not fit {self!r}, whose leaves have the shapes {wanted}. They "
            "have been converted or cut, or restored from a checkpoint in another format. Map and "
            f"shard a Sparse over its leading axes only. {REMEDY}"
        )


def held_constant(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Raises under differentiation, where packing into bytes would give a silent zero."""
    return with_jvp(lambda *x: x, _refuse_jvp, arrays)


def _refuse_jvp(*_: Any) -> NoReturn:
    raise TypeError(
        "a Sparse has no derivative, and nor has sparsify. To train a 2:4 weight, keep it dense "
        f"and multiply by lt.prune(w). {HOW_TO_FREEZE}"
    )


def stack_sharding(leaf: jax.Array) -> Any:
    """Under explicit axes, that of an array with the same stack and whole matrices."""
    sharding = explicit_sharding(jax.typeof(leaf))
    return sharding and sharding.update(spec=jax.P(*sharding.spec.partitions[:-2]))


def _dense(storage: Storage, options: Options, *leaves: jax.Array) -> jax.Array | Quantized:
    def values_of(first: jax.Array, second: jax.Array) -> jax.Array:
        if storage.compression:
            return decompress(first, storage, options).astype(storage.dtype)
        return portable.decode(first, second, storage.depth)

    first, second, *scale = held_constant(leaves)
    values = with_auto_axes(values_of, stack_sharding(first), first, second)
    return (
        Quantized(values, scale[0], storage.block, contracting_axis=-2) if storage.block else values
    )


jax.export.register_pytree_node_serialization(
    Sparse,
    serialized_name="jax_ltblas.Sparse",
    serialize_auxdata=Storage.as_bytes,
    deserialize_auxdata=Storage.from_bytes,
)
