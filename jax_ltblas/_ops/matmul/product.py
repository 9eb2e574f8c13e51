"""The description of a product that the primitive carries."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.jax_internals import CanonicalPrecision

Activation = Literal["relu", "gelu"]

# An array's axes, named as in einsum. Unlike dimension numbers, labels also say in which order the
# result is stored, so no rule has to transpose anything.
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
        """These terms with `arrays` in place of their labels."""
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
    # Whether the activation's input is a second result.
    keeps_preactivation: bool = False
    # Whether XLA gets the operands the other way round, which breaks its ties between shardings.
    rhs_first: bool = False
    # Whether a handler should be cuBLAS's gemv, if the product has one row or one column.
    prefers_gemv: bool = False

    def replace(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, **changes)

    def without_epilogue(self) -> "Product":
        """The bare product, wide enough that scaling it afterwards cannot overflow too early."""
        dtype = scale_dtype(self.dtype) if self.terms.is_scaled else self.dtype
        return self.replace(dtype=dtype, terms=Terms(), activation=None, keeps_preactivation=False)

    def with_inner_labels(self, outer: Collection[int]) -> "Product":
        """With each of these labels followed by a new one, as when its axis is split in two."""
        offset = 1 + max(self.lhs + self.rhs)

        def split(labels: Any) -> Any:
            if not isinstance(labels, tuple):
                return labels
            return sum(((x, x + offset) if x in outer else (x,) for x in labels), ())

        arrays = {name: split(getattr(self, name)) for name in ("lhs", "rhs", "out")}
        return self.replace(**arrays, terms=Terms(*map(split, self.terms)))

    def sharding_along(self, labels: Labels) -> NamedSharding | None:
        """The explicit sharding, if any, of an array with some of the result's labels."""
        if (sharding := self.out_sharding) is None:
            return None
        axes = tuple(sharding.spec.partitions[axis] for axis in positions(labels, self.out))
        return sharding.update(spec=sharding.spec.update(partitions=axes))

    @property
    def has_default_precision(self) -> bool:
        """The FP8 presets ask for no more than it."""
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
