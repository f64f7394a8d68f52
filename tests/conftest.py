import pytest

import orchestrator  # noqa: F401  (turns telemetry off before Ray or MLflow is imported)


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray with 2 CPUs, connected for the whole run."""
    import ray

    from orchestrator.cluster.internals import loopback_only

    with loopback_only():
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def _nothing_of_the_callers(monkeypatch):
    for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
