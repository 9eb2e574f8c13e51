"""`Quantized`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jax_ltblas._arrays.blocks import Shape
from jax_ltblas._arrays.checks import (
    as_block,
    as_zero_point,
    check_scale_type,
    check_type,
    stores_transposed,
    with_every_axis,
)
from jax_ltblas._arrays.codes import SCALE_BYTES, Block, Coded, codes_of, pack, values_of
from jax_ltblas._arrays.storage import EXTRAS, Storage
from jax_ltblas._core.dtypes import BF16, E4M3, E8M0, F16, F32, FOUR_BITS, I8, I32, U8, U32
from jax_ltblas._core.jax_internals import explicit_sharding
from jax_ltblas._core.operands import as_operand, dispatch, with_auto_axes
from jax_ltblas._op.derivatives import Jvp, with_jvp

# Beside 4-bit values, a scale of one of these types stays as it is.
_NARROW_SCALES = F16, BF16, E4M3, E8M0

# Flax's layers read a weight as `weight[...]`, so that is where one that was not converted fails.
HOW_TO_ADOPT = "If a Flax layer holds it, call lt.nnx.convert on the model first."

# Training must stay away from a quantised weight that it was not asked to learn, so its derivative
# raises. A zero gradient would not do, as weight decay would still change the weight.

HOW_TO_FREEZE = (
    "Leave it out of what is differentiated and optimised. In Equinox, split it off with "
    "eqx.partition(model, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, lt.Quantized | "
    "lt.Sparse)). In Flax NNX, hold it in a plain nnx.Variable."
)


def guarded_scale(values: jax.Array, scale: jax.Array, learns_scale: bool) -> jax.Array:
    """Gives the scale, guarded so that differentiating a frozen part raises."""
    if not any(isinstance(x, jax.core.Tracer) for x in (values, scale)):
        return scale
    return with_jvp(_scale_alone, _jvp, [values, scale], learns_scale=learns_scale)[0]


def _scale_alone(values: jax.Array, scale: jax.Array, *, learns_scale: bool) -> list[jax.Array]:
    return [scale]


def _jvp(primals: Sequence[jax.Array], dots: Sequence[Any], *, learns_scale: bool) -> Jvp:
    if dots[0] is None and learns_scale:
        return [guarded_scale(primals[0], primals[1], learns_scale)], dots[1:]
    if dots[0] is None:
        raise TypeError(
            "a Quantized is frozen, and training would wreck its scales. "
            f"{HOW_TO_FREEZE} To learn the scales, hold them as an array of their own, and make "
            "lt.Quantized(values, scale, block) where you multiply by it. "
            "They need 16 bits or more."
        )
    raise TypeError(
        f"a Quantized is frozen, and its {primals[0].dtype} values have no derivative: in 8 bits, "
        f"one would overflow or vanish. {HOW_TO_FREEZE} To train in 8 bits, keep the weight dense "
        "and use lt.quantized_dot_general."
    )


@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """Matrices of 4- or 8-bit values, as a pytree. It means `(values - zero_point) * scale`.

    Args:
        values: int8, `float8_e4m3fn`, `float8_e5m2`, int4, uint4 or `float4_e2m1fn`, of shape
            `[*batch, rows, columns]`. A vector is one row. 4-bit values are stored packed.
        scale: floats, of shape `[*batch, ceil(rows / block[0]), ceil(columns / block[1])]`. A
            dimension whose extent is `None` may be left out.
        block: how many rows and columns share a scale; `None` is the whole axis.
        contracting_axis: -2 for `w[K, N]`, -1 for `x[M, K]` or `w[N, K]`. The matrices are stored
            contiguous along it, which is how products read them. The meaning stays the same. For
            4-bit values in blocks of one column, the default is -2.
        zero_point: for integer values, integers that int8 holds: one, or in the shape of `scale`.
    """

    __module__ = "jax_ltblas"
    __slots__ = ("_learns_scale", "_leaves", "_storage")

    _leaves: tuple[Any, ...]
    _storage: Storage
    # This is true only if the user has just given the scale, and no transformation has mapped it.
    _learns_scale: bool

    # The module that defines `matmul` sets these two.
    __matmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    __rmatmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    # NumPy then leaves `x @ q` to this class.
    __array_ufunc__ = None
    # Python would otherwise index until an error, which JAX's clamped indices never give.
    __iter__ = None

    def __init__(
        self,
        values: ArrayLike,
        scale: ArrayLike,
        block: Block = (None, None),
        *,
        contracting_axis: int | None = None,
        zero_point: ArrayLike | None = None,
    ) -> None:
        values = as_operand("Quantized", "values", values)
        shape, dtype = values.shape, values.dtype
        check_type("Quantized", "values", dtype)
        block = as_block("Quantized", block)
        transposed = stores_transposed("Quantized", contracting_axis, shape, dtype, block)
        scale = as_operand("Quantized", "scale", float(scale) if type(scale) is int else scale)
        check_scale_type("Quantized", scale)
        is_kept = dtype in FOUR_BITS and scale.dtype in _NARROW_SCALES
        scale = with_every_axis("scale", scale if is_kept else scale.astype(F32), shape, block)
        if zero_point is not None:
            zero_point = as_operand("Quantized", "zero_point", zero_point)
            zero_point = with_every_axis("zero_point", zero_point, shape, block)
            zero_point, scale = as_zero_point(zero_point, dtype, scale)
        self._learns_scale = scale.dtype.itemsize > 1
        if dtype in FOUR_BITS:
            scale = guarded_scale(values, scale, self._learns_scale)
            values = dispatch(codes_of, values)
        made = from_codes(values, dtype, scale, block, transposed, zero_point=zero_point)
        self._storage, self._leaves = made._storage, made._leaves

    @property
    def values(self) -> jax.Array:
        """The values, unpacked and in logical order."""
        if not self._storage.is_plain:
            return self._part(_values)
        guarded_scale(self._leaves[0], self._leaves[1], self._learns_scale)
        return self._logical(self._leaves[0])

    @property
    def scale(self) -> jax.Array:
        """The f32 scales in logical order, with an axis for the rows and one for the columns."""
        if not self._storage.is_plain:
            return self._by_blocks(self._part(Coded.whole_scale))
        scale = guarded_scale(self._leaves[0], self._leaves[1], self._learns_scale)
        return self._by_blocks(self._logical(scale))

    @property
    def zero_point(self) -> jax.Array | None:
        """The int8 zero points in the shape of `scale`, if there are any."""
        has_any = "zero_point" in self._storage.extras
        return self._by_blocks(self._part(_zero_point)) if has_any else None

    @property
    def block(self) -> Block:
        """This is `(1, 1)` for a weight in act-order, whose groups are scattered."""
        is_scattered = "order" in self._storage.extras
        return (1, 1) if is_scattered else self._storage.logical_block(self.ndim)

    @property
    def shape(self) -> Shape:
        shape = self._stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._is_transposed else shape

    @property
    def ndim(self) -> int:
        return len(self._stored_shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        return self._storage.dtype

    @property
    def sharding(self) -> "Quantized":
        """The same tree with each leaf's sharding, as `jax.device_put` takes it."""
        # Flax NNX takes whatever has a shape and a dtype but no sharding for a lone array.
        return jax.tree.map(lambda leaf: getattr(leaf, "sharding", None), self)

    @property
    def mT(self) -> "Quantized":
        """The same array with its last two axes swapped. The values are not copied."""
        if self.ndim < 2:
            raise ValueError(f"Quantized.mT needs at least two axes, but the shape is {self.shape}")
        old, (*rest, scale) = self._storage, self._leaves
        rows, columns = old.logical_block(self.ndim)
        new = old._replace(block=(columns, rows), transposed=not old.transposed, is_row=False)
        if not old.is_plain:
            scale = _viewed(lambda x: _marked(_unmarked(x, old.marks[-1]), new.marks[-1]), scale)
        swapped = self.tree_unflatten(new, (*rest, scale))
        swapped._learns_scale = self._learns_scale
        return swapped

    @property
    def T(self) -> "Quantized":
        if self.ndim > 2:
            raise ValueError(
                f"Quantized.T cannot reverse the axes of shape {self.shape}. To swap the last two, "
                "use .mT"
            )
        return self.mT if self.ndim == 2 else self

    def dequantize(self) -> jax.Array:
        """Gives `(values - zero_point) * scale`, in f32."""
        return _read(_dense, self._as_operand("dequantize", "the Quantized"))

    def __getitem__(self, index: Any) -> Any:
        """Indexes the first axis: a matrix gives its rows in f32, and a stack a `Quantized`."""
        if isinstance(index, tuple | list) or index is None or index is ... or self.ndim < 2:
            advice = f". {HOW_TO_ADOPT}" if index is ... else ""
            raise IndexError(
                f"{self!r} takes one index, for its rows or its stack: an integer, a slice or an "
                f"array of integers. For any other, index .dequantize(){advice}"
            )
        whole = self._as_operand("indexing", "the Quantized")
        if self.ndim > 2:
            return jax.tree.map(lambda leaf: leaf[index], whole)
        if isinstance(index, slice) or jnp.result_type(index) == np.bool_:
            index = jnp.arange(self.shape[0])[index]
        return _rows(whole, as_operand("indexing", "the index", index))

    def __repr__(self) -> str:
        try:
            shape = ",".join(map(str, self.shape))
        except (AttributeError, TypeError, ValueError):
            # JAX puts other things than arrays in a pytree.
            return f"Quantized({', '.join(map(repr, self._leaves))}, block={self._storage.block})"
        block = self._storage.logical_block(self.ndim)
        extras = "".join(f", with {name}" for name in self._storage.extras if name in EXTRAS)
        return f"Quantized({self.dtype}[{shape}], block={block}{extras})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (tuple(self._storage), self._leaves)

    def tree_flatten_with_keys(self) -> tuple[Any, Storage]:
        keys = map(GetAttrKey, self._storage.leaf_names)
        return tuple(zip(keys, self._leaves, strict=True)), self._storage

    @classmethod
    def tree_unflatten(cls, storage: Any, leaves: Any) -> "Quantized":
        made = object.__new__(cls)
        made._storage, made._leaves, made._learns_scale = Storage(*storage), tuple(leaves), False
        return made

    @property
    def _stored_shape(self) -> Shape:
        return self._storage.stored_shape(self._leaves[0].shape)

    @property
    def _is_transposed(self) -> bool:
        if self._storage.transposed and self.ndim < 2:
            raise ValueError(
                "a Quantized that is stored transposed has lost one of its last two axes. "
                "vmap and scan see the storage, so map over leading axes only"
            )
        return self._storage.transposed

    def _logical(self, leaf: Any) -> Any:
        return _viewed(lambda x: x.mT, leaf) if self._is_transposed else leaf

    def _by_blocks(self, term: Any) -> Any:
        return term if self.ndim > 1 else _viewed(jnp.atleast_2d, term)

    def _part(self, read: Callable[[Coded], jax.Array]) -> Any:
        if isinstance(self._leaves[0], jax.ShapeDtypeStruct):
            return _read.eval_shape(read, self)
        return _read(read, self._as_operand("Quantized", "the Quantized"))

    def _as_operand(self, operation: str, name: str) -> "Quantized":
        """Converts leaves that a checkpoint left as NumPy's, and guards them against training."""
        values, *rest = (as_operand(operation, f"a leaf of {name}", x) for x in self._leaves)
        guarded = [guarded_scale(values, leaf, self._learns_scale) for leaf in rest]
        return self.tree_unflatten(self._storage, (values, *guarded))

    def _stand_in(self, dtype: np.dtype) -> Any:
        """Gives the abstract value of a dense array in stored order, with the values' sharding."""
        aval, shape = jax.typeof(self._leaves[0]), self._stored_shape
        spec = aval.sharding.spec.update(partitions=aval.sharding.spec.partitions[: len(shape)])
        return aval.update(shape=shape, dtype=dtype, sharding=aval.sharding.update(spec=spec))

    def _coded(self) -> Coded:
        """Gives the stored arrays, and checks them, as transformations replace leaves unchecked."""
        storage, shapes = self._storage, [leaf.shape for leaf in self._leaves]
        _check_leaf_types(storage, self._leaves)
        if "order" in storage.extras and self._stored_shape[-1] != storage.fixed_length:
            raise ValueError(
                "Quantized: a weight in act-order has been cut or joined along K, as by shard_map. "
                "Its groups are scattered over all of K, so split it along N"
            )
        if not self.shape or not storage.fits(shapes):
            raise ValueError(
                f"Quantized: the stored scale, of shape {shapes[-1]}, does not fit stored values "
                f"of shape {shapes[0]} with block {self.block}. Its leaves have been replaced, "
                "cut or joined, as by a shard_map that does not keep blocks whole. If they are "
                "right, make it again with lt.Quantized(q.values, q.scale, q.block, "
                "zero_point=q.zero_point)"
            )
        values, *extras, scale = map(_unmarked, self._leaves, storage.marks)
        coding = storage.coding(self.ndim)
        if not coding.is_packed:
            coding = coding._replace(dtype=values.dtype)
        pairs = zip(storage.extras, extras, strict=True)
        return Coded(values, scale, coding, **{name: x for name, x in pairs if name in EXTRAS})


