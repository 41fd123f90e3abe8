"""Captures a function as a CUDA graph, and checks that graph against a plain run."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import torch_private

LOCK = RLock()  # a process may capture only one graph at a time, and graphs share their input buffers
_failed_graphs: list[Any] = []  # torch's allocators keep pointers to them


class Uncapturable(Exception):
    """Its message is the reason, for the user."""


class Results(NamedTuple):
    outputs: Any  # a tree of tensors, which the next replay overwrites
    shared: Sequence[Tensor | None] = ()  # tensors outside the graph that it writes, such as gradients

    def copy(self) -> "Results":
        return torch_private.pytree.tree_map_only(Tensor, Tensor.clone, self)

    def has_nan(self) -> bool:
        leaves = torch_private.pytree.tree_leaves(self.outputs)
        return any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in leaves)

    def agrees_with(self, expected: "Results", tolerance: float) -> bool:
        """By relative error in norm. `shared` counts as one tensor, since one gradient may be all noise."""
        (mine, tree), (theirs, their_tree) = (
            torch_private.pytree.tree_flatten(one) for one in (self, expected)
        )
        if tree != their_tree or [getattr(a, "shape", a) for a in mine] != [
            getattr(b, "shape", b) for b in theirs
        ]:
            return False
        pairs, count = list(zip(mine, theirs, strict=True)), len(mine) - len(self.shared)
        groups = [*([pair] for pair in pairs[:count]), pairs[count:]]
        return all(_is_close(group, tolerance) for group in groups)


def _is_close(pairs: Sequence[tuple[Any, Any]], tolerance: float) -> bool:
    tensors = [pair for pair in pairs if isinstance(pair[0], Tensor)]
    if not tensors:
        return True
    mine, theirs = (
        torch.cat([one.flatten() for one in side]).double() for side in zip(*tensors, strict=True)
    )
    finite = theirs.isfinite()
    error, size = (torch.where(finite, values, 0).norm() for values in (mine - theirs, theirs))
    return torch.equal(mine.isfinite(), finite) and bool(error <= tolerance * size)


def remember(tensors: Sequence[Tensor], device: torch.device) -> Callable[[], None]:
    """Returns a function that puts back these tensors' values and torch's random state."""
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state(device)
    pairs = [(one.data, one.data.clone()) for one in tensors]

    def restore() -> None:
        torch.set_rng_state(on_host)
        torch.cuda.set_rng_state(on_device, device)
        for tensor, values in pairs:
            if not torch.allclose(tensor, values, rtol=0, atol=0, equal_nan=True):
                tensor.copy_(values)

    return restore


@cache
def _side_stream(device: torch.device) -> Any:
    """The default stream cannot capture, and graphs share a pool's memory only if they share a stream."""
    return torch.cuda.Stream(device)


def capture(function: Callable[[], Results], device: torch.device, pool: Any) -> tuple[Any, Results]:
    """Runs the function's Python, but none of its work on the device. It must have run before."""
    graph, stream, collecting = torch.cuda.CUDAGraph(), _side_stream(device), gc.isenabled()
    torch.cuda.synchronize(device)  # to begin a capture overwrites the random state that running graphs read
    _capture_nothing(device)
    gc.disable()  # to free an older graph would end this capture
    try:
        # The outer context restores the stream, which `torch.cuda.graph` fails to do after an error.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "thread_local"):
            results = function()
    except BaseException as error:
        _recover(graph, device, pool)
        if isinstance(error, Exception):
            raise Uncapturable(f"the capture failed: {error}") from None
        raise
    finally:
        if collecting:
            gc.enable()
    return graph, results


def _recover(graph: Any, device: torch.device, pool: Any) -> None:
    """After a failure, some versions of torch leave the allocator and the random generator capturing."""
    _failed_graphs.append(graph)
    with suppress(RuntimeError):
        torch_private.stop_allocating_to_pool(device.index, pool)
    _capture_nothing(device)
    with suppress(RuntimeError):
        graph.reset()  # frees its pool: ordinary steps now need that memory


def _capture_nothing(device: torch.device) -> None:
    """Makes a graph on the side stream, and frees it.

    Recent versions of torch then free that stream's cuBLAS workspace, although other graphs may hold its
    address. Doing so before each capture makes the graph allocate one in its own pool, where it stays valid.
    """
    with torch.cuda.stream(_side_stream(device)):
        trivial = torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        trivial.capture_end()


def checked_capture(
    function: Callable[[], Results],
    device: torch.device,
    pool: Any,
    state: Sequence[Tensor],
    tolerance: float,
) -> tuple[Any, Results]:
    """`capture`, if a replay agrees with a plain run. Neither changes `state` or the random state."""
    restore, side, current = remember(state, device), _side_stream(device), torch.cuda.current_stream(device)
    try:
        side.wait_stream(current)
        with torch.cuda.stream(side):  # which also sets up the libraries for that stream
            expected = function().copy()
        current.wait_stream(side)
        graph, results = capture(function, device, pool)
        for tensor in results.shared:
            if tensor is not None:
                tensor.zero_()  # or it would pass on what the plain run left
        restore()
        graph.replay()
        if not results.agrees_with(expected, tolerance):
            raise Uncapturable("a replay gave other results than an ordinary run")
    finally:
        restore()
    return graph, results
