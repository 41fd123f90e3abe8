"""The optimiser's part of a step."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer

from fastdil import torch_private
from fastdil.replay.capture import LOCK, Results, Uncapturable, checked_capture
from fastdil.replay.replayer import are_same
from fastdil.spec import KERNEL_DTYPES


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_own_zero_grad(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad


def ordinary_update(optimizer: Optimizer) -> None:
    """On the CPU, Adam's default loop is in Python. `foreach` gives the same bits sooner."""
    groups = [group for group in _open_groups(optimizer) if not isinstance(group["lr"], Tensor)]
    with _overridden(groups, [{"foreach": True}] * len(groups)):
        optimizer.step()


class ReplayedUpdate:
    """Replays Adam and AdamW, with the learning rates in tensors. Any other optimiser takes its own step.

    The first update under given settings runs plainly, which gives the same bits, and the second is captured.
    """

    def __init__(self) -> None:
        self.graph: Any = None
        self._known: Any = None  # `_describe`, after the last plain update
        self._gradients: Sequence[Tensor | None] = ()
        self._written: list[Tensor] = []  # kept alive, so that no other tensor takes their addresses
        self._rates: list[Tensor] = []
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedUpdate, ()

    def __call__(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: Sequence[Tensor | None]
    ) -> None:
        if type(optimizer) not in (Adam, AdamW) or torch_private.has_step_hooks(optimizer):
            optimizer.step()
        elif are_same(gradients, self._gradients) and _describe(optimizer, parameters) == self._known:
            self._replay(optimizer)
        elif _fuse(optimizer, parameters):
            self.graph, self._gradients = None, gradients
            self._rates = [parameters[0].new_zeros((), dtype=torch.float32) for _ in optimizer.param_groups]
            self._load_rates(optimizer)
            self._step(optimizer)
            self._known = _describe(optimizer, parameters)
            self._written = [tensor.detach() for tensor in _written(optimizer, parameters)]
        else:
            optimizer.step()

    def _replay(self, optimizer: Optimizer) -> None:
        self._load_rates(optimizer)
        with LOCK:
            if self.graph is None and not self._has_failed:
                step, pool = partial(self._step, optimizer), torch.cuda.graph_pool_handle()
                try:
                    self.graph, _ = checked_capture(
                        step, self._rates[0].device, pool, self._written, tolerance=0
                    )
                except Uncapturable as error:
                    self._has_failed = True
                    warnings.warn(f"fastdil.TrainStep does not replay the optimizer: {error}", stacklevel=4)
            if self.graph is None:
                self._step(optimizer)
            else:
                self.graph.replay()

    def _load_rates(self, optimizer: Optimizer) -> None:
        for rate, group in zip(self._rates, optimizer.param_groups, strict=True):
            rate.fill_(group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"])

    def _step(self, optimizer: Optimizer) -> Results:
        # Adam needs `capturable` during a capture, and warns if it is set outside one.
        capturing = torch.cuda.is_current_stream_capturing()
        with _overridden(
            optimizer.param_groups, [{"lr": rate, "capturable": capturing} for rate in self._rates]
        ):
            optimizer.step()
        return Results(None, self._written)


def _written(optimizer: Optimizer, parameters: list[Tensor]) -> list[Tensor]:
    return [*parameters, *chain.from_iterable(map(dict.values, optimizer.state.values()))]


def _describe(optimizer: Optimizer, parameters: list[Tensor]) -> Any:
    """All that a graph of the update holds fixed. Reading it is much quicker than `optimizer.step()`."""
    groups = [
        group | {"lr": None, "params": len(group["params"]), "betas": tuple(group["betas"])}
        for group in optimizer.param_groups
    ]
    return vars(optimizer).get("step"), groups, list(map(Tensor.data_ptr, _written(optimizer, parameters)))


def _fuse(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    """Switches to `fused=True` where the user has left the choice to torch. Returns whether all is fused."""
    groups, open_groups = optimizer.param_groups, _open_groups(optimizer)
    if (
        len(open_groups) + sum(bool(group["fused"]) for group in groups) < len(groups)
        or any(isinstance(beta, Tensor) for group in groups for beta in group["betas"])
        or not all(one.dtype in KERNEL_DTYPES and one.is_contiguous() for one in parameters)
        or not all(isinstance(one, Tensor) for one in _written(optimizer, parameters))
    ):
        return False
    for group in open_groups:
        group["fused"] = True
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                state["step"] = state["step"].to(parameter.device, torch.float32)
    return True


def _open_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The groups of an Adam whose user left the choice of implementation to torch."""
    if type(optimizer) not in (Adam, AdamW):
        return []
    return [
        group
        for group in optimizer.param_groups
        if group["foreach"] is None
        and group["fused"] is None
        and not group["differentiable"]
        and not isinstance(group["betas"][0], Tensor)
        and set(map(type, group["params"])) <= {nn.Parameter}
    ]


@contextmanager
def _overridden(groups: Sequence[dict[str, Any]], settings: Sequence[dict[str, Any]]) -> Iterator[None]:
    earlier = [{name: group[name] for name in own} for group, own in zip(groups, settings, strict=True)]
    try:
        for group, own in zip(groups, settings, strict=True):
            group.update(own)
        yield
    finally:
        for group, own in zip(groups, earlier, strict=True):
            group.update(own)
