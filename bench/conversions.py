"""The two ways from a plain module to fastdil's kernels."""

from torch import nn

import fastdil


def with_weights_of(plain: nn.Module, fused: nn.Module) -> nn.Module:
    fused.load_state_dict(plain.state_dict())
    return fused


def swapped(plain: nn.Module, layers: int) -> nn.Module:
    """Refuses a partial swap, whose time would be that of something else."""
    report = fastdil.swap(plain)
    if report.fused_layers != layers:
        raise RuntimeError(f"swap fused {report.fused_layers} of {layers} layers: {report}")
    return plain
