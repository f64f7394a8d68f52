import atexit
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from pyarrow import fs

from orchestrator import (
    storage,  # (which also turns telemetry off before Ray or MLflow is imported)
)
from orchestrator.durable import drafting

# The test processes share the cores, and torch's threads stall when one of them has to wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Jobs find a Ray to share through this folder, so each process of the suite has its own.
os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="t", dir="/tmp")
atexit.register(shutil.rmtree, os.environ["RAY_TMPDIR"], ignore_errors=True)

# Each full collection would walk through the million objects of torch, Ray and MLflow.
gc.set_threshold(50_000)
_PATH = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
os.environ["PYTHONPATH"] = os.pathsep.join(_PATH)
# What Ray does for its dashboard alone, and the processes that it starts before they are needed.
os.environ |= {"REPORTER_UPDATE_INTERVAL_MS": "600000", "RAY_enable_metrics_collection": "0"}
os.environ |= {"RAY_task_events_report_interval_ms": "0", "RAY_event_stats": "0"}
os.environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
os.environ |= {"RAY_idle_worker_killing_time_threshold_ms": "60000", "RAY_worker_niceness": "0"}


_FROZEN_MODULES = pytest.StashKey[int]()


def pytest_collection_finish(session):
    gc.freeze()
    session.stash[_FROZEN_MODULES] = len(sys.modules)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """A sweep in this process collects after each trial, and need not walk through libraries."""
    if len(sys.modules) > item.session.stash[_FROZEN_MODULES] + 100:
        gc.collect()
        pytest_collection_finish(item.session)


def _group(item):
    """The tests of a group run in one process, which sets up what they share only once."""
    if item.get_closest_marker("ray"):
        return "nodes" if item.path.parent.name == "cluster" else "shared"
    return "pool" if "pool" in item.fixturenames else item.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long groups on Ray start first, and the short ones fill up the processes."""
    items.sort(key=lambda item: not item.get_closest_marker("ray"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))


def pytest_runtest_setup(item):
    """The tests on Ray take longest, so the others get the time in which those wait."""
    if "PYTEST_XDIST_WORKER" in os.environ and not item.get_closest_marker("ray"):
        os.nice(max(0, 5 - os.nice(0)))


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray with 2 CPUs, connected for the whole run. Its slots are warm ones."""
    from orchestrator.cluster.connect import joined
    from orchestrator.cluster.private import fork_server, private_ray
    from tests.warm import WarmSlots

    with (
        fork_server() as server,
        private_ray(num_cpus=2, num_gpus=0) as head,
        joined(head.address, server.token) as token,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("orchestrator.cluster.pool.start_slot", WarmSlots(token).start_slot)
        yield


@pytest.fixture
def real_slots(ray_cluster, monkeypatch):
    """Each slot is a TorchTrainer of its own, as in the product."""
    from orchestrator.cluster.slot import start_slot

    monkeypatch.setattr("orchestrator.cluster.pool.start_slot", start_slot)


@pytest.fixture(autouse=True)
def _nothing_of_the_callers(monkeypatch):
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])  # a user's project is put first on it


@pytest.fixture(scope="session")
def empty_mlflow_store(tmp_path_factory):
    """An SQLite file to copy, since MLflow takes seconds to create one."""
    from mlflow import MlflowClient

    from orchestrator.tracking.databases import fill_if_empty

    fill_if_empty(file := tmp_path_factory.mktemp("store") / "mlflow.db")
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def sidecars_in_thread(monkeypatch):
    """MLflow's writer and scikit-learn run in this process, and so see what a test has patched."""
    from tests.sidecars import InThread

    monkeypatch.setattr("orchestrator.sidecar.take", InThread().take)


@pytest.fixture
def bucket(tmp_path, monkeypatch, sidecars_in_thread):
    """The local folder that stands behind s3://bucket."""
    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_filesystem", lambda root: filesystem)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.fixture
def writable_bucket(bucket, monkeypatch):
    """As in an object store, an upload is whole or absent, and needs no folder to be made."""

    def upload(folder, name, content):
        with drafting(bucket.parent / folder.arrow(name)[1]) as draft:
            draft.write_bytes(content)

    monkeypatch.setattr(storage.Folder, "_upload", upload)
    return bucket


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    from tests.training.pool import Pool

    workers = Pool(tmp_path_factory.mktemp("pool"))
    yield workers
    workers.close()
