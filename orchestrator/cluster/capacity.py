"""What a cluster has, and what it may grow to.

Ray does not publish its autoscaler's settings, so they are read from the file that it was given.
"""

import contextlib
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.cluster.resources import Capacity, Node
from orchestrator.config import yaml_io
from orchestrator.environment import usable_resources
from orchestrator.errors import InputError

_MOST_NODES = 1000
_SMALLEST_AMOUNT = 0.0001


def alive_nodes() -> list[Node]:
    return list(nodes_by_id().values())


def nodes_by_id() -> dict[str, Node]:
    """Return the resources of each node that is alive."""
    return {node["NodeID"]: usable_resources(node) for node in ray.nodes() if node["Alive"]}


def session_folder() -> Path:
    """Return where Ray keeps this cluster's own files on this node."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())


def on_this_node() -> dict[str, float]:
    """Return a resource that keeps an actor on this node, safe from the loss of others."""
    here = ray.get_runtime_context().get_node_id()
    [names] = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    this_node = next(name for name in names if name.startswith("node:") and "head" not in name)
    return {this_node: _SMALLEST_AMOUNT}


def measure_cluster(private: bool) -> Capacity:
    if private:
        return Capacity(alive_nodes())
    file = _autoscaler_file()
    possible = _possible_nodes(file) if file else []
    if possible:
        return Capacity(alive_nodes(), possible)
    # KubeRay's autoscaler runs in a container of its own, but its nodes carry this label.
    grouped = any("ray.io/node-group" in node["Labels"] for node in ray.nodes())
    return Capacity(alive_nodes(), open_ended=file is not None or grouped)


def _autoscaler_file() -> Path | None:
    """Find the autoscaler's file, if it runs beside this process as on the head of `ray up`."""
    logs = f"--logs-dir={session_folder() / 'logs'}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or ()
        if logs not in words:
            continue
        for word in words:
            if word.startswith("--autoscaling-config="):
                return Path(word.partition("=")[2]).expanduser()
    return None


def _possible_nodes(file: Path) -> list[Node]:
    """Return all the nodes that the autoscaler may run, or none if its file does not say."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        config: Any = yaml_io.read(file)
        most = min(config.get("max_workers", _MOST_NODES), _MOST_NODES)
        nodes = []
        for name, kind in config["available_node_types"].items():
            if name == config["head_node_type"]:
                count = 1 + min(kind.get("max_workers", 0), most)
            else:
                count = min(kind.get("max_workers", most), most)
            nodes += [kind["resources"]] * count
        return nodes
    return []
