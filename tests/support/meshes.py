"""Meshes of eight CPU devices, on which only the innermost call is replaced, or of the GPUs."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltblas as lt

from support.replay import replaying
from support.ways import library_calls

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

every_place = pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
every_axis_type = pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def make_mesh(axis_type=AUTO, place="cpu", shape=(2, 4)):
    """Its axes are "x" and "y"."""
    devices = jax.devices(place)
    if len(devices) < shape[0] * shape[1]:
        shape = (1, 1)
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * 2
    return jax.make_mesh(shape, ("x", "y"), types, devices=devices[: shape[0] * shape[1]])


def spec(text):
    """As in "xy,_": the first dimension over both axes, and the second whole."""
    return P(*(tuple(axes.strip("_")) or None for axes in text.split(",") if axes))


def sharding(mesh, text):
    return NamedSharding(mesh, spec(text))


def put(mesh, array, text):
    return jax.device_put(array, sharding(mesh, text))


@contextlib.contextmanager
def as_on_cuda(implementation="ffi", **options):
    with replaying(jnp), lt.options(implementation=implementation, **options):
        yield


@contextlib.contextmanager
def on_handlers(place="cpu"):
    """Programs must be compiled inside, and on the GPU also run."""
    before = library_calls()
    with as_on_cuda() if place == "cpu" else lt.options(implementation="ffi"):
        yield
    assert library_calls() > before
