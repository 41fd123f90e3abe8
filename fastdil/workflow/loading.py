"""Moves features from disk to the device, ahead of the model that needs them."""

import mmap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fastdil.workflow.features import FeatureFile

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

_TORCH_FLOATS = (np.float16, np.float32, np.float64)
_GPU_CACHE_SHARE = 0.25  # of the memory that is free at the start


class FeatureLoader:
    """Gives a file's every `step`th frame as (D,T) float32. With `reuse`, a GPU keeps what fits."""

    def __init__(self, device: torch.device, step: int, *, reuse: bool = False) -> None:
        self.device, self.step = device, step
        self.kept: dict[FeatureFile, Tensor] = {}
        on_gpu = reuse and device.type == "cuda"
        self.room = int(_GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else 0

    def __call__(self, file: FeatureFile) -> Tensor:
        if file in self.kept:
            return self.kept[file]
        array = file.mapped(self.step)
        x = torch.from_numpy(array if array.dtype in _TORCH_FLOATS else array.astype(np.float32))
        if self.device.type == "cpu" and x.dtype == torch.float32:
            _read_pages(array)  # the kernels take the mapping itself, with any strides
            return x
        x = upload(x, self.device, torch.float32)
        if x.nbytes <= self.room:
            self.room -= x.nbytes
            self.kept[file] = x
        return x


def _read_pages(array: np.ndarray) -> None:
    rows = array if array.strides[0] >= array.strides[1] else array.T
    rows[:, :: max(mmap.PAGESIZE // rows.strides[1], 1)].max()


def upload(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Converts and moves a host tensor without waiting for the GPU."""
    if device.type != "cuda":
        return x.to(dtype).to(device)
    return torch.empty_like(x, dtype=dtype, pin_memory=True).copy_(x).to(device, non_blocking=True)


def pad_batch(sequences: Sequence[Tensor], value: int = 0) -> Tensor:
    """Stacks (...,T) tensors. A batch of one is not copied."""
    if len(sequences) == 1:
        return sequences[0][None]
    frames = max(one.shape[-1] for one in sequences)
    batch = sequences[0].new_empty(len(sequences), *sequences[0].shape[:-1], frames)
    for row, one in zip(batch, sequences, strict=True):
        row[..., : one.shape[-1]] = one
        row[..., one.shape[-1] :] = value
    return batch


def prefetched(
    load: Callable[[Item], Loaded], items: Iterable[Item], device: torch.device
) -> Iterator[Loaded]:
    """`map`, with a few threads running ahead. Kernels on the CPU need the cores themselves."""
    ahead = 1 if device.type == "cpu" else 4
    with ThreadPoolExecutor(ahead) as pool:
        pending: deque[Future[Loaded]] = deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
