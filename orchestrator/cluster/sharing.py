"""Making sure that every node of a cluster sees the job's files."""

from orchestrator.config.experiment import Experiment
from orchestrator.config.references import source_file
from orchestrator.data.io.engines import missing_on_other_nodes
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.worker.runners import runner_for


def require_shared_storage(run: Folder, experiment: Experiment) -> None:
    """Any node may prepare data or write a checkpoint. URIs are taken to be reachable."""
    sources = experiment.data.sources() if runner_for(experiment).has_data else {}
    keys = {
        source: f"data.{split}"
        for split, source in sources.items()
        if isinstance(source, str) and source.startswith("/") and not source_file(source)
    }
    if run.local:
        keys[str(run.local / "experiment.yaml")] = "--out"
    # Asked even with no path, so that each node has a job's bundle before any worker imports it.
    for node, missing in missing_on_other_nodes(list(keys)):
        for path in missing:
            raise InputError(
                f"{keys[path]}: the node {node['NodeManagerAddress']} cannot see {path}. "
                "A cluster of several nodes needs shared storage: a folder that all of them "
                "mount, or a URI such as s3://bucket/runs."
            )
