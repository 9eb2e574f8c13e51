"""The description of a product that the primitive carries, and its reference."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from jax_ltblas._core.dtypes import BF16, F16, F32, I8, I32, is_fp8, is_real_float, scale_dtype
from jax_ltblas._core.jax_internals import CanonicalPrecision
from jax_ltblas._ops.matmul.cublaslt import VAST_ROW_BYTES
from jax_ltblas._runtime.gpu import xla_checks_its_kernels

Activation = Literal["relu", "gelu", "silu"]

# Labels name an array's axes, as in einsum. Unlike dimension numbers, they also say in which order
# the result is stored, so no rule has to transpose anything.
Labels = tuple[int, ...]
DimensionNumbers = tuple[tuple[Labels, Labels], tuple[Labels, Labels]]


_Preset = lax.DotAlgorithmPreset
# With these, tensor cores may keep a whole sum of FP8 products in their short accumulator.
FAST_FP8_PRESETS = _Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM, _Preset.ANY_F8_ANY_F8_ANY_FAST_ACCUM
FP8_PRESETS = _Preset.ANY_F8_ANY_F8_F32, _Preset.ANY_F8_ANY_F8_ANY, *FAST_FP8_PRESETS
DEFAULT, HIGHEST = (lax.Precision.DEFAULT,) * 2, (lax.Precision.HIGHEST,) * 2

_DEFAULT_PRESET = lax.DotAlgorithmPreset.DEFAULT
_INT8_INSTRUCTION_DEPTH = 32
# Sums of this many int8 products stay below 2**24, so f32 holds them exactly.
_EXACT_F32_DEPTH = 512
# An operand that is cut into its two digits in this base allows sums this many times as long.
_DIGIT_BASE = 16
# Up to this many multiplications, a launch takes the time, so f32 costs next to nothing.
_TINY_MULTIPLICATIONS = 2**24


def among(labels: Iterable[int], others: Sequence[int]) -> Labels:
    return tuple(label for label in labels if label in others)


def without(labels: Iterable[int], others: Sequence[int]) -> Labels:
    return tuple(label for label in labels if label not in others)


def positions(labels: Iterable[int], within: Labels) -> tuple[int, ...]:
    return tuple(map(within.index, labels))


class Terms(NamedTuple):
    """The rest of `alpha * product + beta * addend + bias`, in the order of the operands.

    A term is None if absent (for a scale, one), a Python number if constant, or else an array. In
    a `Product`, the labels of an array, some of the result's in their order, stand in its place.
    """

    alpha: Any = None
    addend: Any = None
    beta: Any = None
    bias: Any = None

    def filled(self, arrays: Sequence[Any]) -> "Terms":
        """Gives these terms with `arrays` in place of their labels."""
        supply = iter(arrays)
        return Terms(*(next(supply) if isinstance(term, tuple) else term for term in self))

    @property
    def array_labels(self) -> list[Labels]:
        return [term for term in self if isinstance(term, tuple)]

    @property
    def is_scaled(self) -> bool:
        return self.alpha is not None or self.beta is not None


@dataclasses.dataclass(frozen=True)
class Product:
    """`activation(alpha * einsum(lhs, rhs -> out) + beta * addend + bias)`.

    Each label is on exactly two of `lhs`, `rhs` and `out`, or on all three.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    dtype: np.dtype
    precision: CanonicalPrecision
    out_sharding: NamedSharding | None = None
    terms: Terms = dataclasses.field(default_factory=Terms)
    activation: Activation | None = None
    # If this is true, the activation's input is a second result.
    keeps_preactivation: bool = False
    # If this is true, XLA gets the operands swapped, which breaks its ties between shardings.
    rhs_first: bool = False
    # This asks for cuBLAS's gemv as the handler, if the product has one row or one column.
    prefers_gemv: bool = False
    # If this is true, one block of a kernel sums all of K, from first to last.
    keeps_order: bool = False
    # `explain` adds this, which says why the product is not a part of a fused operation.
    remark: str = ""

    def replace(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, **changes)

    def without_epilogue(self) -> "Product":
        """Gives the unfused product, wide enough that it cannot overflow before it is scaled."""
        dtype = scale_dtype(self.dtype) if self.terms.is_scaled else self.dtype
        return self.replace(dtype=dtype, terms=Terms(), activation=None, keeps_preactivation=False)

    def with_inner_labels(self, outer: Collection[int]) -> "Product":
        """Follows each of the `outer` labels by a new one, as when its axis is split in two."""
        offset = 1 + max(self.lhs + self.rhs)

        def split(labels: Any) -> Any:
            if not isinstance(labels, tuple):
                return labels
            return sum(((x, x + offset) if x in outer else (x,) for x in labels), ())

        arrays = {name: split(getattr(self, name)) for name in ("lhs", "rhs", "out")}
        return self.replace(**arrays, terms=Terms(*map(split, self.terms)))

    def sharding_along(self, labels: Labels) -> NamedSharding | None:
        """Gives the explicit sharding, if any, of an array with some of the result's labels."""
        if (sharding := self.out_sharding) is None:
            return None
        axes = tuple(sharding.spec.partitions[axis] for axis in positions(labels, self.out))
        return sharding.update(spec=sharding.spec.update(partitions=axes))

    @property
    def has_default_precision(self) -> bool:
        """Says whether the precision is the default, or an FP8 preset, which asks for no more."""
        return self.precision in (DEFAULT, _Preset.DEFAULT, *FP8_PRESETS)

    @property
    def allows_fast_sums(self) -> bool:
        return self.precision in FAST_FP8_PRESETS

    @property
    def epilogue_steps(self) -> list[str]:
        present = [name for name, term in self.terms._asdict().items() if term is not None]
        return [*present, self.activation] if self.activation else present

    @property
    def batch(self) -> Labels:
        return among(among(self.lhs, self.rhs), self.out)

    @property
    def contracted(self) -> Labels:
        return without(self.lhs, self.out)

    @property
    def dimension_numbers(self) -> DimensionNumbers:
        contracted, batch = (
            (positions(labels, self.lhs), positions(labels, self.rhs))
            for labels in (self.contracted, self.batch)
        )
        return contracted, batch

    @property
    def lhs_free(self) -> Labels:
        return without(self.lhs, self.rhs)

    @property
    def rhs_free(self) -> Labels:
        return without(self.rhs, self.lhs)


