"""How a slot's workers meet: a Ray Train backend, in the place of `TorchConfig`.

That one's rendezvous listens on every interface, and makes each slot's controller import torch.
"""

import gc
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from orchestrator.cluster.channel import Placed, RayChannel, WorkerSetup
from orchestrator.cluster.resources import Place
from orchestrator.cluster.worker_variables import show_booked_gpus


@dataclass
class ProcessGroupConfig(BackendConfig):
    backend: str
    timeout: float
    setup: WorkerSetup
    folder: Path | None
    """Where to meet through a file, and then talk over loopback. None on a real cluster."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _ProcessGroupBackend


class _ProcessGroupBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # A step of its own, so that no rank's imports count against the timeout.
        worker_group.execute(_load, backend_config.setup)
        if folder := backend_config.folder:
            rendezvous = (folder / f"group-{uuid.uuid4().hex}").as_uri()
        else:
            rendezvous = worker_group.execute_single(0, _free_address)
        worker_group.execute(_join, rendezvous, backend_config)


def _load(setup: WorkerSetup) -> None:
    channel = RayChannel(setup.mailbox, setup.slot, ray.train.get_context().get_world_rank())
    context, cards = ray.get_runtime_context(), ray.get_gpu_ids()
    on_card = Place(context.get_node_id(), str(cards[0])) if cards else None
    channel.send(Placed(context.current_actor, on_card))
    show_booked_gpus(setup.has_gpu)
    if setup.launches:
        return
    # The libraries are here to stay, so no collection need look at them, now or later.
    gc.disable()
    import torch._dynamo  # noqa: F401  (the first optimizer would import it)

    gc.freeze()
    gc.enable()


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    if ":" in host:
        host = f"[{host}]"
    with socket.socket() as unused:
        unused.bind(("", 0))
        return f"tcp://{host}:{unused.getsockname()[1]}"


def interface_of(address: str) -> str | None:
    """Return the network interface that has an address."""
    wanted = "127.0.0.1" if address.startswith("127.") else address
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == wanted for entry in addresses):
            return str(name)
    return None


def _join(rendezvous: str, config: ProcessGroupConfig) -> None:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        NODE_RANK=str(context.get_node_rank()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
    )
    # Or else Gloo takes the address of the host's name, which on Ubuntu is 127.0.1.1.
    if interface := interface_of("127.0.0.1" if config.folder else ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # not just as a prefix
    if config.setup.launches:
        return
    import torch

    # With both, CPU tensors work too, as `train.device: cpu` on a worker with a GPU needs.
    on_gpu = config.backend == "nccl" and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    timeout = timedelta(seconds=config.timeout)
    torch.distributed.init_process_group(backend, rendezvous, timeout, size, rank)
