"""What the command line says about the machine."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ltblas._core.errors import UnsupportedError
from jax_ltblas._runtime.gpu import cuda_major_version, local_gpu
from jax_ltblas._runtime.libraries import (
    Library,
    load_cublas,
    load_cublaslt,
    load_cudnn,
    load_cusparselt,
    load_nvrtc,
)


def _describe_library(load: Callable[[Any], Library]) -> str:
    if (gpu := local_gpu()) is None:
        return "not loaded, as JAX has no NVIDIA GPU; for one, install the cuda13 or cuda12 extra"
    try:
        return str(load(gpu))
    except UnsupportedError as error:
        return str(error)


def describe_environment() -> dict[str, str]:
    return {
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "cublaslt": _describe_library(lambda gpu: load_cublaslt(cuda_major_version(gpu))),
        "cublas": _describe_library(lambda gpu: load_cublas(cuda_major_version(gpu))),
        "cudnn": _describe_library(lambda _: load_cudnn()),
        "cusparselt": _describe_library(load_cusparselt),
        "nvrtc": _describe_library(lambda gpu: load_nvrtc(cuda_major_version(gpu))),
    }


def format_environment(environment: dict[str, str]) -> str:
    return "\n".join(f"{name:<12}{value}" for name, value in environment.items())
