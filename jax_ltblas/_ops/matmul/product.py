"""The description of a product that the primitive carries, and the meaning of its epilogue."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.jax_internals import CanonicalPrecision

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
