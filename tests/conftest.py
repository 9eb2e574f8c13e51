import collections
import fcntl
import os
import sys
import zlib

# Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for variable in [name for name in os.environ if name.startswith("JAX_LTBLAS_")]:
    del os.environ[variable]

import jax  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

pytest.register_assert_rewrite("support")

from jax_ltblas._runtime.gpu import local_gpu  # noqa: E402

from support.doubling import doubling  # noqa: E402
from support.processes import TESTS, run  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption("--sample", type=int, metavar="N", help="run at most N cases of each test")


def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("sample")) is None:
        return
    # GPU cases count apart, or their skips would use up the sample.
    families = collections.defaultdict(list)
    for item in items:
        families[item.path, item.originalname, bool(item.get_closest_marker("gpu"))].append(item)
    dropped = set()
    for cases in families.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        dropped.update(cases[most:])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """JAX never gives the card's memory back, so a vast test has a process, and waits its turn."""
    if not pyfuncitem.get_closest_marker("vast") or "IS_VAST_TEST_PROCESS" in os.environ:
        return None
    test = f"{pyfuncitem.path}::{pyfuncitem.name}"
    with open(TESTS / "conftest.py") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(sys.executable, "-m", "pytest", "-n0", "--require-gpu", test, IS_VAST_TEST_PROCESS="1")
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
    folder = tmp_path_factory.mktemp("cache")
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
def world():
    with doubling() as world:
        yield world


@pytest.fixture
def checkpointer():
    with pytest.importorskip(
        "orbax.checkpoint", exc_type=ImportError
    ).StandardCheckpointer() as made:
        yield made
