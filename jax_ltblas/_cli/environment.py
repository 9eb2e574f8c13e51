"""What the command line says about the machine."""

import jax

from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._runtime.gpu import cuda_major_version, local_gpu
from jax_ltblas._runtime.libraries import load_cublaslt


def describe_environment() -> dict[str, str]:
    gpu = local_gpu()
    if gpu is None:
        library = (
            "not loaded, as JAX has no NVIDIA GPU; for one, install the cuda13 or cuda12 extra"
        )
    else:
        try:
            library = str(load_cublaslt(cuda_major_version(gpu)))
        except UnsupportedError as error:
            library = str(error)
    return {"jax": jax.__version__, "device": jax.devices()[0].device_kind, "cublaslt": library}


def format_environment(environment: dict[str, str]) -> str:
    return "\n".join(f"{name:<10}{value}" for name, value in environment.items())
