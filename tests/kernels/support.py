"""Counts launches, compiles ahead of time and traces the interpreter, for tests without a GPU."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

import fastdil
from tests.kernels.ahead_of_time import CHIPS


def step(model, batch, length, with_lengths=False):
    lengths = [length] * batch if with_lengths else None
    model.zero_grad()
    logits = model(torch.empty(batch, 2048, length), lengths=lengths)
    fastdil.SegmentationLoss()(
        logits, torch.zeros(batch, length, dtype=torch.int64), lengths=lengths
    ).backward()


class TorchLaunches(TorchDispatchMode):
    """Counts torch's own operators that write memory, inside fastdil's operators too."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastdil":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        free = op.is_view or any(word in op.name() for word in ("empty", "_local_scalar", "aminmax"))
        self.count += not free
        return op(*args, **(kwargs or {}))


def compiled_kernels(architecture, scenario):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", str(architecture), scenario]
    run = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]


def assert_fit(architecture, scenario):
    kernels = compiled_kernels(architecture, scenario)
    attending = [
        kernel for kernel in kernels if kernel["name"].startswith(("attend_", "window_fwd", "window_bwd"))
    ]
    assert {kernel["tensor_cores"] for kernel in attending} == {True}
    assert not [kernel for kernel in kernels if kernel["shared"] > CHIPS[architecture].shared_memory]
    assert not [kernel for kernel in kernels if kernel["atomics"]]
    if scenario != "attention-wide":
        assert not [kernel for kernel in kernels if kernel["spilled"]]


def storages(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from storages(arg)
        elif isinstance(arg, torch.Tensor):
            yield arg.untyped_storage()


def check_launch(args, reads, writes):
    """`reads` and `writes` map each program to the addresses that it touched."""
    reads, writes = (
        {key: np.unique(np.concatenate(parts)) for key, parts in log.items()} for log in (reads, writes)
    )
    touched = np.concatenate([*reads.values(), *writes.values()])
    inside = np.zeros(len(touched), bool)
    for storage in storages(args):
        inside |= (touched >= storage.data_ptr()) & (touched < storage.data_ptr() + storage.nbytes())
    assert inside.all(), "an access is out of bounds"
    written = np.concatenate(list(writes.values()))
    assert len(np.unique(written)) == len(written), "two programs write one address"
    for program, addresses in reads.items():
        foreign = np.setdiff1d(addresses, writes.get(program, addresses[:0]), assume_unique=True)
        assert not np.isin(foreign, written).any(), "a program reads what another writes"


@contextmanager
def checked_launches():
    reads, writes, checked = defaultdict(list), defaultdict(list), set()
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, run = builder.create_masked_load, builder.create_masked_store, executor.__call__

    def traced_load(self, pointers, mask, *rest):
        reads[self.grid_idx].append(pointers.data[mask.data.astype(bool)])
        return load(self, pointers, mask, *rest)

    def traced_store(self, pointers, value, mask, *rest):
        writes[self.grid_idx].append(pointers.data[mask.data.astype(bool)])
        return store(self, pointers, value, mask, *rest)

    def checked_run(self, *args):
        reads.clear()
        writes.clear()
        run(self, *args)
        check_launch(args, reads, writes)
        checked.add(self.fn.__name__)

    with (
        mock.patch.multiple(builder, create_masked_load=traced_load, create_masked_store=traced_store),
        mock.patch.object(executor, "__call__", checked_run),
    ):
        yield checked