def from_codes(
    values: jax.Array,
    dtype: np.dtype,
    scale: jax.Array,
    block: Block,
    transposed: bool,
    **extras: jax.Array | None,
) -> Quantized:
    """Stores checked arrays of one rank, which are in logical order.

    `values` are 8-bit values, or the bits of 4-bit ones as integers. `extras` are as in `Coded`.
    """
    given = {name: each for name in EXTRAS if (each := extras.get(name)) is not None}
    storage = Storage.of(values.shape, dtype, block, transposed, scale.dtype.name, tuple(given))
    if storage.is_plain:
        return Quantized.tree_unflatten(
            storage, [x.mT if transposed else x for x in (values, scale)]
        )
    return dispatch(_stored, storage, values, *given.values(), scale)


def _stored(storage: Storage, *arrays: jax.Array) -> Quantized:
    values, *extras, scale = (x.mT if storage.transposed else x for x in arrays)
    if storage.dtype in FOUR_BITS:
        values = with_auto_axes(pack, explicit_sharding(jax.typeof(values)), values)
    if scale.dtype in SCALE_BYTES:
        scale = lax.bitcast_convert_type(scale, SCALE_BYTES[scale.dtype])
    if "form" in storage.extras:
        extras.append(
            jnp.zeros((*scale.shape[:-2], *(1 for _ in scale.shape[-2:]), *storage.form), U8)
        )
    return Quantized.tree_unflatten(storage, map(_marked, (values, *extras, scale), storage.marks))


