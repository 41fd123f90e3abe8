"""The graphs of one function: one for each shape of input, all on the same memory."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from threading import local
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastdil import checks, torch_private
from fastdil.checks import Lengths
from fastdil.replay.capture import Results, capture, checked_capture

MAX_GRAPHS = 64
SHORTEST_BUCKET = 256  # a shorter video is no quicker
_CHECK_TOLERANCE = 5e-3  # cuDNN's gradients are not repeatable

Function = Callable[[Sequence[Tensor], Any], Results]  # takes the sequences and their lengths


def bucket(frames: int) -> int:
    """The next of 256, 320, 384, 448, 512, 640 and so on: at most a quarter more."""
    step = 1 << max(frames.bit_length() - 3, 0)
    return max(-(-frames // step) * step, SHORTEST_BUCKET)


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    leaves: list[Any]  # of the outputs
    tree: Any
    shared: Sequence[Tensor | None]


class Graphs:
    """A shape's first call runs plainly on the graphs' input buffers, and its second is captured.

    Both give the same bits, so results do not depend on when a shape was first seen.
    """

    def __init__(
        self, device: torch.device, state: Sequence[Tensor], before_capture: Callable[[], bool]
    ) -> None:
        """The function may write `state`. A capture is put off while `before_capture` returns False."""
        self._device, self._state, self._before_capture = device, state, before_capture
        self._buffers: dict[tuple[int, torch.dtype], Tensor] = {}  # flat, as large as the largest input
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._pool: Any = None
        self._stream: Any = None
        self._thread = local()  # each thread runs plainly first, to set up its cuDNN and cuBLAS
        self.has_replayed = False  # in the last call

    def run(
        self,
        function: Function,
        sequences: Sequence[Tensor],
        lengths: Lengths | None,
        options: Hashable,
        pads: bool,
    ) -> Results:
        """With `pads`, the sequences are padded to a bucket, and the outputs are cut back."""
        x, frames = sequences[0], sequences[0].shape[-1]
        pads = pads and all(one.dim() > 1 and one.shape[-1] == frames for one in sequences)
        shapes = [(*one.shape[:-1], bucket(frames)) if pads else one.shape for one in sequences]
        if pads or lengths is not None:
            shapes.append((len(x),))
        transposed = x.stride(-2) == 1 and x.stride(-1) != 1  # kept, because a transposing copy is slow
        key = (options, transposed, *shapes, *(one.dtype for one in sequences))
        self._follow_stream()
        known = self._graphs.get(key)
        inputs = known.inputs if known else self._inputs(sequences, shapes, transposed)
        load = partial(_load, inputs, sequences, lengths, pads)
        load()
        if known is None:
            given = inputs[: len(sequences)], inputs[-1] if len(inputs) > len(sequences) else None
            known = self._first_run(partial(function, *given), key, inputs, load)
        self.has_replayed = known.graph is not None
        if self.has_replayed:
            known.graph.replay()
        leaves = [_copied(leaf, frames if pads else None) for leaf in known.leaves]
        return Results(torch_private.pytree.tree_unflatten(leaves, known.tree), known.shared)

    def _follow_stream(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and stream.cuda_stream != self._stream.cuda_stream:
            stream.wait_stream(self._stream)
            for buffer in self._buffers.values():
                buffer.record_stream(stream)
        self._stream = stream

    @torch.inference_mode(False)
    def _inputs(self, sequences: Sequence[Tensor], shapes: Sequence[Any], transposed: bool) -> list[Tensor]:
        views = []
        for index, shape in enumerate(shapes):
            dtype = sequences[index].dtype if index < len(sequences) else torch.int64
            buffer = self._buffers.get((index, dtype))
            if buffer is None or len(buffer) < prod(shape):
                if buffer is not None:
                    # This frees the pool too, whose blocks are too small for the new shape.
                    self._graphs.clear()
                buffer = self._buffers[index, dtype] = torch.zeros(
                    prod(shape), dtype=dtype, device=self._device
                )
            flat = buffer[: prod(shape)]
            views.append(
                flat.view(shape[0], shape[2], -1).mT if transposed and not index else flat.view(shape)
            )
        return views

    @torch.inference_mode(False)
    def _first_run(
        self, run: Callable[[], Results], key: Hashable, inputs: list[Tensor], load: Callable[[], None]
    ) -> _Graph:
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        if key not in self._seen or len(self._graphs) >= MAX_GRAPHS or not self._before_capture():
            graph, results = None, run()
        elif hasattr(self._thread, "is_checked"):
            graph, results = capture(run, self._device, self._pool)
        else:
            graph, results = checked_capture(
                run, self._device, self._pool, self._state, _CHECK_TOLERANCE, load
            )
            self._thread.is_checked = True
        self._seen.add(key)
        leaves, tree = torch_private.pytree.tree_flatten(results.outputs)
        done = _Graph(graph, inputs, leaves, tree, results.shared)
        if graph is not None:
            self._graphs[key] = done
        return done


def _load(inputs: Sequence[Tensor], sequences: Sequence[Tensor], lengths: Lengths | None, pads: bool) -> None:
    frames = sequences[0].shape[-1]
    for buffer, given in zip(inputs, sequences, strict=False):
        (buffer[..., :frames] if pads else buffer).copy_(given)
        if pads:
            buffer[..., frames:].zero_()
    if lengths is not None:
        inputs[-1].copy_(cast(Tensor, checks.checked_padding(sequences[0], None, lengths)[1]))
        if isinstance(lengths, Tensor):  # the kernels would check them only against the bucket
            checks.assert_length_values(lengths, frames)
    elif pads:
        inputs[-1].fill_(frames)


def _copied(leaf: Any, frames: int | None) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if frames is None or leaf.shape[-1:] != (bucket(frames),):
        return leaf.clone()
    return leaf[..., :frames].clone(memory_format=torch.contiguous_format)
