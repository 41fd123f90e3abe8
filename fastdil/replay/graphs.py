"""The graphs of one function: one for each shape of input, all on the same memory."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from threading import local
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import checks, torch_private
from fastdil.checks import Lengths
from fastdil.replay.capture import Results, capture, checked_capture

MAX_GRAPHS = 64
SHORTEST_BUCKET = 256  # below this a step takes the same time at any length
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
        self._thread = local()  # each needs a plain run first: no capture can set up its cuDNN and cuBLAS
        self.has_replayed = False  # in the last call

    def run(
        self,
        function: Function,
        sequences: Sequence[Tensor],
        lengths: Lengths | None,
        options: Hashable,
        along_frames: Sequence[bool] | None,
    ) -> Results:
        """Pads to a bucket if `along_frames` is given. It says which outputs then have padding to cut."""
        x, padded = sequences[0], along_frames is not None
        frames = x.shape[-1]
        shapes = [(*one.shape[:-1], bucket(frames)) if padded else one.shape for one in sequences]
        if padded or lengths is not None:
            shapes.append((len(x),))
        transposed = x.stride(-2) == 1 and x.stride(-1) != 1  # kept, since to copy it across is slow
        key = (options, transposed, *shapes)
        self._follow_stream()
        known = self._graphs.get(key)
        inputs = known.inputs if known else self._inputs(sequences, shapes, transposed)
        for buffer, given in zip(inputs, sequences, strict=False):
            if padded:
                buffer[..., :frames].copy_(given)
                buffer[..., frames:].zero_()  # as in the rehearsal, and not what an earlier video left
            else:
                buffer.copy_(given)
        if lengths is not None:
            inputs[-1].copy_(_checked_lengths(x, lengths))
        elif padded:
            inputs[-1].fill_(frames)

        if known is None:
            known = self._first_run(function, key, inputs, len(sequences))
        self.has_replayed = known.graph is not None
        if self.has_replayed:
            known.graph.replay()
        cut = along_frames or [False] * len(known.leaves)
        leaves = [_copied(leaf, frames, one) for leaf, one in zip(known.leaves, cut, strict=True)]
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
                    # The pool starts again too: its blocks are now too small, and would only add up.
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
    def _first_run(self, function: Function, key: Hashable, inputs: list[Tensor], count: int) -> _Graph:
        def run() -> Results:
            return function(inputs[:count], inputs[count] if len(inputs) > count else None)

        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        if key not in self._seen or len(self._graphs) >= MAX_GRAPHS or not self._before_capture():
            graph, results = None, run()
        elif hasattr(self._thread, "is_checked"):
            graph, results = capture(run, self._device, self._pool)
        else:
            state = [*self._state, *inputs]
            graph, results = checked_capture(run, self._device, self._pool, state, _CHECK_TOLERANCE)
            self._thread.is_checked = True
        self._seen.add(key)
        done = _Graph(graph, inputs, *torch_private.pytree.tree_flatten(results.outputs), results.shared)
        if graph is not None:
            self._graphs[key] = done
        return done


def _checked_lengths(x: Tensor, lengths: Lengths) -> Any:
    """The kernels check them only against the bucket."""
    uploaded = checks.checked_padding(x, None, lengths)[1]
    if isinstance(lengths, Tensor):
        checks.assert_length_values(lengths, x.shape[-1])
    return uploaded


def _copied(leaf: Any, frames: int, is_padded: bool) -> Any:
    if is_padded:
        return leaf[..., :frames].clone(memory_format=torch.contiguous_format)
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
