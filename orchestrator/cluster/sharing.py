"""Making sure that every node of a cluster sees the job's files."""

from collections.abc import Sequence
from pathlib import Path

import ray

from orchestrator.config.experiment import Experiment
from orchestrator.config.references import source_file
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_ANSWER_SECONDS = 60


def _missing(paths: Sequence[str]) -> list[str]:
    return [p for p in paths if not (Path(p).exists() or any(Path("/").glob(p[1:])))]


def require_shared_storage(run: Folder, experiment: Experiment) -> None:
    """Any node may prepare data or write a checkpoint. URIs are taken to be reachable."""
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    keys = {
        source: f"data.{split}"
        for split, source in experiment.data.sources().items()
        if isinstance(source, str) and source.startswith("/") and not source_file(source)
    }
    if run.local:
        keys[str(run.local / "experiment.yaml")] = "--out"
    if not others:
        return
    # Asked even with no path, so that each node has a job's bundle before any worker imports it.
    look = ray.remote(num_cpus=0)(_missing)
    asked = {
        look.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(list(keys)): node
        for node in others
    }
    answered, silent = ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)
    for call in silent:
        ray.cancel(call)  # that node has just left
    for call in answered:
        for path in ray.get(call):
            raise InputError(
                f"{keys[path]}: the node {asked[call]['NodeManagerAddress']} cannot see {path}. "
                "A cluster of several nodes needs shared storage: a folder that all of them "
                "mount, or a URI such as s3://bucket/runs."
            )
