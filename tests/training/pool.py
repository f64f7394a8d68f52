"""Worker processes that serve many tests, since each takes seconds to import torch."""

import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

TIMEOUT_S = 120


def _serve(connection, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # Loopback.
    torch.set_num_threads(1)
    joined = None
    while True:
        workers, store, function, arguments = connection.recv()
        try:
            if store != joined:  # Otherwise the group lives on from run to run, as in a sweep.
                if joined:
                    dist.destroy_process_group()
                timeout = timedelta(seconds=TIMEOUT_S)
                dist.init_process_group("gloo", f"file://{store}", timeout, workers, rank)
                joined = store
            connection.send_bytes(pickle.dumps((function(*arguments), None)))
        except Exception:
            connection.send((None, traceback.format_exc()))


class Pool:
    def __init__(self, scratch):
        self._scratch, self._members, self._size, self._groups = scratch, [], None, 0

    def __call__(self, workers, function, *arguments):
        """Each rank's result of `function(*arguments)`, in a gloo group of that size."""
        if not self._members:
            self._start()
        if workers != self._size:
            self._size, self._groups = workers, self._groups + 1
        store = self._scratch / f"store-{self._groups}"
        connections = [connection for _, connection in self._members[:workers]]
        try:
            for connection in connections:
                # Plain pickle, as `send` would move tensors into shared memory.
                connection.send_bytes(pickle.dumps((workers, store, function, arguments)))
            return [_answer(connection) for connection in connections]
        except BaseException:
            self.close()
            raise

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        # Imported once for all workers. torch loads Dynamo with its first optimizer.
        libraries = ["orchestrator.training.loop", "torch._dynamo", "torchmetrics"]
        context.set_forkserver_preload(libraries)
        for rank in range(3):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank), daemon=True)
            with mock.patch.object(sys, "path", [str(Path(__file__).parents[2]), *sys.path]):
                process.start()  # which imports `tests`
            self._members.append((process, ours))

    def close(self):
        for process, connection in self._members:
            process.kill()
            process.join()
            connection.close()
        self._members, self._size = [], None


def _answer(connection):
    assert connection.poll(TIMEOUT_S), "A worker hangs."
    result, error = connection.recv()
    assert error is None, error
    return result
