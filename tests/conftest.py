import gc
import importlib.util
import inspect
import logging
import os
import re
import uuid
from contextlib import contextmanager

import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context
from hypothesis import HealthCheck, settings

from daskblas.bench.servers import BUCKET, s3_server
from daskblas.kernels.dispatch import local_gpu
from tests import standin

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# For the processes of `pytest -n`: where they compete for the cores, BLAS's threads mostly spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# In a test's name, fixtures or code, these show that it starts a server or a process, or needs a GPU.
_NOT_QUICK = re.compile(r"[cC]luster|Client|\bs3\b|s3_server|subprocess|forking|bench/|test_memory|site|gpu")
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("brief", max_examples=9, derandomize=True, **_common)
settings.register_profile("quick", max_examples=40, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=1500, **_common)
settings.load_profile("quick")

# Dask's timers take a tenth of the tests' CPU time. The examples and the manual's code run with them.
dask.config.set({"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"})


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one case of each test that needs no server or GPU")


def pytest_configure(config):
    if config.getoption("quick"):
        settings.load_profile("brief")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first_cases = {}
        for item in items:
            if not _NOT_QUICK.search(f"{item.nodeid} {item.fixturenames} {inspect.getsource(item.function)}"):
                first_cases.setdefault(item.function, item)
        items[:] = first_cases.values()


def pytest_collection_finish():
    """Garbage collection need not walk the imported modules again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _settings(tmp_path_factory):
    """The same plans on every machine, and scratch that pytest clears."""
    if importlib.util.find_spec("cupy"):  # tests of the GPU ask for it
        dask.config.set({"daskblas.device": "cpu"})
    with dask.config.set({"num_workers": 2, "daskblas.scratch": str(tmp_path_factory.mktemp("scratch"))}):
        yield


@pytest.fixture
def fake_gpu():
    """The stand-in for CuPy, in this process."""
    with standin.installed() as gpu:
        yield gpu


@pytest.fixture(params=["stand-in", pytest.param("hardware", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs a test with `daskblas.device` set to "gpu": on the stand-in, and on a real one."""
    if request.param == "stand-in":
        request.getfixturevalue("fake_gpu")
    elif isinstance(reason := local_gpu(), str):
        pytest.skip(f"there is no GPU ({reason})")
    with dask.config.set({"daskblas.device": "gpu"}):
        yield local_gpu()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(str(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def s3_folder(s3):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@contextmanager
def forking():
    """Processes start as copies of one that has done the imports, which takes a tenth of the time."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        context = get_mp_context()
        context.set_forkserver_preload(["daskblas.cli", "s3fs", "pytest", "hypothesis", "distributed.nanny"])
        yield context


def _cluster(**options):
    defaults = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GB", "protocol": "tcp://"}
    return LocalCluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", silence_logs=logging.CRITICAL, **defaults | options
    )


@contextmanager
def local_cluster(**options):
    with forking(), _cluster(**options) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_cluster():
    """Its workers start as a user's do, with nothing imported."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "spawn"}):
        cluster = _cluster()
    with cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster):
    with Client(shared_cluster) as client:
        yield client
