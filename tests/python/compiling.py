"""Compiles inside the test's own process, where `torch._dynamo.reset()` stands for a restart."""

import torch


class Graphs(list):
    """A backend that notes how many symbols each graph takes."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __call__(self, graph, inputs):
        self.append(sum(isinstance(value, torch.SymInt) for value in inputs))
        return graph.forward


def run(function, *shapes, **options):
    """Restarts, calls `function` with a tensor of each shape, and returns each graph's symbols."""
    torch._dynamo.reset()
    graphs = Graphs()
    compiled = torch.compile(function, backend=graphs, **options)
    for shape in shapes:
        compiled(torch.ones(shape))
    return list(graphs)
