"""Decides for each call whether a graph may stand in for it."""

import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fastdil import backends, torch_private
from fastdil.checks import Lengths
from fastdil.operators import are_plain
from fastdil.replay.capture import LOCK, Results, Uncapturable, remember
from fastdil.replay.graphs import Graphs
from fastdil.replay.rehearsal import rehearse
from fastdil.replay.watch import Watch

DEVICE_TYPE = "cuda"
MAX_FRAMES = 2**17  # B*T. With more, the GPU takes longer than Python does, and a graph only holds memory
# After this many changes in a row, each within so few calls of the last, graphs rest for that long.
_CHANGES, _FEW_CALLS, _REST = 4, 4, 200


class Job(Protocol):
    """What a `Replayer` runs."""

    def roots(self) -> Sequence[Any]:
        """The objects that it depends on."""

    def options(self) -> Hashable:
        """Its other settings."""

    def trained(self) -> Sequence[Tensor]:
        """The tensors whose gradients it reports."""

    def ordinary(self, sequences: Sequence[Tensor], lengths: Any) -> Results: ...

    def recorded(self, sequences: Sequence[Tensor], lengths: Any) -> Results:
        """The same, with `Results.shared` at the same addresses in every call."""


def is_worth_replaying(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and backends.device_type(x) == DEVICE_TYPE
        and not torch.compiler.is_compiling()
        and x.dim() == 3
        and x.numel() > 0
        and x.shape[0] * x.shape[2] <= MAX_FRAMES
        and not torch.cuda.is_current_stream_capturing()
    )


def call_obstacle(sequences: Sequence[Any]) -> str | None:
    """Why this call cannot be replayed, whatever the model."""
    if torch_private.is_intercepted():
        return "a mode of torch, such as anomaly detection or saved-tensor hooks, must see each operation"
    if not are_plain(sequences) or any(
        one is None or one.device != sequences[0].device or one.requires_grad for one in sequences
    ):
        return "its inputs must be plain tensors on one device that require no gradient"
    return None


def _settings(device_type: str) -> Hashable:
    """Those of torch and fastdil that choose kernels."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return autocast, backends.chosen(), torch_private.kernel_settings()


class Replayer:
    def __init__(self, caller: str, follows_changes: bool = True) -> None:
        self.caller, self.follows_changes = caller, follows_changes
        self.replays = 0
        self.graphs: Graphs | None = None
        self._watch: Watch | None = None
        self._along_frames: dict[Hashable, Sequence[bool] | None] = {}  # `rehearse`, for each kind of call
        self._calls = self._changes = self._rest = 0
        self.notice = _Notice(caller)

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self.caller, self.follows_changes)

    def run(self, job: Job, sequences: Sequence[Tensor], lengths: Lengths | None) -> Results | None:
        """For a call that has passed the two tests above. None means that the caller must run the job."""
        with LOCK:
            watch = self._current_watch(job)
            if watch is None:
                return None
            if watch.obstacle is None:
                try:
                    return self._run(job, watch, sequences, lengths)
                except Uncapturable as error:
                    watch.obstacle, self.graphs = str(error), None
            self.notice(watch.obstacle)
            return None

    def _current_watch(self, job: Job) -> Watch | None:
        if self._rest:
            self._rest -= 1
            return None
        self._calls += 1
        if self._watch is not None and (not self.follows_changes or self._watch.is_current(job.roots())):
            return self._watch
        self._changes = self._changes + 1 if self._calls <= _FEW_CALLS else 0
        self._calls, self._watch, self.graphs, self._along_frames = 0, None, None, {}
        if self._changes > _CHANGES:
            self._rest = _REST
            self.notice("the Python values that it reads keep changing")
        else:
            self._watch = Watch(job.roots())
        return self._watch

    def _run(self, job: Job, watch: Watch, sequences: Sequence[Tensor], lengths: Lengths | None) -> Results:
        device, frames = sequences[0].device, sequences[0].shape[-1:]
        kinds = [(one.dtype, one.dim(), one.shape[-1:] == frames) for one in sequences]
        options = (job.options(), _settings(device.type), device, *kinds)
        if (kind := (options, lengths is None)) not in self._along_frames:
            _check_tensors(watch.tensors, job.trained(), device)
            with torch.inference_mode(False):
                restore = remember([*watch.tensors, *sequences], device)
                results = job.ordinary(sequences, lengths)
                if not watch.is_current(job.roots()):  # it has effects in Python, which cannot be undone
                    self._watch = None
                    return results
                if results.has_nan():  # which would hide what a rehearsal looks for
                    return results
                try:
                    self._along_frames[kind] = rehearse(
                        job.recorded, sequences, lengths, results.copy(), watch, restore
                    )
                finally:
                    restore()
        if self.graphs is None:
            self.graphs = Graphs(
                device, watch.tensors, partial(_is_free_to_capture, job.trained(), self.notice)
            )
        results = self.graphs.run(job.recorded, sequences, lengths, options, self._along_frames[kind])
        self.replays += self.graphs.has_replayed
        return results


class _Notice:
    def __init__(self, caller: str) -> None:
        self.caller, self.is_given = caller, False

    def __call__(self, reason: str) -> None:
        if not self.is_given:
            self.is_given = True
            warnings.warn(
                f"fastdil.{self.caller} runs without CUDA graphs, so more slowly: {reason}", stacklevel=4
            )


def _check_tensors(tensors: Sequence[Tensor], trained: Sequence[Tensor], device: torch.device) -> None:
    known = set(map(id, trained))
    for tensor in tensors:
        if tensor.device != device:
            raise Uncapturable(f"it uses a tensor on {tensor.device}, and its input is on {device}")
        if tensor.requires_grad and id(tensor) not in known:
            raise Uncapturable("a tensor requires a gradient, but the optimizer does not have it")


def _is_free_to_capture(trained: Sequence[Tensor], notice: _Notice) -> bool:
    """An autograd graph that is still alive ties a parameter's gradient to a stream that is not capturing.

    Only then does the node that accumulates the gradient outlive a look at it, and keep a mark.
    """
    for parameter in trained:
        if parameter.requires_grad:
            _marks(parameter)["fastdil"] = True
            if _marks(parameter):
                notice("an earlier loss or output of the model is still alive: delete or detach it")
                return False
    return True


def _marks(parameter: Tensor) -> Any:
    return get_gradient_edge(parameter).node.metadata
