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

LOCK = RLock()  # a process can capture only one graph at a time, and graphs share their input buffers
_failed_graphs: list[Any] = []  # never freed, because torch's allocators keep pointers to them


class Uncapturable(Exception):
    """Its message is the reason, for the user."""


class Results(NamedTuple):
    outputs: Any  # a tree of tensors, which the next replay overwrites
    shared: Sequence[Tensor | None] = ()  # tensors outside the graph that it writes, such as gradients


@cache
def _side_stream(device: torch.device) -> Any:
    """The default stream cannot capture, and graphs share a pool's memory only if they share a stream."""
    return torch.cuda.Stream(device)


def capture(function: Callable[[], Results], device: torch.device, pool: Any) -> tuple[Any, Results]:
    """Runs the function's Python, but none of its work on the device. It must have run before."""
    torch.cuda.synchronize(device)  # a new capture overwrites the random state that running graphs read
    torch.cuda.empty_cache()  # the pool cannot use cached memory
    collecting = gc.isenabled()
    gc.disable()  # freeing an older graph would end this capture
    try:
        _capture_nothing(device)
        graph, results = _record(function, device, pool)
    except Exception as error:
        with suppress(Exception):
            _capture_nothing(device)  # a failure may leave torch's random generator in capture mode
        raise Uncapturable(f"the capture failed: {error.__context__ or error}") from None
    finally:
        if collecting:
            gc.enable()
    for leaf in torch_private.pytree.tree_leaves(results.outputs):
        if not isinstance(leaf, Tensor | None):
            raise Uncapturable(f"its output holds a {type(leaf).__name__}")
    return graph, results


def _capture_nothing(device: torch.device) -> None:
    """Freeing any graph frees its stream's cuBLAS workspace, whose address other graphs may hold.

    So a trivial graph is freed before each capture, which then allocates a workspace in its own pool.
    """
    _record(lambda: Results(torch.zeros(1, device=device)), device, torch.cuda.graph_pool_handle())


def _record(function: Callable[[], Results], device: torch.device, pool: Any) -> tuple[Any, Results]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream(device)):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            try:
                return graph, function()
            finally:
                graph.capture_end()
        except BaseException:
            _release(graph, device, pool)
            raise


def _release(graph: Any, device: torch.device, pool: Any) -> None:
    """Frees the pool of a failed capture, because ordinary steps now need that memory."""
    _failed_graphs.append(graph)
    with suppress(RuntimeError):
        torch_private.stop_allocating_to_pool(device.index, pool)
    with suppress(RuntimeError):
        try:
            graph.pool()
        except RuntimeError:  # the capture never ended, and then `reset` keeps the pool up to torch 2.13.0
            if torch.__version__ < "2.13.1":
                torch_private.release_pool(device.index, pool)
        graph.reset()


def checked_capture(
    function: Callable[[], Results],
    device: torch.device,
    pool: Any,
    state: Sequence[Tensor],
    tolerance: float,
    load_inputs: Callable[[], None] = lambda: None,
) -> tuple[Any, Results]:
    """`capture`, if a replay agrees with a plain run. Neither changes `state` or the random state."""
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state(device)
    copies = [(tensor.data, tensor.data.clone()) for tensor in state]

    def restore() -> None:
        load_inputs()
        torch.set_rng_state(on_host)
        torch.cuda.set_rng_state(on_device, device)
        for tensor, values in copies:
            if not torch.allclose(tensor, values, rtol=0, atol=0, equal_nan=True):
                tensor.copy_(values)

    side, current = _side_stream(device), torch.cuda.current_stream(device)
    try:
        side.wait_stream(current)
        with torch.cuda.stream(side):  # this also sets up cuDNN and cuBLAS for that stream
            expected = _flattened(function())
        current.wait_stream(side)
        graph, results = capture(function, device, pool)
        for tensor in results.shared:
            if tensor is not None:
                tensor.zero_()  # or what the plain run left there would pass the check
        restore()
        graph.replay()
        if not all(_is_close(*pair, tolerance) for pair in zip(_flattened(results), expected, strict=True)):
            raise Uncapturable("a replay gave other results than an ordinary run")
    finally:
        current.wait_stream(side)
        restore()
    return graph, results


def _flattened(results: Results) -> list[Tensor]:
    """A copy of each output, and one of all shared tensors together, since one gradient may be all noise."""
    groups = [*([leaf] for leaf in torch_private.pytree.tree_leaves(results.outputs)), results.shared]
    flat = [[one.flatten() for one in group if isinstance(one, Tensor)] for group in groups]
    return [torch.cat(group) for group in flat if group]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    finite = expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return False
    error, size = (torch.where(finite, x, 0).double().norm() for x in (actual.double() - expected, expected))
    return bool(error <= tolerance * size)
