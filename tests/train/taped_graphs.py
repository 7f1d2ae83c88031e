"""A stand-in for CUDA's graphs on a CPU: it tapes a step's operators, and replays only those.

As in a real graph, Python does not run again, a capture changes nothing, and reading a value fails.
"""

from contextlib import contextmanager
from unittest.mock import MagicMock, create_autospec

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from reelcache.train.loop import graphs

READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_index = operator is torch.ops.aten.index.Tensor
        by_numbers = is_index and all(index.dtype != torch.bool for index in tensors[1:])
        if READS_VALUES & set(operator.tags) and not by_numbers:
            raise RuntimeError(f"{operator} waits for the device")
        for tensor in tensors:
            if id(tensor) not in self.made and id(tensor) not in self.before:
                self.before[id(tensor)] = tensor, tensor.detach().clone()
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, result))
        self.made |= set(map(id, tree_leaves(result)))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, value in reversed(self.before.values()):
            if not torch.equal(tensor, value):
                tensor.copy_(value)

    @torch.no_grad()
    def replay(self):
        Tape.replays += 1
        now = {}
        for operator, args, kwargs, result in self.calls:
            args, kwargs = tree_map(lambda x: now.get(id(x), x), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True)
            now.update((id(old), new) for old, new in pairs if isinstance(old, torch.Tensor))


@contextmanager
def _capturing(tape, *_):
    try:
        with torch.random.fork_rng([]), tape:
            yield
    finally:
        tape.undo()


def tape_graphs(monkeypatch):
    """Steps on a CPU go through `CudaRecorder`, whose calls must fit torch's signatures."""
    cuda = create_autospec(torch.cuda, CUDAGraph=Tape, default_generators=MagicMock())
    cuda.graph.side_effect = _capturing
    cuda.stream.return_value = torch.cuda.stream(None)
    monkeypatch.setattr(graphs, "torch", MagicMock(cuda=cuda))
    monkeypatch.setattr(graphs, "recorder_for", graphs.CudaRecorder)
    monkeypatch.setattr(Tape, "replays", 0)
