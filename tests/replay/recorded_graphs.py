"""CUDA graphs without a GPU: a capture records operations and launches, and a replay runs those again.

Like a real graph it holds addresses and constants, runs no Python of the captured function, and does
no work while it is captured. What it allocated holds NaN until the first replay. As in torch 2.13, matrix
products share one workspace, which is freed with any graph.
"""

import math
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdil import checks
from fastdil.replay import replayer


def _aliases(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run_into(results, op, args, kwargs):
    for old, new in zip(results, _tensors(op(*args, **kwargs)), strict=True):
        old.copy_(new)


class RecordedGraph(TorchDispatchMode):
    capturing = None  # the graph whose capture is under way
    workspace = None

    def __init__(self):
        super().__init__()
        self.steps, self.undo, self.allocated = [], [], []
        self.memory = self.used_workspace = None

    def reset(self):
        type(self).workspace = None

    __del__ = reset

    def pool(self):
        return self.memory

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, op._schema
        if op.namespace == "fastdil" and "triton" in [arg for arg in args if isinstance(arg, str)]:
            with self:  # down to its allocations and launches
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.is_view or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            RecordedGraph.workspace = RecordedGraph.workspace or SimpleNamespace(pool=self.memory)
            self.used_workspace = RecordedGraph.workspace
        given = dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
        written = [
            given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write
        ]
        undeclared = [given.get("running_mean"), given.get("running_var")]
        self.undo += [(tensor.data, tensor.clone()) for tensor in _tensors([written, undeclared])]
        result = op(*args, **kwargs)
        fresh = [] if written else _aliases(_tensors(result))
        self.allocated += fresh
        again = _aliases((args, kwargs))
        self.steps.append(
            partial(op, *again[0], **again[1]) if written else partial(_run_into, fresh, op, *again)
        )
        return result

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert RecordedGraph.capturing is None
        self.memory, self.thread, self.random_state = pool, get_ident(), torch.get_rng_state()
        RecordedGraph.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        RecordedGraph.capturing = None
        torch.set_rng_state(self.random_state)
        for tensor, values in reversed(self.undo):
            tensor.copy_(values)
        for tensor in self.allocated:
            tensor.fill_(math.nan if tensor.is_floating_point() else 1)

    def replay(self):
        if (used := self.used_workspace) is not None:
            assert used is RecordedGraph.workspace or used.pool is self.memory, "its workspace has been freed"
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()


@contextmanager
def _recorded_launches():
    from fastdil.kernels.host.launch import Script

    def run(script, device, inputs, launch=Script.run):
        if RecordedGraph.capturing is None:
            launch(script, device, inputs)
            return
        with _disable_current_modes():
            RecordedGraph.capturing.steps.append(partial(launch, script, device, _aliases(inputs)))

    with mock.patch.object(Script, "run", run):
        yield


@contextmanager
def recorded_graphs(triton=False):
    """Makes TrainStep and freeze treat CPU tensors as they do CUDA ones."""
    stream = mock.Mock(name="stream")
    cuda = {
        "CUDAGraph": RecordedGraph,
        "empty_cache": lambda: None,
        "graph_pool_handle": object,
        "Stream": lambda device: stream,
        "stream": nullcontext,
        "synchronize": lambda device=None: None,
        "current_stream": lambda device: stream,
        "is_current_stream_capturing": lambda: getattr(RecordedGraph.capturing, "thread", 0) == get_ident(),
        "get_rng_state": lambda device: torch.get_rng_state(),
        "set_rng_state": lambda state, device: torch.set_rng_state(state),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(replayer, "DEVICE_TYPE", "cpu"))
        # On a GPU the kernels assert this instead.
        stack.enter_context(mock.patch.object(checks, "check_label_values"))
        stack.enter_context(mock.patch.object(checks, "check_length_values"))
        if triton:
            stack.enter_context(_recorded_launches())
        yield
