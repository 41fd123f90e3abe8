"""Tells a swapped module's `forward` from one that somebody else has put there."""

from types import MethodType

from torch import nn


def is_swapped(module: nn.Module) -> bool:
    forward = module.forward
    return (
        type(forward) is MethodType
        and forward.__self__ is module
        and getattr(forward.__func__, "swapped", None) is forward.__func__
    )


def runs_class_forward(module: nn.Module) -> bool:
    return "forward" not in module.__dict__ or is_swapped(module)
