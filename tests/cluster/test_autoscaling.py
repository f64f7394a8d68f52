"""A sweep on a cluster that Ray's own autoscaler grows from nothing."""

import contextlib

import pytest

from tests.cluster.nodes import Nodes
from tests.jobs.project import Project, grid
from tests.waiting import wait_for

pytestmark = pytest.mark.ray


def test_slots_and_their_gpus_come_and_go_with_the_nodes(tmp_path, empty_mlflow_store):
    project = Project(tmp_path / "project", empty_mlflow_store)
    sweep = grid("optimizer.lr", [0.1, 0.2, 0.3], concurrency="auto")
    gpus = {"train": {"device": "cpu"}, "scaling": {"gpus_per_worker": 0.5}}
    file = project.write(pause_at=2, tracking=False, sweep=sweep, **gpus)
    with contextlib.closing(Nodes()) as nodes:
        nodes.add_autoscaling_head(most_nodes=2)
        sweeping = nodes.start("sweep", file, "--out", tmp_path / "run", "--address", "auto")
        try:
            wait_for(lambda: (project.folder / "paused").exists() or sweeping.poll() is not None)
            assert sweeping.poll() is None, sweeping.communicate()
            # One trial stands still, so a second node runs the others, and is then given back.
            wait_for(lambda: len(project.starts()) == 3)
            assert len({start["pid"] for start in project.starts()}) == 2
            wait_for(lambda: nodes.raylets() == 2)
            project.let_go()
            said, errors = sweeping.communicate(timeout=120)
        finally:
            sweeping.kill()
        assert sweeping.returncode == 0, errors
        assert "Waiting for the cluster to grow" in said and "3 completed" in said
        assert "Joining the Ray cluster" in said and "2 trials at a time" in said
        assert "0.5 GPU" in said and {start["gpus"] for start in project.starts()} == {"0"}
        refused = nodes.run(
            "train", file, "scaling={workers: 3}", "--out", tmp_path / "big", code=2
        )
        assert "can grow to only 2 CPUs" in refused[1]
