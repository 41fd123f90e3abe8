"""The small models of the ecosystem tests. Under torchrun, saves their DistributedDataParallel gradients."""

import os
import sys

import torch
from torch import distributed

import fastdil
from bench import plain

KINDS = ["own", "swapped"]


def build(kind):
    torch.manual_seed(0)
    model = (fastdil if kind == "own" else plain).MS_TCN2(2, 2, 1, 16, 6, 5).eval()
    if kind == "swapped":
        assert fastdil.swap(model).fused_layers == 4
    return model


def batch(frames=33):
    generator = torch.Generator().manual_seed(frames)
    return torch.randn(4, 6, frames, generator=generator), torch.randint(5, (4, frames), generator=generator)


def gradients(model, x, labels):
    with fastdil.use_backend("cpu"):
        fastdil.SegmentationLoss()(model(x), labels).backward()
    return {index: parameter.grad for index, parameter in enumerate(model.parameters())}


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    shard = [tensor.chunk(2)[distributed.get_rank()] for tensor in batch()]
    results = {
        kind: gradients(torch.nn.parallel.DistributedDataParallel(build(kind)), *shard) for kind in KINDS
    }
    if distributed.get_rank() == 0:
        torch.save(results, sys.argv[1])
    distributed.barrier()
    # gloo's threads can outlive the group, and abort the process if they run while Python shuts down.
    os._exit(0)
