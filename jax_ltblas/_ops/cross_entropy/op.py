"""A head's cross-entropy as three `Op`s.

`CROSS_ENTROPY` gives what chunks.py describes. `TOTAL` sums the tokens by their shares, so its
derivative has the gradients from the forward pass, and needs three products. `TANGENT` serves
tokens that are not summed, and its transpose makes the logits again, which is a fourth.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_ltblas._autotune.candidates import Computation, Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import TOLERANCES, Operand, Samples
from jax_ltblas._autotune.surroundings import BYTES_RATE, LAUNCH
from jax_ltblas._core import jax_internals
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.operands import substituted
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, jvp_of_reference
from jax_ltblas._op.fused import Fused, with_fewer_results
from jax_ltblas._op.op import Batched
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import ShardingRule
from jax_ltblas._ops.cross_entropy.chunks import (
    TERM_COUNT,
    Arrays,
    Head,
    chunk_count,
    in_plain_jax,
    tokens_of_chunk,
    unless_hidden,
)
from jax_ltblas._ops.cross_entropy.kernel import EXPONENTIALS, HeadProblem, best_tiling
from jax_ltblas._ops.matmul.heuristics import BF16_RATE
from jax_ltblas._runtime.target import Target

_MOVING = "x", "w", "bias"
# A chunk on our kernels has this many more launches than on XLA.
_MORE_LAUNCHES = 8


class _Part(Fused):
    def on(
        self, arrays: Arrays, head: Head, options: Options, gradients: Any = ()
    ) -> list[jax.Array]:
        head = head._replace(names=arrays.names, gradients=tuple(gradients))
        return self(*arrays.present, head=head, options=options)


class CrossEntropy(_Part):
    name = "cross_entropy"
    kernel = EXPONENTIALS

    def reference(
        self, *operands: jax.Array, head: Head, options: Options | None = None, devices: int = 1
    ) -> list[jax.Array]:
        return in_plain_jax(head, head.named(operands), options, devices)

    def reference_among(self, devices: int, options: Options, **params: Any) -> Computation:
        return functools.partial(self.reference, options=options, devices=devices, **params)

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        head, options = params["head"], params["options"]
        if head.gradients:
            return super().jvp(primals, tangents, head=head, options=options.for_other_operations)
        dot = head.named(tangents)
        arrays = head.named(primals)._replace(x_dot=dot.x, w_dot=dot.w, bias_dot=dot.bias)
        return self.bind(*primals, **params), TANGENT.on(arrays, head, options)

    def batch(self, axis_data: Any, operands: Any, axes: Any, **params: Any) -> Batched:
        """The batch is more tokens if no result sums over them. If not, its items take turns."""
        head = params["head"]
        mapped = head.named(axes).names
        if not mapped:
            return super().batch(axis_data, operands, axes, **params)
        is_shared = not {"w", "bias"} & {*mapped, *head.gradients}
        batched = {
            index: jax_internals.mapped_first(axis_data, x, axis)
            for index, (name, x, axis) in enumerate(zip(head.names, operands, axes, strict=True))
            if name in mapped or (is_shared and name not in ("w", "bias"))
        }
        if is_shared:
            results = self.bind(*substituted(operands, batched), **params)
        else:
            results = self.take_turns(operands, batched, **params)
        return results, [0] * len(results)

    def dce(self, used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        equation = rest[-1]  # JAX 0.12 passes another argument before it.
        head = equation.params["head"]
        if not any(used):
            return [False] * len(head.names), None
        gradients = tuple(
            name for name, is_used in zip(head.gradients, used[TERM_COUNT:], strict=True) if is_used
        )
        needed = [name != "shares" or bool(gradients) for name in head.names]
        names = tuple(name for name, is_needed in zip(head.names, needed, strict=True) if is_needed)
        head = head._replace(names=names, gradients=gradients)
        equation = with_fewer_results(
            equation, [*[True] * TERM_COUNT, *used[TERM_COUNT:]], head=head
        )
        return needed, equation.replace(invars=equation.invars[: len(names)])

    def problem(self, avals: Any, origins: Sequence[Origin], *, head: Head) -> HeadProblem:
        arrays = head.named([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])
        return HeadProblem(head, arrays, origins[1].order == (1, 0))

    def sharding_rule(self, avals: Any, *, head: Head) -> ShardingRule:
        """Devices split the tokens and the words, and exchange a few numbers for each token."""
        own = head.named(avals)
        *tokens, k, v, kinds = range(len(own.labels.shape) + 3)
        factors = Arrays((*tokens, k), (k, v), (v,), tuple(tokens), (*tokens, kinds))

        def exchanging(names: Any) -> dict[str, Any]:
            token_axes = tuple(axis for factor in tokens for axis in names[factor])
            return {
                "head": head._replace(
                    token_axes=token_axes, word_axes=names[v], words=own.w.shape[1]
                )
            }

        return ShardingRule(
            [getattr(factors, name) for name in head.names],
            [getattr(factors, name) for name in (*["labels"] * TERM_COUNT, *head.gradients)],
            {"head": head},
            whole=(k,) if own.shares is None else (k, kinds),
            needs_own_shapes=True,
            exchanging=exchanging,
        )

    def configs(self, problem: HeadProblem, routine: str, target: Target) -> list[Config]:
        """A config gives the most tokens of a chunk."""
        problem.check()
        return [{"tokens": tokens_of_chunk(problem.sizes[1])}]

    def run(self, problem: HeadProblem, config: Config, *operands: jax.Array) -> list[jax.Array]:
        return problem.run(config["tokens"], problem.head.named(operands))

    def describe(self, problem: HeadProblem, config: Config) -> str:
        return (
            f"fused in our kernel, {problem.gemms(config['tokens'])['logits'].m} tokens at a time"
        )

    def direct_arrays(self, problem: HeadProblem, config: Config) -> frozenset[int]:
        return frozenset()

    def beats_xla(self, problem: HeadProblem, config: Config, target: Target) -> Verdict:
        (tokens, words, k), gemms = problem.sizes, problem.gemms(config["tokens"]).values()
        waste = sum(1 / each.efficiency(best_tiling(each)) - 1 for each in gemms)
        lost = 2 * tokens * words * k / BF16_RATE * waste
        lost += chunk_count(tokens, config["tokens"]) * _MORE_LAUNCHES * LAUNCH
        passes = 4 if problem.head.gradients else 2
        if lost < passes * tokens * words * problem.arrays.x.dtype.itemsize / BYTES_RATE:
            return Verdict(True, "XLA takes several passes over the logits")
        return Verdict(
            False, "its logits are too few to repay our kernels' launches and part tiles"
        )

    def sample_inputs(self, problem: HeadProblem) -> Samples:
        arrays, (_, words, k) = problem.arrays, problem.sizes
        details: dict[str, Any] = {"w": {"deviation": k**-0.5}, "labels": {"indexes": words}}
        operands = {
            name: Operand(x.shape, x.dtype, **details.get(name, {}))
            for name, x in zip(arrays.names, arrays.present, strict=True)
        }
        if problem.is_tied:
            operands["w"] = operands["w"]._replace(shape=(words, k))

        def adapt(run: Computation) -> Computation:
            return lambda x, w, *rest: run(x, w.T if problem.is_tied else w, *rest)

        head = problem.head._replace(token_axes=(), word_axes=(), words=None)
        reference = adapt(functools.partial(self.reference, head=head))
        tolerance = TOLERANCES[arrays.x.dtype]
        return Samples(
            problem._replace(head=head), [*operands.values()], tolerance, reference, adapt=adapt
        )


class Tangent(_Part):
    name = "cross_entropy_tangent"
    routines = ()

    def reference(
        self, *operands: jax.Array, head: Head, options: Options | None = None
    ) -> list[jax.Array]:
        own = head.named(operands)
        primals = own._replace(x_dot=None, w_dot=None, bias_dot=None)
        dots = [getattr(own, f"{name}_dot", None) for name in primals.names]
        function = functools.partial(
            CROSS_ENTROPY.reference,
            head=head._replace(names=primals.names),
            options=options and options.for_other_operations,
        )
        return list(jvp_of_reference(function, primals.present, dots)[1])

    def transpose(
        self, cotangents: Sequence[Any], *operands: Any, head: Head, options: Options
    ) -> list[jax.Array | None]:
        if all(isinstance(each, ad.Zero) for each in cotangents):
            return [None] * len(operands)
        own = head.named(operands)
        shares = jax_internals.align_varying_axes(*map(ad.instantiate_zeros, cotangents))
        known = Arrays(own.x, own.w, own.bias, own.labels, jnp.stack(shares, -1))
        wanted = [name for name in _MOVING if ad.is_undefined_primal(getattr(own, f"{name}_dot"))]
        gradients = dict(
            zip(wanted, CROSS_ENTROPY.on(known, head, options, wanted)[TERM_COUNT:], strict=True)
        )
        return [
            gradients[name.removesuffix("_dot")].astype(x.aval.dtype)
            if ad.is_undefined_primal(x)
            else None
            for name, x in zip(head.names, operands, strict=True)
        ]


class Total(_Part):
    """Gives the sum, and then each token's terms, which have no derivative."""

    name = "cross_entropy_total"
    routines = ()

    def reference(
        self, *operands: jax.Array, head: Head, options: Options | None = None
    ) -> list[jax.Array]:
        own = head.named(operands)
        arrays = own._replace(shares=None)
        if options is None:
            terms = in_plain_jax(head, arrays, None)
        else:
            terms = CROSS_ENTROPY.on(arrays, head, options)
        return [weighted(own.shares, *terms).sum(), *map(lax.stop_gradient, terms)]

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Jvp:
        head, options = params["head"], params["options"]
        own, dot = head.named(primals), head.named(tangents)
        wanted = [name for name in _MOVING if name in dot.names]
        arrays = own if wanted else own._replace(shares=None)
        results = CROSS_ENTROPY.on(arrays, head, options, wanted)
        terms, gradients = results[:TERM_COUNT], results[TERM_COUNT:]
        parts = [
            (gradient * getattr(dot, name).astype(gradient.dtype)).sum()
            for name, gradient in zip(wanted, gradients, strict=True)
        ]
        if dot.shares is not None:
            parts.append((dot.shares * _stacked(own.shares, *terms)).sum())
        results = [weighted(own.shares, *terms).sum(), *map(lax.stop_gradient, terms)]
        return results, [sum(parts[1:], parts[0]), *[None] * TERM_COUNT]


CROSS_ENTROPY, TANGENT, TOTAL = CrossEntropy(), Tangent(), Total()


def weighted(shares: jax.Array, *terms: jax.Array) -> jax.Array:
    """Gives each token's part of the total."""
    return (shares * _stacked(shares, *terms)).sum(-1)


def _stacked(shares: jax.Array, *terms: jax.Array) -> jax.Array:
    """Gives what the shares multiply."""
    return unless_hidden(shares, jnp.stack([*terms, terms[-1] ** 2][: shares.shape[-1]], -1))
