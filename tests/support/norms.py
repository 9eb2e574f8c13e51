"""Batch normalisation in float64 NumPy, and random arguments for it."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
import scipy.special

import jax_ltblas as lt

from support.numbers import normal, wide
from support.ways import every_way, kernel_ways

EPILOGUES = ["none", "relu", "add", "add_relu", "silu", "add_silu"]

every_runner = pytest.mark.parametrize("way", [*every_way.args[1], *kernel_ways.args[1]])


def channel_axes(axis, rank):
    return sorted(each % rank for each in np.atleast_1d(axis))


class Arguments(NamedTuple):
    x: Any
    scale: Any
    bias: Any
    residual: Any = None

    @classmethod
    def draw(cls, shape, axis=-1, dtype="float32", epilogue="none"):
        channels = tuple(shape[each] for each in channel_axes(axis, len(shape)))
        wider = "float64" if dtype == "float64" else "float32"
        return cls(
            (2 * normal(shape, "float64") + 1).astype(jax.numpy.dtype(dtype)),
            np.asarray(normal(channels, wider, 1) + 0.5, wider),
            normal(channels, wider, 2),
            normal(shape, dtype, 3) if "add" in epilogue else None,
        )


def activation_of(epilogue):
    return next((name for name in ("relu", "silu") if name in epilogue), None)


def training(epilogue="none", **keywords):
    """`lt.batch_norm` as a function of `Arguments`."""
    keywords["activation"] = activation_of(epilogue)
    return lambda a: lt.batch_norm(*a[:3], residual=a.residual, **keywords)


def inference(moments, epilogue="none", **keywords):
    keywords["activation"] = activation_of(epilogue)
    return lambda a: lt.batch_norm_inference(*a[:3], moments, residual=a.residual, **keywords)


class Reference:
    """With `moments`, inference."""

    def __init__(self, arguments, epilogue="none", axis=-1, moments=None, mask=True, epsilon=1e-5):
        self._given, self._is_training = jax.tree.map(wide, arguments), moments is None
        x, scale, bias, residual = self._given
        self._axes = tuple(set(range(x.ndim)) - set(channel_axes(axis, x.ndim)))
        self._mask = np.broadcast_to(mask, x.shape)
        keywords = {"axis": self._axes, "where": self._mask}
        self.mean, self.var = map(wide, moments or (x.mean(**keywords), x.var(**keywords)))
        self._inverse = self._spread((self.var + epsilon) ** -0.5)
        self._normalised = (x - self._spread(self.mean)) * self._inverse
        before = self._normalised * self._spread(scale) + self._spread(bias)
        self.before = before if residual is None else before + residual
        self.y, self._slope = self.before, 1
        if "relu" in epilogue:
            self._slope = self.before > 0
            self.y = np.where(self.before <= 0, 0, self.before)
        elif "silu" in epilogue:
            gate = scipy.special.expit(self.before)
            self.y, self._slope = self.before * gate, gate * (1 + self.before * (1 - gate))

    def _spread(self, by_channel):
        return np.expand_dims(by_channel, self._axes)

    def cotangent(self, dtype):
        """Random, but zero where rounding could decide the activation's slope."""
        return np.where(np.abs(self.before) > 0.05, normal(self.y.shape, "float64", 4), 0).astype(
            dtype
        )

    def gradients(self, dy):
        dy = self._slope * wide(dy)
        dscale, dbias = (dy * self._normalised).sum(self._axes), dy.sum(self._axes)
        through_moments = self._spread(dbias) + self._normalised * self._spread(dscale)
        weights = self._is_training * self._mask / self._spread(self._mask.sum(self._axes))
        dx = (dy - weights * through_moments) * self._inverse * self._spread(self._given.scale)
        return Arguments(dx, dscale, dbias, None if self._given.residual is None else dy)


def with_gradients(f):
    """Jitted, from the arguments and y's cotangent to y, any moments, and the gradients."""

    def both(arguments, dy):
        def y_and_rest(arguments):
            results = f(arguments)
            return results if isinstance(results, tuple) else (results, None)

        y, pullback, moments = jax.vjp(y_and_rest, arguments, has_aux=True)
        return y, moments, pullback(dy)[0]

    return jax.jit(both)
