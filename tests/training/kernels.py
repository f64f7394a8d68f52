"""Traced graphs that run in the interpreter, for tests that need no C++ compiler."""

import torch

from orchestrator.training import inductor


class Interpreted:
    calls = 0

    def __init__(self, graph, layout):
        self.graph, self.layout = graph, layout

    def __call__(self, inputs):
        Interpreted.calls += 1
        with torch.no_grad():
            return self.graph(*inputs)


def interpret_kernels(monkeypatch):
    """Returns the list that gets each traced graph."""
    graphs = []

    def interpreted(key, function, inputs, least):
        graph, layout = inductor._trace(function, inputs)
        graphs.append(graph)
        return Interpreted(graph, layout)

    monkeypatch.setattr(inductor, "_load_or_build", interpreted)
    monkeypatch.setattr(inductor, "_kernels", {})
    monkeypatch.setattr(Interpreted, "calls", 0)
    return graphs
