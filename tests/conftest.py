import fcntl
import gc
import importlib.util
import os
import pathlib
import sys
import tempfile

# Several workers share one GPU, and each has one core.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
for variable in [name for name in os.environ if name.startswith("JAX_LTBLAS_")]:
    del os.environ[variable]

# Compiling takes most of the tests' time, so XLA times no GPU kernels and LLVM optimises little.
# XLA's GPU back end does not support the optimisation level, and up to JAX 0.11 the CPU's older
# emitters compile faster. With `XLA_FLAGS=` the tests compile as users' programs do.
_flags = [
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
]
if importlib.util.find_spec("jax_plugins") is None:
    _flags += ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
else:
    _flags.append("--xla_gpu_autotune_level=0")
os.environ.setdefault("XLA_FLAGS", " ".join(_flags))

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

pytest.register_assert_rewrite("support")

from jax_ltblas._op import neighbours  # noqa: E402
from jax_ltblas._runtime.extension import native  # noqa: E402
from jax_ltblas._runtime.gpu import local_gpu  # noqa: E402

from support import selection  # noqa: E402
from support.doubling import doubling  # noqa: E402
from support.processes import TESTS, nvidia_file, run  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)

# JAX's caches hold millions of objects, which frequent collections would walk again and again.
gc.set_threshold(100_000)


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    pluginmanager.register(selection)


def pytest_configure(config):
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60 if config.getoption("full") else 10,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """JAX never gives the card's memory back, and XLA reads its flags only once."""
    alone = pyfuncitem.get_closest_marker("alone")
    if not alone or "IS_LONE_TEST_PROCESS" in os.environ:
        return None
    # A search takes what room it finds, and the other workers need the rest of the card.
    environment = {"IS_LONE_TEST_PROCESS": "1", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.4"}
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    with open(TESTS / "conftest.py") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = sys.executable, "-m", "pytest", "-n0", "--require-gpu", "--full", test
        run(*command, **environment | alone.kwargs)
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and local_gpu() is None:
        pytest.skip("JAX has no NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("require_gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids this skip: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.getoption("require_gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids skipping a module: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The path of the cache's table, which every test has to itself."""
    # `mktemp` would list all the earlier tests' folders each time.
    folder = pathlib.Path(tempfile.mkdtemp(prefix="cache", dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("JAX_LTBLAS_CACHE_DIR", str(folder))
    return folder / "tuning.json"


@pytest.fixture
def x64():
    # Global, because the replay's callbacks run on other threads.
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def behaving_as(monkeypatch):
    """Takes a version of JAX."""

    def set_version(version):
        monkeypatch.setattr(neighbours, "XLA_COPIES_FACTORS", version < "0.12.1")
        monkeypatch.setattr(neighbours, "CALLS_READ_IN_PLACE", version >= "0.11.1")

    set_version("0.11.2")
    return set_version


@pytest.fixture
def world():
    with doubling() as world:
        yield world


@pytest.fixture
def checkpointer():
    with pytest.importorskip(
        "orbax.checkpoint", exc_type=ImportError
    ).StandardCheckpointer() as made:
        yield made


@pytest.fixture
def nvrtc():
    """Opens NVRTC, which JAX does not do where it has no GPU. Gives the library's path."""
    path, _ = native.load_nvrtc([str(nvidia_file("lib", "libnvrtc.so.1[23]"))])
    return path