def _gelu(x: jax.Array) -> jax.Array:
    # In 16 bits, 1 + tanh would cancel to noise for negative x.
    return jax.nn.gelu(x.astype(scale_dtype(x.dtype))).astype(x.dtype)


def _silu(x: jax.Array) -> jax.Array:
    return jax.nn.silu(x.astype(scale_dtype(x.dtype))).astype(x.dtype)


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "silu": _silu,
}


def slope_needs_input(activation: Activation | None) -> bool:
    """ReLU's slope shows in its output."""
    return activation not in (None, "relu")


def spread(term: Any, labels: Labels | complex, product: Product, like: Any) -> jax.Array:
    """Broadcasts a term, constant or not, to the shape of `like`, and casts it to its type."""
    if isinstance(labels, tuple):
        axes = positions(labels, product.out)
    else:
        term, axes = np.asarray(term), ()
    sharding = product.out_sharding
    return lax.broadcast_in_dim(term.astype(like.dtype), like.shape, axes, out_sharding=sharding)


@jax.custom_jvp
def scale_addend(beta: jax.Array, addend: jax.Array) -> jax.Array:
    """Gives `beta * addend`. A beta of zero ignores the addend, but keeps its slope."""
    return jnp.where(beta == 0, jnp.zeros_like(addend), beta * addend)


def unless_ignored(beta: jax.Array, addend: jax.Array, x: jax.Array) -> jax.Array:
    """Gives `x`, with zeros where a beta of zero hides an addend that is not finite.

    Derivatives mask no more than this, or their own slope in beta would vanish at zero.
    """
    return jnp.where((beta == 0) & ~jnp.isfinite(addend), jnp.zeros_like(x), x)


@functools.partial(scale_addend.defjvp, symbolic_zeros=True)
def _scale_addend_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (beta, addend), (beta_dot, addend_dot) = primals, tangents
    parts = [] if isinstance(beta_dot, SymbolicZero) else [beta_dot * addend]
    if not isinstance(addend_dot, SymbolicZero):
        parts.append(beta * unless_ignored(beta, addend, addend_dot))
    return beta * unless_ignored(beta, addend, addend), sum(parts[1:], parts[0])


