"""One device's share of a sharded operation, and the program that computes it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltblas._choice.task import Computation
from jax_ltblas._primitive.operation import (
    Factors,
    Operation,
    Origin,
    PartialSum,
    ShardingRule,
    Site,
)
from jax_ltblas._primitive.resharding import axis_names
from jax_ltblas._primitive.splitting import Split


@dataclasses.dataclass(frozen=True)
class Share:
    operation: Operation
    rule: ShardingRule
    origins: Sequence[Origin]
    # The abstract values of the whole arrays.
    operands: Sequence[Any]
    results: Sequence[Any]
    # Into how many parts each factor is split, if not one.
    parts: Mapping[int, int]

    def of(self, parts: Mapping[int, int]) -> "Share":
        return dataclasses.replace(self, parts={f: n for f, n in parts.items() if n > 1})

    @functools.cached_property
    def sizes(self) -> dict[int, int]:
        """Of the whole, by factor."""
        arrays = zip(
            (*self.rule.operands, *self.rule.results), (*self.operands, *self.results), strict=True
        )
        return {f: n for factors, aval in arrays for f, n in zip(factors, aval.shape, strict=True)}

    @property
    def partial_sum(self) -> PartialSum | None:
        return self.rule.partial_sum if set(self.parts) & set(self.rule.summed) else None

    @functools.cached_property
    def site(self) -> Site:
        count = self._operand_count
        avals = list(map(self._local, self.rule.operands[:count], self.operands))
        return self.operation.locate(avals, self.origins[:count], **self._params)

    @property
    def arrays(self) -> dict[int, Any]:
        """The operands and results that the site touches itself, numbered as the whole's are."""
        factors, avals = (*self.rule.operands, *self.rule.results), (*self.operands, *self.results)
        count = self._operand_count if self.partial_sum else len(avals)
        return dict(enumerate(map(self._local, factors[:count], avals)))

    @property
    def preface(self) -> str:
        return f"one device's share{', before a sum across devices' if self.partial_sum else ''}; "

    def program(self, run: Computation | None, split: Split) -> Computation:
        """With None for `run`, the plain definition."""
        partial_sum, count = self.partial_sum, self._operand_count

        def compute(*operands: jax.Array) -> Sequence[jax.Array]:
            if run is None:
                return self.operation.plain(*operands, **self._params)
            results = zip(run(*self._as_stored(operands)), self.rule.results, strict=False)
            return [x.reshape(self._shape(factors)) for x, factors in results]

        if partial_sum is None:
            return compute

        def compute_and_sum(*operands: jax.Array) -> Sequence[jax.Array]:
            pairs = zip(operands[:count], self.rule.operands, strict=False)
            (part,) = compute(*(self._zero_padding(x, factors, split) for x, factors in pairs))
            return partial_sum.finish(self._sum(part, split), *operands[count:])

        return compute_and_sum

    @property
    def _operand_count(self) -> int:
        return self.partial_sum.operand_count if self.partial_sum else len(self.operands)

    @property
    def _params(self) -> Mapping[str, Any]:
        return (self.partial_sum or self.rule).params

    def _shape(self, factors: Factors) -> tuple[int, ...]:
        return tuple(-(-self.sizes[f] // self.parts.get(f, 1)) for f in factors)

    def _local(self, factors: Factors, aval: Any) -> Any:
        return jax.ShapeDtypeStruct(self._shape(factors), aval.dtype)

    def _as_stored(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """XLA cancels these transposes against the ones that made the operands."""
        stored = list(operands)
        for index in self.site.stored_operands:
            x, order = operands[index], self.origins[index].order
            stored[index] = lax.transpose(
                x, (*(a for a in range(x.ndim) if a not in order), *order)
            )
        return stored

    def _zero_padding(self, x: jax.Array, factors: Factors, split: Split) -> jax.Array:
        """Where a size does not divide, XLA fills the last parts with arbitrary values."""
        for axis, factor in enumerate(factors):
            if factor in self.rule.summed and self.sizes[factor] % self.parts.get(factor, 1):
                start = lax.axis_index(axis_names(split.before_sum[factor])) * x.shape[axis]
                position = start + lax.broadcasted_iota(start.dtype, x.shape, axis)
                x = jnp.where(position < self.sizes[factor], x, jnp.zeros_like(x))
        return x

    def _sum(self, x: jax.Array, split: Split) -> jax.Array:
        pending = [axis for f in self.rule.summed for axis in split.before_sum.get(f, ())]
        for dimension, factor in enumerate(self.rule.results[0]):
            if axes := split.scattered(factor):
                x = lax.psum_scatter(x, axis_names(axes), scatter_dimension=dimension, tiled=True)
                pending = [axis for axis in pending if axis not in axes]
        if not pending:
            return x
        # psum would count booleans.
        return lax.psum(x, axis_names(pending)).astype(x.dtype)
