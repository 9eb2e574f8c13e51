"""Dense matrix products on cuBLASLt."""

# Imported for the rules that they register.
from jax_ltblas._ops.matmul import batching, checkpoints, cotangents, tangents  # noqa: F401
