"""What a `Sparse` is besides its leaves. Checkpoints and exported programs hold this."""

import json
import math
from typing import NamedTuple

import numpy as np

from jax_ltblas._arrays.arguments import Block
from jax_ltblas._arrays.blocks import Shape, block_counts, round_up
from jax_ltblas._core.dtypes import BF16, E4M3, E5M2, F16, I8
from jax_ltblas._ops.sparse import portable
from jax_ltblas._ops.sparse.stamp import Stamp

# Their order is stored data.
COMPRESSIBLE = F16, BF16, I8, E4M3, E5M2


class Compression(NamedTuple):
    stamp: Stamp
    # For each weight of a stack.
    byte_count: int


class Storage(NamedTuple):
    """The leaves are values and indices, or the library's bytes and a stamp; and then any scale.

    Each has the stack's axes and at least two more, so that one `PartitionSpec` suits them all.
    """

    dtype_name: str
    depth: int
    columns: int
    # Of the scale, if it has one.
    block: Block | None
    # None if it is portable.
    compression: Compression | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.dtype_name)

    @property
    def padded(self) -> tuple[int, int]:
        """The columns and the depth as the library has them."""
        multiple = 32 // self.dtype.itemsize
        return round_up(self.columns, multiple), round_up(self.depth, multiple)

    @property
    def leaf_names(self) -> list[str]:
        """They keep a restore from reading one type, shape or format as another."""
        kind = f"{self.dtype_name}_{self.depth}x{self.columns}"
        if self.compression:
            names = [f"compressed_{kind}", f"stamp_{self.compression.stamp.name}"]
        else:
            names = [f"values_{kind}", "indices"]
        return [*names, f"scale_allx{self.block[1] or 'all'}"] if self.block else names

    @property
    def leaf_shapes(self) -> list[Shape]:
        """After the stack's axes."""
        if self.compression:
            # A saver that keeps no names keeps shapes, so these tell the type and the columns.
            stamp, byte_count = self.compression
            rows = math.gcd(self.padded[0], byte_count)
            kind = (1,) * COMPRESSIBLE.index(self.dtype)
            shapes = [(rows, byte_count // rows), stamp.shape + kind]
        else:
            shapes = portable.leaf_shapes(self.depth, self.columns)
        if self.block:
            shapes.append(block_counts((self.depth, self.columns), self.block))
        return shapes

    def as_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Storage":
        dtype_name, depth, columns, block, compressed = json.loads(data)
        compression = compressed and Compression(Stamp(*compressed[0]), compressed[1])
        return cls(dtype_name, depth, columns, block and tuple(block), compression)
