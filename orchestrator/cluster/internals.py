"""What the driver needs of Ray that has no public API. `trainer.py` has the same for Ray Train."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import ray_constants, services, state, utils
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import gcs_pb2
from ray.util.placement_group import PlacementGroup


def address_of_ray_start() -> str | None:
    """Where the last `ray start` on this machine said that its cluster is."""
    return utils.read_ray_address() or None


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Have a new cluster listen on 127.0.0.1, as Ray does by itself on macOS and Windows.

    Asking `ray.init` for that address is not enough: it swaps it for a reachable one.
    """
    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    variable, constant = os.environ.get(name), ray_constants.ENABLE_RAY_CLUSTER
    os.environ[name], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = constant
        if variable is None:
            del os.environ[name]
        else:
            os.environ[name] = variable


@contextlib.contextmanager
def no_api_server() -> Iterator[None]:
    """Without a dashboard it serves only the usage statistics, and the start waits for it."""
    start = services.start_api_server
    if os.environ.get("RAY_USAGE_STATS_ENABLED") == "0":
        vars(services)["start_api_server"] = lambda *_, **__: ("", None)
    try:
        yield
    finally:
        vars(services)["start_api_server"] = start


def follow_uv_setting() -> None:
    """Ray reads this as it is imported, which a script may do before it imports this package."""
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    setattr(ray_constants, name, os.environ.get(name, "0").lower() in ("1", "true"))


def has_cloud_nodes() -> bool:
    """Whether an autoscaler manages the nodes, as under `ray up` and KubeRay."""
    worker: Any = ray._private.worker.global_worker
    found = get_cluster_resource_state(worker.gcs_client)
    return any(node.instance_id for node in found.node_states)


def remove_placement_groups(creator: Any) -> None:
    """Free what an actor reserved, which otherwise stays reserved until the driver exits."""
    for row in state.state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(row)  # type: ignore[attr-defined]
        if group.creator_actor_id == creator._actor_id.binary() and group.state != group.REMOVED:
            handle = PlacementGroup(ray.PlacementGroupID(group.placement_group_id))
            ray.util.remove_placement_group(handle)


def session_folder() -> str:
    """Where Ray keeps this cluster's own files on this node."""
    node: Any = ray._private.worker.global_worker.node
    return str(node.get_session_dir_path())


def this_node() -> dict[str, str]:
    """A label selector that keeps an actor beside the caller, safe from the loss of other nodes."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