def _addend_term(beta: Any, addend: jax.Array, product: Product, like: Any) -> jax.Array:
    addend = spread(addend, product.terms.addend, product, like)
    if beta is None:
        return addend
    scale = spread(beta, product.terms.beta, product, like)
    return scale_addend(scale, addend) if isinstance(product.terms.beta, tuple) else scale * addend


def apply_epilogue(value: jax.Array, *arrays: jax.Array, product: Product) -> list[jax.Array]:
    """Computes the results from the unfused product and the terms that are arrays."""
    labels, terms = product.terms, product.terms.filled(arrays)
    if terms.alpha is not None:
        value = spread(terms.alpha, labels.alpha, product, value) * value
    if terms.addend is not None:
        value += _addend_term(terms.beta, terms.addend, product, value)
    if terms.bias is not None:
        value += spread(terms.bias, labels.bias, product, value)
    value = value.astype(product.dtype)
    if product.activation is None:
        return [value]
    # Without the checkpoint, a gradient would save up to five arrays of the result's size.
    activated = jax.checkpoint(ACTIVATIONS[product.activation], prevent_cse=False)(value)
    return [activated, value] if product.keeps_preactivation else [activated]


def reference_product(
    lhs: jax.Array, rhs: jax.Array, *terms: jax.Array, product: Product, devices: int = 1
) -> list[jax.Array]:
    """XLA may split the product among up to this many `devices`."""
    unfused = product.without_epilogue()
    if unfused.precision in FP8_PRESETS:
        # XLA's default is its fast sum. It refuses these presets on a CPU, and on wider operands.
        unfused = unfused.replace(precision=DEFAULT)
    if _needs_long_sums(lhs, rhs, unfused) and not product.allows_fast_sums:
        sums = long_fp8_sums(lhs, rhs, unfused).astype(unfused.dtype)
    elif lhs.dtype == rhs.dtype == product.dtype == BF16 and unfused.dtype == F32:
        sums = bf16_sums_in_f32(lhs, rhs, unfused)
    elif _risks_faulty_int8_kernel(lhs, rhs, unfused, devices):
        sums = _widened_int8_sums(lhs, rhs, unfused)
    else:
        sums = _contract(lhs, rhs, unfused)
    return apply_epilogue(sums, *terms, product=product)


def _needs_long_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> bool:
    """Says whether FP8 sums need care. A preset other than the default names its own types."""
    is_open = isinstance(product.precision, tuple) or product.precision == _DEFAULT_PRESET
    is_narrow = is_real_float(product.dtype) and product.dtype.itemsize <= F32.itemsize
    return is_fp8(lhs.dtype) and is_fp8(rhs.dtype) and is_open and is_narrow


def long_fp8_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Sums FP8 products in f32, through bf16, which holds any 8-bit value.

    XLA's own FP8 kernels keep a whole sum in the tensor cores' short accumulator, and so does the
    library call that it makes at the default precision.
    """
    return bf16_sums_in_f32(lhs, rhs, product.replace(dtype=F32, precision=HIGHEST))


@functools.partial(jax.jit, static_argnums=2, inline=True)
def bf16_sums_in_f32(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Multiplies in bf16 into f32. A CPU multiplies in f32, as XLA lacks some layouts there."""

    def through(dtype: np.dtype) -> Callable[..., jax.Array]:
        return lambda a, b: _contract(a.astype(dtype), b.astype(dtype), product)

    return lax.platform_dependent(lhs, rhs, cpu=through(F32), default=through(BF16))


def _depth(lhs: jax.Array, product: Product) -> Any:
    return math.prod(lhs.shape[axis] for axis in positions(product.contracted, product.lhs))


