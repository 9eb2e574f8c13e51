"""A normalisation's whole passes as `Op`s, on our kernel or on cuDNN."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_ltblas._autotune.candidates import KERNEL, Candidate, Computation, StaleError, Verdict
from jax_ltblas._autotune.entries import Config
from jax_ltblas._autotune.samples import Operand, Samples
from jax_ltblas._core.dtypes import scale_dtype
from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._core.jax_internals import ad
from jax_ltblas._core.options import Options
from jax_ltblas._op.derivatives import Jvp, with_jvp
from jax_ltblas._op.op import Batched
from jax_ltblas._ops.batch_norm import cudnn, kernel, steps, tangents
from jax_ltblas._ops.batch_norm.base import LEVELS, TOLERANCES, Arrays, NormOp, saved_roles
from jax_ltblas._ops.batch_norm.cudnn import Arrangement, arrangements_for, workspaces_for
from jax_ltblas._ops.batch_norm.problem import NormProblem, Step
from jax_ltblas._ops.batch_norm.reference import (
    Norm,
    Saved,
    blank_reserve,
    blending,
    for_derivative,
    inverse_deviation,
    reference_backward,
    reference_forward,
    reference_inference,
    shift_and_slope,
)
from jax_ltblas._ops.batch_norm.tangents import training_tangent
from jax_ltblas._ops.batch_norm.tiles import NORM, Tiling
from jax_ltblas._runtime.libraries import load_cudnn
from jax_ltblas._runtime.target import Target

# A residual is zero or this, so that rounding before adding it changes no sign.
_FAR_FROM_KINK = 16
# The caller's epsilon could be zero, and few levels can give a channel no variance.
_EPSILON = 0.01


class _Pass(NormOp):
    """The two passes of a gradient share their problem and their config."""

    routines: tuple[str, ...] = ("cudnn", KERNEL)

    def with_peers(self, *, norm: Norm) -> dict[str, Any]:
        return {"norm": norm if self.step == "inference" else norm.replace(has_peers=True)}

    def ranked_routines(self, problem: NormProblem) -> Sequence[str]:
        return (
            (KERNEL,) if problem.norm.is_step or problem.norm.group_size > 1 else (KERNEL, "cudnn")
        )

    def configs(self, problem: NormProblem, routine: str, target: Target) -> list[Config]:
        if routine == KERNEL or problem.norm.obstacle:
            return super().configs(problem, routine, target)
        if target.gpu is not None:
            load_cudnn()
        return [each.config for each in arrangements_for(problem)]

    def on_kernel(self, problem: NormProblem, tiling: Tiling) -> Computation:
        return _step_of(kernel, problem, problem, tiling)

    def candidate(self, problem: NormProblem, config: Config, target: Target) -> Candidate:
        if self.routine_of(config) == KERNEL:
            return super().candidate(problem, config, target)
        arrangement = _arrangement_in(config, problem)
        if problem.is_training:
            try:
                workspaces_for(arrangement.call, target.gpu)
            except UnsupportedError as error:
                raise UnsupportedError(f"cuDNN refuses it on this GPU: {error}") from None
        run = _step_of(cudnn, problem, arrangement, target.gpu)
        direct = _direct_arrays(arrangement)
        return Candidate("ffi", arrangement.config, str(arrangement), run, direct)

    def library(self, problem: NormProblem, gpu: Any) -> str:
        try:
            if "cudnn" in self.ranked_routines(problem):
                return f"cuDNN {load_cudnn().dotted_version}"
        except UnsupportedError:
            pass
        return NORM.library(gpu)

    def beats_xla(self, problem: NormProblem, config: Config, target: Target) -> Verdict | None:
        if self.routine_of(config) == KERNEL:
            return super().beats_xla(problem, config, target)
        return None

    def sample_inputs(self, problem: NormProblem) -> Samples:
        norm = problem.norm.replace(epsilon=_EPSILON)
        array = Operand(problem.shape, problem.dtype, indexes=LEVELS)
        near_one = Operand(problem.channel_shape, scale_dtype(problem.dtype), 0.1, 1.0)
        operands = [array, near_one, near_one._replace(deviation=0.5, mean=-1.0)]
        if not problem.is_training:
            operands += [near_one, near_one]
        if norm.has_residual:
            operands.append(array._replace(indexes=2, deviation=_FAR_FROM_KINK))
        if norm.blend:
            operands += [near_one, near_one]
        if norm.is_differentiated and problem.is_training:
            operands.append(array._replace(indexes=None))
        infer, forward, backward = (
            functools.partial(step, norm=norm)
            for step in (reference_inference, reference_forward, reference_backward)
        )
        both = functools.partial(_both_passes, norm, blending(forward, norm), backward)
        step: Step = "both" if problem.is_training else "inference"
        tamed = dataclasses.replace(problem, norm=norm, step=step)
        reference = both if problem.is_training else infer
        return Samples(tamed, operands, TOLERANCES[problem.dtype], reference)


class _TrainingPass(_Pass):
    """On a mesh it runs in steps, each of which devices can split."""

    def sharding_rule(self, avals: Sequence[Any], *, norm: Norm) -> None:
        return None

    def for_mesh(self, bind: Any, avals: Sequence[Any], *, norm: Norm) -> Computation | None:
        try:
            kernel.view_of(self.problem(avals, (), norm=norm))
        except UnsupportedError:
            return None
        options = steps.step_options(bind.keywords["options"])
        return blending(functools.partial(self.in_steps, norm.replace(blend=None), options), norm)

    def in_steps(self, norm: Norm, options: Options, *operands: jax.Array) -> Arrays:
        raise NotImplementedError


def _as_step(norm: Norm) -> Norm:
    return norm.replace(
        is_step=True, group_size=1, is_for_cudnn=False, could_reserve=False, has_peers=False
    )


class Inference(_Pass):
    primitive_name = "ltblas_batch_norm_inference"
    step = "inference"

    def roles(self, *, norm: Norm, **_: Any) -> tuple[str, str]:
        return "xcccc" + "x" * norm.has_residual, "x" + "b" * norm.has_bits

    def shares_channels(self, axes: Sequence[int | None]) -> bool:
        return all(axis is None for axis in axes[1:5])

    def reference(self, *operands: jax.Array, norm: Norm) -> Arrays:
        return reference_inference(*operands, norm=norm)

    def jvp(
        self, primals: Arrays, dots: Sequence[Any], *, norm: Norm, options: Options | None = None
    ) -> Jvp:
        results = infer(norm, options, *primals)
        y_dot = tangents.inference_tangent(norm, _saved(norm, primals, results), dots)
        return results, [y_dot, None][: len(results)]


class Forward(_TrainingPass):
    primitive_name = "ltblas_batch_norm"
    step = "forward"

    def roles(self, *, norm: Norm, **_: Any) -> tuple[str, str]:
        running = "cc" if norm.blend else ""
        return "xcc" + "x" * norm.has_residual + running, running + "xccc" + "b" * norm.has_bits

    def reference(self, *operands: jax.Array, norm: Norm) -> Arrays:
        return blending(functools.partial(reference_forward, norm=norm), norm)(*operands)

    def batch(
        self, axis_data: Any, operands: Arrays, axes: Sequence[int | None], **params: Any
    ) -> Batched:
        norm = params["norm"]
        if norm.blend is None or all(axis is None for axis in axes):
            return super().batch(axis_data, operands, axes, **params)
        # Mapped running moments must not make y mapped.
        plain = params | {"norm": norm.replace(blend=None)}
        results, places = super().batch(axis_data, operands[:-2], axes[:-2], **plain)
        blend = jax.vmap(norm.blend, (list(axes[-2:]), list(places[1:3])))
        return [*blend(list(operands[-2:]), list(results[1:3])), *results], [0, 0, *places]

    def in_steps(self, norm: Norm, options: Options, *operands: jax.Array) -> Arrays:
        x, scale, bias, *residual = operands
        (mean, variance), _ = steps.measure(norm, options, steps.Devices(), x)
        y, *bits = infer(_as_step(norm), options, x, scale, bias, mean, variance, *residual)
        inverse = inverse_deviation(variance, norm)
        return [y, mean, variance, inverse, *bits, *blank_reserve(x, norm, x.shape)]

    def jvp(
        self, primals: Arrays, dots: Sequence[Any], *, norm: Norm, options: Options | None = None
    ) -> Jvp:
        count, blend = 4 + norm.has_bits + 2 * norm.has_reserve, norm.blend
        norm = for_derivative(norm, primals[0], options)
        results = train(norm, options, *primals)
        if blend is None:
            return results[:count], self._tangents(norm, options, primals, results, dots)[:count]
        plain = norm.replace(blend=None)
        result_dots = self._tangents(plain, options, primals[:-2], results[2:], dots[:-2])
        running_dots = tangents.blend_tangent(blend, dots[-2:], result_dots[1:3])
        return results[: 2 + count], [*running_dots, *result_dots[:count]]

    @staticmethod
    def _tangents(
        norm: Norm, options: Options | None, primals: Arrays, results: Arrays, dots: Sequence[Any]
    ) -> list[Any]:
        saved = Saved.of(norm, primals, results)
        if all(dot is None for dot in dots):
            y_dot = None
        elif options is None:
            y_dot = tangents.training_tangent(norm, saved, dots)
        else:
            y_dot = _bind_tangent(dots, saved.operands, norm, options)
        mean_dot, variance_dot = (
            (None, None)
            if dots[0] is None
            else tangents.moments_tangent(norm, saved.x, saved.mean, dots[0])
        )
        inverse_dot = tangents.inverse_deviation_tangent(saved.inverse_deviation, variance_dot)
        return [y_dot, mean_dot, variance_dot, inverse_dot, None, None]


class Backward(_TrainingPass):
    """The saved statistics carry their own tangents, so the default `jvp` is right."""

    primitive_name = "ltblas_batch_norm_backward"
    step = "backward"

    def reference(self, *operands: jax.Array, norm: Norm) -> Arrays:
        return reference_backward(*operands, norm=norm)

    def roles(self, *, norm: Norm, **_: Any) -> tuple[str, str]:
        return "x" + saved_roles(norm), "xcc" + "x" * norm.has_residual

    def candidate(self, problem: NormProblem, config: Config, target: Target) -> Candidate:
        found = super().candidate(problem, config, target)
        if self.routine_of(config) != KERNEL or problem.step != "backward":
            return found
        tiling = self.tiling_in(config, problem, target)
        if not (problem.norm.kept == "Bits" and tiling.slabs > 1):
            return found
        # A residual block's result has two readers, so its cotangent is a sum.
        return found._replace(run_on_sum=functools.partial(kernel.backward_of_sum, problem, tiling))

    def in_steps(self, norm: Norm, options: Options, *operands: jax.Array) -> Arrays:
        dy, saved, step = operands[0], Saved(*operands[1:]), _as_step(norm)
        needed = saved[: len(saved_roles(step))]
        dscale, dbias = steps.SUMS.apply(step, options, dy, *needed)
        terms = shift_and_slope(dscale, dbias, saved, norm)
        dx, *dresidual = steps.COTANGENT.apply(step, options, dy, *terms, *needed)
        return [dx, dscale, dbias, *dresidual]

    def transpose(
        self, cotangents: Sequence[Any], dy: Any, *saved: jax.Array, norm: Norm, options: Options
    ) -> list[Any]:
        dots = [None if isinstance(each, ad.Zero) else each for each in cotangents]
        is_zero = all(dot is None for dot in dots)
        return [
            None if is_zero else _bind_tangent(dots, saved, norm, options),
            *[None] * len(saved),
        ]


class Tangent(NormOp):
    """This is linear in the tangents. It exists so that its transpose can be `Backward`."""

    primitive_name = "ltblas_batch_norm_tangent"
    step = "backward"
    routines = ()

    def roles(self, *, norm: Norm, moving: tuple[bool, ...], **_: Any) -> tuple[str, str]:
        dots = (role for role, is_moving in zip("xccx", moving, strict=False) if is_moving)
        return "".join(dots) + saved_roles(norm), "x"

    def reference(self, *operands: jax.Array, norm: Norm, moving: tuple[bool, ...]) -> Arrays:
        """Takes the tangents that `moving` says are not zero, and then a `Saved`."""
        supply = iter(operands)
        dots = [next(supply) if is_moving else None for is_moving in moving]
        return [training_tangent(norm, Saved(*supply), dots)]

    def transpose(
        self,
        cotangents: Sequence[Any],
        *operands: Any,
        norm: Norm,
        options: Options,
        moving: tuple[bool, ...],
    ) -> list[Any]:
        (dy,), dots, saved = cotangents, operands[: sum(moving)], operands[sum(moving) :]
        if isinstance(dy, ad.Zero):
            return [None] * len(operands)
        results = BACKWARD.bind(dy, *saved, norm=norm, options=options)
        wanted = (result for result, is_moving in zip(results, moving, strict=True) if is_moving)
        pairs = zip(wanted, dots, strict=True)
        return [x if ad.is_undefined_primal(dot) else None for x, dot in pairs] + [None] * len(
            saved
        )


INFERENCE, FORWARD, BACKWARD, TANGENT = Inference(), Forward(), Backward(), Tangent()


def _arrangement_in(config: Config, problem: NormProblem) -> Arrangement:
    for arrangement in arrangements_for(problem):
        if arrangement.config == config:
            return arrangement
    raise StaleError("its settings name no way to run this problem")


def _step_of(module: Any, problem: NormProblem, *leading: Any) -> Computation:
    """Gives the function of `module` that runs the problem, after these leading arguments."""
    if problem.step != "both":
        return functools.partial(getattr(module, problem.step), *leading)
    forward, backward = (functools.partial(f, *leading) for f in (module.forward, module.backward))
    return functools.partial(_both_passes, problem.norm, forward, backward)


def _direct_arrays(arrangement: Arrangement) -> frozenset[int]:
    problem, epilogue = arrangement.problem, arrangement.problem.norm.epilogue
    if arrangement.transposes:
        return frozenset()
    if not arrangement.is_fused and epilogue != "none":
        return frozenset({0})
    y = (3 if problem.is_training else 5) + (epilogue == "add_relu")
    return frozenset({0, y + 4 if problem.norm.blend else y})


def _both_passes(
    norm: Norm, forward: Computation, backward: Computation, *operands: jax.Array
) -> Arrays:
    """Runs a training step for the tuner. With a backward pass, the last operand is dy."""
    count = 2 if norm.blend else 0
    if not norm.is_differentiated:
        return forward(*operands)[: count + 3]
    results = forward(*operands[:-1])
    updated, (y, *rest) = results[:count], results[count:]
    # In a model, the rest of the network stands between the passes.
    y, dy = lax.optimization_barrier((y, operands[-1]))
    saved = Saved.of(norm, operands[: 3 + norm.has_residual], [y, *rest])
    return [*updated, y, *rest[:2], *backward(dy, *saved.operands)]


# With None for `options`, the functions below and their rules bind no primitive.
def infer(norm: Norm, options: Options | None, *operands: jax.Array) -> Arrays:
    if options is None:
        return with_jvp(reference_inference, INFERENCE.jvp, operands, norm=norm)
    return INFERENCE.bind(*operands, norm=norm, options=options)


def infer_under_mask(
    norm: Norm, options: Options | None, mask: jax.Array, *operands: jax.Array
) -> Arrays:
    """Gives the values of `infer`, with a derivative that ignores NaN in masked elements."""

    def function(mask: jax.Array, *operands: jax.Array) -> Arrays:
        return infer(norm, options, *operands)

    def rule(primals: Arrays, dots: Sequence[Any]) -> Jvp:
        results, (mask, *operands) = infer_under_mask(norm, options, *primals), primals
        saved = _saved(norm, operands, results)
        return results, [tangents.inference_tangent(norm, saved, dots[1:], mask)]

    return with_jvp(function, rule, (mask, *operands))


def train(norm: Norm, options: Options | None, *operands: jax.Array) -> Arrays:
    if options is None:
        return with_jvp(reference_forward, FORWARD.jvp, operands, norm=norm)
    return FORWARD.bind(*operands, norm=norm, options=options)


def _saved(norm: Norm, inference_operands: Arrays, results: Arrays) -> Saved:
    (x, scale, bias, mean, variance, *residual), (y, *bits) = inference_operands, results
    inverse = inverse_deviation(variance, norm)
    return Saved.of(norm, [x, scale, bias, *residual], [y, mean, variance, inverse, *bits])


def _bind_tangent(dots: Sequence[Any], saved: Arrays, norm: Norm, options: Options) -> jax.Array:
    present, moving = [dot for dot in dots if dot is not None], tuple(d is not None for d in dots)
    return TANGENT.bind(*present, *saved, norm=norm, options=options, moving=moving)[0]
