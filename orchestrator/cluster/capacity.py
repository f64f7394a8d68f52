"""What a cluster has, and what it may grow to.

Ray does not publish its autoscaler's settings, so they are read from the file that it was given.
"""

import contextlib
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.cluster import internals
from orchestrator.cluster.resources import Capacity, Node
from orchestrator.config import yaml_io
from orchestrator.errors import InputError

_MOST_NODES = 1000


def alive_nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def measure_cluster(private: bool) -> Capacity:
    if private:
        return Capacity(alive_nodes())
    file = _autoscaler_file()
    if possible := file and _possible_nodes(file):
        return Capacity(alive_nodes(), possible)
    return Capacity(alive_nodes(), open_ended=file is not None or internals.has_cloud_nodes())


def _autoscaler_file() -> Path | None:
    """Found where the autoscaler runs beside this process, as on the head of `ray up`."""
    logs = f"--logs-dir={Path(internals.session_folder(), 'logs')}"
    for process in psutil.process_iter(["cmdline"]):
        if logs in (words := process.info["cmdline"] or ()):
            for word in words:
                if word.startswith("--autoscaling-config="):
                    return Path(word.partition("=")[2]).expanduser()
    return None


def _possible_nodes(file: Path) -> list[Node]:
    """Empty if the file does not tell."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        config: Any = yaml_io.read(file)
        most, nodes = min(config.get("max_workers", _MOST_NODES), _MOST_NODES), []
        for name, kind in config["available_node_types"].items():
            head = name == config["head_node_type"]
            workers = min(kind.get("max_workers", 0 if head else most), most)
            nodes += [kind["resources"]] * (head + workers)
        return nodes
    return []
