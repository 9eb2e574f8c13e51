"""What the primitives of a normalisation share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ltblas._autotune.candidates import (
    KERNEL,
    Candidate,
    Computation,
    StaleError,
    Verdict,
    XlaRole,
)
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Operand, Samples
from jax_ltblas._core.dtypes import BF16, F16, F32, F64, scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._op.op import Batched, Op
from jax_ltblas._op.origins import Origin
from jax_ltblas._op.partitioning.splitting import ShardingRule
from jax_ltblas._ops.batch_norm import kernel
from jax_ltblas._ops.batch_norm.problem import NormProblem, Step
from jax_ltblas._ops.batch_norm.reference import Norm, Shard, blank_reserve, other_axes
from jax_ltblas._ops.batch_norm.tiles import NORM, Tiling
from jax_ltblas._runtime.target import Target

Arrays = Sequence[jax.Array]

TOLERANCES = {BF16: 2e-2, F16: 3e-3, F32: 2e-4, F64: 1e-10}
# With few distinct values, next to none falls so near ReLU's kink that two right gradients differ.
LEVELS = 8


def saved_roles(norm: Norm) -> str:
    """Gives the roles of any mask, and of a `Saved` without its reserve."""
    return "m" * norm.has_mask + "xcccc" + {"Nothing": "", "Bits": "b"}.get(norm.kept, "x")


class NormOp(Op):
    """A pass or a step.

    Each array has a role: "x" for x's shape, "c" for a value a channel, "m" for a mask that
    broadcasts to x, and "b" for the bits of `Norm.packed_axis`.
    """

    name = "batch_norm"
    kernel = NORM
    step: Step

    def roles(self, *args: Any, **params: Any) -> tuple[str, str]:
        """Gives the roles of the operands and of the results, leaving out a reserve and flag."""
        raise NotImplementedError

    def shares_channels(self, axes: Sequence[int | None]) -> bool:
        """Says whether a mapped axis can stay out of the channels."""
        return False

    def batch(
        self, axis_data: Any, operands: Arrays, axes: Sequence[int | None], **params: Any
    ) -> Batched:
        if all(axis is None for axis in axes):
            results = self.primitive.bind(*operands, **params)
            return results, [None] * len(results)
        norm = params.pop("norm")
        roles, result_roles = self.roles(norm=norm, **params)
        # A reserve space fits one layout of one call, so a mapped call does without.
        operands, axes = operands[: len(roles)], axes[: len(roles)]
        mapped = (a for a, role in zip(axes, roles, strict=True) if role == "x" and a is not None)
        # Groups and bits need x's last axes to stay as they are.
        place = 0 if norm.has_bits or norm.group_size > 1 else next(mapped, 0)
        kept = [axis + (axis >= place) for axis in norm.axes]
        shares_channels = self.shares_channels(axes)
        channel_place = None if shares_channels else sum(axis < place for axis in kept)
        batched = norm.replace(
            axes=tuple(kept if shares_channels else sorted([*kept, place])),
            packed_axis=norm.packed_axis + 1 if norm.has_bits else None,
            could_reserve=False,
        )

        def places(roles: str) -> tuple[int | None, ...]:
            return tuple(channel_place if role == "c" else place for role in roles)

        moved = jax.vmap(lambda *arrays: arrays, tuple(axes), places(roles))(*operands)
        results = self.bind(*moved, norm=batched, **params)
        if self.step == "forward" and norm.has_reserve:
            x = moved[0]
            blank = blank_reserve(x, norm, x.shape[:place] + x.shape[place + 1 :])
            return [*results, *blank], [*places(result_roles), None, None]
        return results, places(result_roles)

    def problem(
        self, avals: Sequence[Any], origins: Sequence[Origin], *, norm: Norm
    ) -> NormProblem:
        mask = dict(zip(self.roles(norm=norm)[0], avals, strict=False)).get("m")
        return NormProblem.of(norm, avals[0], self.step, mask)

    def sharding_rule(self, avals: Sequence[Any], *, norm: Norm) -> ShardingRule | None:
        roles, result_roles = self.roles(norm=norm)
        shape = avals[0].shape
        x, rank = tuple(range(len(shape))), len(shape)
        factors, whole = {"x": x, "c": norm.axes}, []
        if norm.packed_axis is not None:
            factors["b"] = (*x[: norm.packed_axis], 2 * rank)
            whole += [*x[norm.packed_axis :], 2 * rank]
        if norm.has_mask:
            sizes = avals[roles.index("m")].shape
            factors["m"] = tuple(a if sizes[a] == shape[a] else rank + a for a in x)
            whole += [factor for factor in factors["m"] if factor >= rank]

        def exchanging(names: Any) -> dict[str, Any]:
            split = (axis for axis in other_axes(rank, norm.axes) if names[axis])
            return {"norm": norm.replace(shards=tuple(Shard(a, names[a], shape[a]) for a in split))}

        return ShardingRule(
            [factors[role] for role in roles],
            [factors[role] for role in result_roles],
            {"norm": norm},
            whole=tuple(whole),
            exchanging=None if "x" in result_roles else exchanging,
        )

    def configs(self, problem: NormProblem, routine: str, target: Target) -> list[Config]:
        if problem.norm.obstacle:
            raise UnsupportedError(problem.norm.obstacle)
        return [{"routine": KERNEL, **each.config} for each in kernel.tilings(problem, target)]

    def tiling_in(self, config: Config, problem: NormProblem, target: Target) -> Tiling:
        for tiling in kernel.tilings(problem, target):
            if {"routine": KERNEL, **tiling.config} == config:
                return tiling
        raise StaleError("its settings name no way to run this problem")

    def on_kernel(self, problem: NormProblem, tiling: Tiling) -> Computation:
        return functools.partial(getattr(kernel, problem.step), problem, tiling)

    def candidate(self, problem: NormProblem, config: Config, target: Target) -> Candidate:
        tiling = self.tiling_in(config, problem, target)
        config = {"routine": KERNEL, **tiling.config}
        roles = "".join(self.roles(norm=problem.norm))
        direct = frozenset(index for index, role in enumerate(roles) if role == "x")
        run = self.on_kernel(problem, tiling)
        return Candidate("ffi", config, self.describe(problem, config), run, direct)

    def xla_role(self, problem: NormProblem) -> XlaRole:
        return XlaRole.AUTOTUNED

    def beats_xla(self, problem: NormProblem, config: Config, target: Target) -> Verdict | None:
        return kernel.judge(problem, self.tiling_in(config, problem, target), target)

    def sample_inputs(self, problem: NormProblem) -> Samples:
        # The caller's epsilon could be zero, and few levels can give a channel no variance.
        norm = problem.norm.replace(epsilon=0.01, shards=())
        by_role = {
            "x": Operand(problem.shape, problem.dtype, indexes=LEVELS),
            "c": Operand(problem.channel_shape, scale_dtype(problem.dtype), 0.1, 1.0),
            "m": Operand(problem.mask_shape or (), np.dtype(bool), indexes=4),
            "b": Operand((problem.size // 8,), np.dtype(np.uint8), indexes=256),
        }
        operands = [by_role[role] for role in self.roles(norm=norm)[0]]
        tamed = NormProblem(norm, problem.shape, problem.dtype, problem.step, problem.mask_shape)
        reference = functools.partial(self.reference, norm=norm)
        return Samples(tamed, operands, TOLERANCES[problem.dtype], reference)
