"""Compilers for tests: one that counts torch's graphs and runs them as they are, and some that go wrong."""

import logging

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd


def start_afresh(monkeypatch):
    torch.compiler.reset()
    # With pytest's handlers on this logger, torch prints every graph for it.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


class Counting:
    """All of torch.compile but Inductor's kernels. It divides forward from backward as Inductor does."""

    def __init__(self, monkeypatch):
        self.forward, self.backward = [], []
        backend = aot_autograd(
            fw_compiler=lambda graph, _: self.lower(graph, self.forward),
            bw_compiler=lambda graph, _: self.lower(graph, self.backward),
            partition_fn=min_cut_rematerialization_partition,
        )
        start_afresh(monkeypatch)
        monkeypatch.setattr("hpcddp.backends.base.Backend.compile", lambda _, one: torch.compile(one, backend=backend))

    def lower(self, graph, graphs):
        graphs.append(graph)
        return make_boxed_func(graph)


def calls(graph, name):
    """How many operators of a graph have this in their name."""
    return sum(node.op == "call_function" and name in str(node.target) for node in graph.graph.nodes)


class Wrong(Counting):
    """In the graphs of one direction that have the operator, it makes every result 1% too large."""

    def __init__(self, monkeypatch, direction, operator):
        super().__init__(monkeypatch)
        self._graphs, self._operator = getattr(self, direction), operator

    def lower(self, graph, graphs):
        def off(*inputs):
            return [each * 1.01 if is_computed(each, inputs) else each for each in graph(*inputs)]

        def is_computed(value, inputs):
            return torch.is_tensor(value) and value.is_floating_point() and not any(value is one for one in inputs)

        return make_boxed_func(off if graphs is self._graphs and calls(graph, self._operator) else graph)


class Failing(Counting):
    """It raises for a graph of one direction, once it has compiled so many."""

    def __init__(self, monkeypatch, direction, after=0):
        super().__init__(monkeypatch)
        self._graphs, self._after = getattr(self, direction), after

    def lower(self, graph, graphs):
        if graphs is self._graphs and len(graphs) >= self._after:
            raise RuntimeError("Failed to find C compiler\nPlease specify it")
        return super().lower(graph, graphs)
