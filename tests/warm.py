"""Slots on workers that outlive a job, since a TorchTrainer is five processes to start.

They run the product's own `serve`. The tests of how slots start, break and end take `real_slots`.
"""

import os
import socket
import sys
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta

import ray

from orchestrator.cluster.channel import Placed, RayChannel

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@ray.remote(num_cpus=0)
class WarmWorker:
    def serve(self, setup, rank, workers, store, timeout):
        itself = ray.get_runtime_context().current_actor
        RayChannel(setup.mailbox, setup.slot, rank).send(Placed(itself))
        import torch.distributed as dist

        from orchestrator.cluster.worker import serve

        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers))
        os.environ.update(LOCAL_WORLD_SIZE=str(workers), NODE_RANK="0")
        dist.init_process_group("gloo", store, timedelta(seconds=timeout), workers, rank)
        path = [*sys.path]
        serve(setup)
        sys.path[:] = path
        dist.destroy_process_group()


class WarmSlots:
    def __init__(self, fork_token):
        self._idle, self._fork_token = [], fork_token

    def start_slot(self, setup, shape, nodes, timeout, private):
        setup = replace(setup, fork_token=self._fork_token)
        ranks = range(shape.workers)
        workers = [self._idle.pop() if self._idle else WarmWorker.remote() for _ in ranks]
        ended = Future()

        def serve():
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    group = (shape.workers, f"file://{scratch}/store", timeout)
                    ray.get([workers[r].serve.remote(setup, r, *group) for r in ranks])
                self._idle += workers
                ended.set_result("Its workers returned.")
            except ray.exceptions.RayError as error:
                for worker in workers:
                    ray.kill(worker)
                ended.set_result(str(error))

        threading.Thread(target=serve, daemon=True).start()
        return ended