def _marked(leaf: jax.Array, count: int) -> jax.Array:
    return lax.expand_dims(leaf, range(leaf.ndim, leaf.ndim + count)) if count else leaf


def _unmarked(leaf: jax.Array, count: int) -> jax.Array:
    return lax.squeeze(leaf, range(leaf.ndim - count, leaf.ndim)) if count else leaf


def _check_leaf_types(storage: Storage, leaves: Sequence[jax.Array]) -> None:
    wanted = [U32 if storage.dtype in FOUR_BITS else None]
    wanted += [{"zero_point": I8, "order": I32}.get(name) for name in storage.extras]
    wanted.append(SCALE_BYTES.get(np.dtype(storage.scale_name)))
    for name, leaf, dtype in zip(storage.leaf_names, leaves, wanted, strict=True):
        if dtype is not None and leaf.dtype != dtype:
            raise TypeError(f"Quantized: its leaf {name} must be {dtype}, not {leaf.dtype}")
    if wanted[0] is None:
        check_type("Quantized", "values", leaves[0].dtype)
    if wanted[-1] is None:
        check_scale_type("Quantized", leaves[-1])


def _viewed(view: Callable[[Any], Any], leaf: Any) -> Any:
    return jax.eval_shape(view, leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else view(leaf)


def _values(x: Coded) -> jax.Array:
    return values_of(x.codes(), x.coding.dtype) if x.coding.is_packed else x.codes()


def _zero_point(x: Coded) -> jax.Array:
    assert x.zero_point is not None
    return x.by_block(x.zero_point)


def _dense(x: Coded) -> jax.Array:
    return x.blocked().dequantized()


@functools.partial(jax.jit, static_argnums=0)
def _read(read: Callable[[Coded], jax.Array], x: Quantized) -> jax.Array:
    """Under explicit axes, the result is split as the values are, or as the scale is."""
    like = x._stand_in(F32) if read in (_values, _dense) else jax.typeof(x._leaves[-1])
    if (sharding := explicit_sharding(like)) is not None:
        sharding = sharding.update(spec=jax.P(*sharding.spec.partitions[: x.ndim]))
    return x._logical(with_auto_axes(lambda x: read(x._coded()), sharding, x))


@jax.jit
def _rows(x: Quantized, indices: jax.Array) -> jax.Array:
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"the index of a Quantized must hold integers, not {indices.dtype}")

    def looked_up(x: Quantized, indices: jax.Array) -> jax.Array:
        # Indexing a range treats negative and excessive indices as jnp does.
        flat = jnp.arange(x.shape[0])[indices.ravel()]
        rows = x._logical(x._coded().lines(int(x._is_transposed), flat))
        return rows.reshape(*indices.shape, x.shape[1])

    sharding = explicit_sharding(jax.typeof(indices))
    if sharding is None and (own := explicit_sharding(x._stand_in(F32))):
        sharding = own.update(spec=jax.P())
    return with_auto_axes(looked_up, sharding, x, indices)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_ltblas.Quantized",
    serialize_auxdata=Storage.as_bytes,
    deserialize_auxdata=Storage.from_bytes,
)
