"""Traced graphs that run in the interpreter, for tests that need no C++ compiler."""

import torch

from orchestrator.training import inductor


class Interpreted:
    calls = 0

    def __init__(self, trace):
        self.trace, self.layout = trace, trace.layout

    def __call__(self, inputs, dropout_rates):
        Interpreted.calls += 1
        drawn = [draw(dropout_rates) for draw in self.trace.draws]
        with torch.no_grad():
            return self.trace.graph(*inputs, *drawn, *self.trace.constants)


def interpret_kernels(monkeypatch):
    """Returns the list that gets each traced graph."""
    graphs = []

    def interpreted(key, computation):
        trace = inductor._trace(computation)
        graphs.append(trace.graph)
        return Interpreted(trace)

    monkeypatch.setattr(inductor, "_load_or_build", interpreted)
    monkeypatch.setattr(inductor, "_kernels", {})
    monkeypatch.setattr(Interpreted, "calls", 0)
    return graphs
