"""Moves features from disk to the device, ahead of the model that needs them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fastdil.workflow.data.features import FeatureFile

_TORCH_FLOATS = (np.float16, np.float32, np.float64)
_GPU_CACHE_SHARE = 0.25  # of the memory that is free at the start
_GPU_THREADS = 4  # one thread copies a video more slowly than a GPU trains on it


class FeatureLoader:
    """Gives every `step`th frame of feature files. With `reuse`, a GPU keeps the files that fit."""

    def __init__(self, device: torch.device, step: int, *, reuse: bool = False) -> None:
        self.device, self.step = device, step
        self.kept: dict[FeatureFile, Tensor] = {}
        on_gpu = reuse and device.type == "cuda"
        self.room = int(_GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else 0

    def batches(self, groups: Iterable[Sequence[FeatureFile]]) -> Iterator[Tensor]:
        """Each group as padded (B,D,T) float32, while other threads read the next."""
        ahead = _GPU_THREADS if self.device.type == "cuda" else 1
        with ThreadPoolExecutor(ahead) as pool:
            pending: deque[dict[FeatureFile, Tensor | Future[Tensor]]] = deque()
            for group in groups:
                pending.append(
                    {f: self.kept[f] if f in self.kept else pool.submit(self._read, f) for f in group}
                )
                if len(pending) > ahead:
                    yield self._assemble(pending.popleft())
            while pending:
                yield self._assemble(pending.popleft())

    def _read(self, file: FeatureFile) -> Tensor:
        x = as_tensor(file.read(self.step))
        if self.device.type == "cuda":
            return torch.empty_like(x, dtype=torch.float32, pin_memory=True).copy_(x)
        # Converting is left to the main thread: a second team of OpenMP threads would slow the kernels down.
        return x

    def _assemble(self, group: dict[FeatureFile, Tensor | Future[Tensor]]) -> Tensor:
        videos = []
        for file, x in group.items():
            if isinstance(x, Future):
                x = x.result().float().to(self.device, non_blocking=self.device.type == "cuda")
                if x.nbytes <= self.room:
                    self.room -= x.nbytes
                    self.kept[file] = x
            videos.append(x)
        return pad_batch(videos)


def as_tensor(array: np.ndarray) -> Tensor:
    """Floats that share the array's memory, if torch can."""
    shareable = array.dtype in _TORCH_FLOATS and array.flags.writeable and min(array.strides) >= 0
    return torch.from_numpy(array if shareable else array.astype(np.float32))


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