def _risks_faulty_int8_kernel(
    lhs: jax.Array, rhs: jax.Array, product: Product, devices: int
) -> bool:
    """Spots the int8 products for which an XLA kernel can give twice the result on an H100.

    XLA's autotuner rejects that kernel unless a device's share of the product is small.
    """
    if not (lhs.dtype == rhs.dtype == I8 and jnp.issubdtype(product.dtype, jnp.signedinteger)):
        return False
    if not xla_checks_its_kernels():
        return True
    if product.out_sharding is not None:
        mesh = product.out_sharding.mesh
        devices = max(devices, math.prod(mesh.shape[axis] for axis in mesh.explicit_axes))
    if not isinstance(k := _depth(lhs, product), int) or k > _EXACT_F32_DEPTH * devices:
        return False
    columns = (rhs.shape[axis] for axis in positions(product.rhs_free, product.rhs))
    multiplications = math.prod((*lhs.shape, *columns))
    is_tiny = (
        isinstance(multiplications, int) and multiplications <= _TINY_MULTIPLICATIONS * devices
    )
    return is_tiny or k < _INT8_INSTRUCTION_DEPTH * devices


def _widened_int8_sums(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    """Sums exactly with no int8 product. It cuts values, not axes, so any sharding holds."""
    k = _depth(lhs, product)
    if not isinstance(k, int) or k > _EXACT_F32_DEPTH * _DIGIT_BASE**2:
        # The barrier keeps XLA from folding the conversions into the product.
        lhs, rhs = lax.optimization_barrier((lhs.astype(I32), rhs.astype(I32)))
        return _contract(lhs, rhs, product.replace(dtype=I32)).astype(product.dtype)

    def parts(x: jax.Array, whole_depth: int) -> list[jax.Array]:
        if k <= whole_depth:
            return [x]
        x, half = x.astype(I32), _DIGIT_BASE // 2
        low = (x + half & _DIGIT_BASE - 1) - half
        return [x - low, low]

    pairs = itertools.product(
        parts(lhs, _EXACT_F32_DEPTH), parts(rhs, _EXACT_F32_DEPTH * _DIGIT_BASE)
    )
    first, *rest = (
        _contract(a.astype(F32), b.astype(F32), product.replace(dtype=F32)).astype(I32)
        for a, b in pairs
    )
    return sum(rest, first).astype(product.dtype)


def _axis_of_vast_rows(lhs: jax.Array, rhs: jax.Array, product: Product) -> int | None:
    """Gives the label to halve if a row has 2 GiB.

    XLA can pick an algorithm of cuBLAS that misaddresses such rows, and loses the GPU's context.
    """
    sizes = dict(zip(product.lhs + product.rhs, lhs.shape + rhs.shape, strict=True))
    if not all(isinstance(size, int) for size in sizes.values()):
        return None
    arrays = (product.lhs, lhs.dtype), (product.rhs, rhs.dtype), (product.out, product.dtype)
    groups = product.contracted, product.lhs_free, product.rhs_free
    for (labels, dtype), row in itertools.product(arrays, groups):
        length = math.prod(sizes[label] for label in row)
        has_several = math.prod(sizes[label] for label in labels) > length > 0
        if has_several and labels[-1] in row and length * dtype.itemsize >= VAST_ROW_BYTES:
            return max(row, key=sizes.__getitem__)
    return None


def _in_halves(lhs: jax.Array, rhs: jax.Array, product: Product, label: int) -> jax.Array:
    def halves(x: jax.Array, labels: Labels) -> Sequence[jax.Array]:
        return jnp.array_split(x, 2, labels.index(label)) if label in labels else (x, x)

    pairs = zip(halves(lhs, product.lhs), halves(rhs, product.rhs), strict=True)
    if label in product.out:
        return jnp.concatenate([_contract(*x, product) for x in pairs], product.out.index(label))
    partial = product.replace(dtype=F32) if product.dtype in (F16, BF16) else product
    first, second = (_contract(*pair, partial) for pair in pairs)
    return (first + second).astype(product.dtype)


def _contract(lhs: jax.Array, rhs: jax.Array, product: Product) -> jax.Array:
    if (label := _axis_of_vast_rows(lhs, rhs, product)) is not None:
        return _in_halves(lhs, rhs, product, label)
    if product.rhs_first:
        swapped = product.replace(lhs=product.rhs, rhs=product.lhs, rhs_first=False)
        return _contract(rhs, lhs, swapped)
    natural_order = product.batch + product.lhs_free + product.rhs_free
    result = lax.dot_general(
        lhs,
        rhs,
        product.dimension_numbers,
        precision=product.precision,
        preferred_element_type=product.dtype,
        out_sharding=product.sharding_along(natural_order),
    )
    return lax.transpose(result, positions(product.out, natural_order))
