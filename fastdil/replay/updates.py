"""The optimiser's part of a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clear_gradients(optimizer: Optimizer) -> None:
    """`zero_grad()`, less its profiling and its tests of each parameter."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def ordinary_update(optimizer: Optimizer) -> None:
    """On the CPU, Adam loops over the parameters in Python. Its loop in C++ gives the same bits sooner."""
    groups = [group for group in _open_groups(optimizer) if not isinstance(group["lr"], Tensor)]
    with _overridden(groups, [{"foreach": True}] * len(groups)):
        optimizer.step()


def _open_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The groups of an Adam that leave the choice of implementation to torch, and could take any."""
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
