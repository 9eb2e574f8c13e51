"""cuDNN's reserve space: with a residual, a bit an element that says where the ReLU was active.

Its size is part of a traced program, so it is fixed before any GPU can be asked.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ltblas._arrays.blocks import round_up
from jax_ltblas._core.dtypes import BF16, F16, F32
from jax_ltblas._core.jax_internals import align_varying_axes
from jax_ltblas._core.options import Options
from jax_ltblas._ops.batch_norm.moments import is_spread_over_devices
from jax_ltblas._ops.batch_norm.norm import Axes, Norm

# cuDNN adds a residual only to a multiple of this many channels.
ADD_CHANNEL_MULTIPLE = 4
# It takes no array that has this many elements.
ELEMENT_LIMIT = 2**31
_ROW_TILE, _CHANNEL_TILE, _EXTRA_BYTES = 32, 64, 1024


def tiled_size(rows: int, channels: int) -> int:
    """Elements, as cuDNN's channels-last kernels round them up."""
    return round_up(rows, _ROW_TILE) * round_up(channels, _CHANNEL_TILE)


def reserve_bytes(shape: Sequence[int], axes: Axes) -> int:
    """What cuDNN 9.19 asks for. Where another version asks for more, it fuses no residual."""
    channels = math.prod(shape[axis] for axis in axes)
    return tiled_size(math.prod(shape) // channels, channels) // 8 + _EXTRA_BYTES


def wants_reserve(x: jax.Array, norm: Norm, options: Options) -> bool:
    if norm.epilogue != "add_relu" or x.dtype not in (F16, BF16, F32) or is_spread_over_devices(x):
        return False
    if not isinstance(x.size, int) or not 0 < x.size < ELEMENT_LIMIT:
        return False
    channels = math.prod(x.shape[axis] for axis in norm.axes)
    # Elsewhere XLA would run it, and carry a blank space that can be as large as x.
    could_win = x.ndim - 1 in norm.axes and channels >= _CHANNEL_TILE // 4
    insists = options.implementation == "ffi" or options.deterministic
    return channels % ADD_CHANNEL_MULTIPLE == 0 and (could_win or insists)


def blank_reserve(x: jax.Array, norm: Norm, shape: Sequence[int]) -> list[jax.Array]:
    """If `norm` has one, a space for an x of this shape, and the flag that it is not written."""
    if not norm.has_reserve:
        return []
    _, space = align_varying_axes(x, jnp.zeros(reserve_bytes(shape, norm.axes), jnp.uint8))
    return [space, jnp.zeros((), bool)]
