"""Decides for each call whether a graph may stand in for it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import is_
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fastdil import backends, torch_private
from fastdil.checks import Lengths
from fastdil.modules.snapshot import Snapshot
from fastdil.operators import are_plain
from fastdil.replay import known
from fastdil.replay.capture import LOCK, Results, Uncapturable
from fastdil.replay.graphs import Function, Graphs

DEVICE_TYPE = "cuda"
MAX_FRAMES = 2**17  # of a batch. With more, the GPU is slower than Python, so a graph would only hold memory
# A capture costs many steps. After 4 changes in a row, each within 4 calls of the last, graphs pause.
_CHANGES, _FEW_CALLS, _PAUSE = 4, 4, 200


class Replayer:
    """`graphs` is the argument of `TrainStep` and `freeze`, and `caller` is the name of one of those."""

    def __init__(self, caller: str, graphs: bool | None, follows_changes: bool = True) -> None:
        if not isinstance(graphs, bool | None):
            raise TypeError(f"graphs must be None, True or False, got {graphs!r}")
        self.caller, self.choice, self.follows_changes = caller, graphs, follows_changes
        self.notice, self.replays = partial(_notice_once, caller, []), 0
        self._graphs: Graphs | None = None
        self._roots: Sequence[Any] = ()  # the model, any criterion, and the trained parameters
        self._snapshot: Snapshot | None = None
        self._calls = self._changes = self._pause = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self.caller, self.choice, self.follows_changes)

    def applies_to(self, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and backends.device_type(x) == DEVICE_TYPE
            and self.choice is not False
            and not torch.compiler.is_compiling()
            and x.dim() == 3
            and x.numel() > 0
            and x.shape[0] * x.shape[2] <= MAX_FRAMES
            and not torch.cuda.is_current_stream_capturing()
        )

    def run(
        self,
        function: Function,
        roots: Sequence[Any],
        options: Hashable,
        sequences: Sequence[Tensor],
        lengths: Lengths | None,
        is_masked: bool,
    ) -> Results | None:
        """`function` depends on `roots` and `options`. None means that the caller must run it plainly."""
        device = sequences[0].device
        with LOCK:
            if self._pause:
                self._pause -= 1
                return None
            try:
                self._follow(roots, device)
                if self._graphs is not None:
                    pads = self._honours_lengths and not is_masked  # padding would change a mask's result
                    results = self._graphs.run(
                        function, sequences, lengths, (options, _settings(device)), pads
                    )
                    self.replays += self._graphs.has_replayed
                    return results
            except (TypeError, ValueError):
                return None  # the plain run names the mistake, in the caller's own shapes
            except torch.OutOfMemoryError:
                self._stop("the graphs and their copy of the input do not fit in memory", _PAUSE)
            except Uncapturable as error:
                self._stop(str(error), 0)
            return None

    def _stop(self, reason: str, pause: int) -> None:
        """Frees the graphs for `pause` calls, or else until the model changes."""
        self._graphs, self._pause, self._snapshot = None, pause, None if pause else self._snapshot
        self.notice(reason)

    def _follow(self, roots: Sequence[Any], device: torch.device) -> None:
        """Starts again whenever anything has changed that a graph holds as a constant."""
        self._calls += 1
        if self._snapshot is not None and (
            not self.follows_changes or (are_same(roots, self._roots) and self._snapshot.is_current())
        ):
            return
        self._changes = self._changes + 1 if self._calls <= _FEW_CALLS else 0
        if self._changes > _CHANGES:
            self._calls = _FEW_CALLS
            self._stop("its attributes keep changing", _PAUSE)
            return
        self._calls, self._roots, self._graphs, self._tree = 0, roots, None, _as_module(roots)
        self._snapshot, tensors = Snapshot(self._tree), []
        for module in self._tree.modules():
            if reason := known.obstacle(module, trusts_users_code=bool(self.choice)):
                raise Uncapturable(reason)
            tensors += [*module.parameters(False), *module.buffers(False), *known.attributes(module)]
        trained = [root for root in roots if isinstance(root, Tensor)]
        state = _checked_state({one for one in tensors if isinstance(one, Tensor)}, set(trained), device)
        self._honours_lengths = all(known.honours_lengths(root) for root in roots if callable(root))
        self._graphs = Graphs(device, state, partial(_is_free_to_capture, trained, self.notice))


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def call_obstacle(sequences: Sequence[Any]) -> str | None:
    """Why this call cannot be replayed, whatever the model."""
    if torch_private.is_intercepted():
        return "a mode of torch, such as anomaly detection or saved-tensor hooks, must see each operation"
    if not are_plain(sequences) or any(
        one is None or one.device != sequences[0].device or one.requires_grad for one in sequences
    ):
        return "its inputs must be plain tensors on one device that require no gradient"
    return None


def _settings(device: torch.device) -> Hashable:
    """The settings by which torch and fastdil choose kernels."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return device, autocast, backends.chosen(), torch_private.kernel_settings()


def _as_module(roots: Sequence[Any]) -> nn.Module:
    """One module that holds them all, so that one snapshot covers them."""
    tree = nn.ModuleList(root for root in roots if isinstance(root, nn.Module))
    others = [root for root in roots if not isinstance(root, nn.Module)]
    vars(tree).update(others=others, keywords=[root.keywords for root in others if type(root) is partial])
    return tree


def _notice_once(caller: str, given: list[str], reason: str) -> None:
    if not given:
        given.append(reason)
        warnings.warn(f"fastdil.{caller} runs without CUDA graphs, so more slowly: {reason}", stacklevel=5)


def _checked_state(tensors: set[Tensor], trained: set[Tensor], device: torch.device) -> list[Tensor]:
    """Aliases of the tensors. While these live, no other tensor can take an address that a graph holds."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or not torch_private.has_ordinary_memory(tensor):
            raise Uncapturable(f"it uses a tensor of class {type(tensor).__name__} with no plain memory")
        if tensor.device != device:
            raise Uncapturable(f"it uses a tensor on {tensor.device}, and its input is on {device}")
        if tensor.requires_grad and tensor not in trained:
            raise Uncapturable("a tensor requires a gradient, but the optimizer does not have it")
    return [tensor.detach() for tensor in tensors]


def _is_free_to_capture(trained: Sequence[Tensor], notice: Callable[[str], None]) -> bool:
    """An autograd graph that is still alive ties a parameter's gradient to a stream that is not capturing.

    Such a graph also keeps the parameter's accumulation node alive, so a mark on that node lasts.
    """
    for parameter in trained:
        if parameter.requires_grad:
            cast(Any, get_gradient_edge(parameter).node).metadata["fastdil"] = True
            if cast(Any, get_gradient_edge(parameter).node).metadata:
                notice("an earlier loss or output of the model is still alive: delete or detach it")
                return False
    return True
