"""Other libraries' dilated networks after `fastdil.swap`, which runs them as convolutions in series."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

import fastdil
from bench.case import EAGER, MODES, Case, Settings
from bench.conversions import swapped
from bench.plain.series import GeluBlock, SeriesBlock, SingleConvBlock, forecasting_layer, network


class Network(NamedTuple):
    block: Callable[..., nn.Module]
    depth: int
    inputs: int
    width: int
    size: int  # of the kernels
    batch: int
    frames: int

    def case(self, name: str, mode: str, **fields: Any) -> Case:
        fused: dict[str, Any] = {"frozen": _Frozen} if mode == "inference" else {}
        return Case(
            name,
            mode,
            (self.frames,),
            inputs=lambda frames: (torch.randn(self.batch, self.inputs, frames),),
            plain=partial(network, *self[:5]),
            fused=fused | {"swapped": _wholly_swapped},
            **fields,
        )


def _wholly_swapped(plain: nn.Module) -> nn.Module:
    return swapped(plain, sum(isinstance(m, nn.Conv1d) and m.kernel_size != (1,) for m in plain.modules()))


class _Frozen(nn.Module):
    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.frozen = fastdil.freeze(_wholly_swapped(plain))

    def forward(self, x: torch.Tensor) -> Any:
        return self.frozen(x)


def _tcn(dropout: float, norm: bool = False) -> Callable[..., nn.Module]:
    return partial(SeriesBlock, dropout=dropout, norm=norm)


NETWORKS = {
    "tcn-25": Network(_tcn(0.05), 8, 1, 25, 7, 64, 784),
    "tcn-64": Network(_tcn(0.2), 6, 64, 64, 3, 32, 512),
    "gelu-blocks": Network(GeluBlock, 10, 64, 64, 3, 8, 1_000),
    "single-convs": Network(SingleConvBlock, 8, 64, 64, 3, 32, 2_114),
}
UNTUNED = (
    Network(_tcn(0.1), 4, 3, 16, 2, 128, 96),
    Network(_tcn(0.2), 2, 1, 3, 3, 32, 24),
    Network(_tcn(0.5), 4, 22, 30, 5, 16, 1_125),
    Network(_tcn(0.25), 4, 88, 150, 5, 1, 130),
    Network(_tcn(0.45), 3, 600, 600, 3, 8, 80),
    Network(_tcn(0.0), 5, 9, 48, 4, 5, 3_001),
    Network(_tcn(0.1), 9, 2, 10, 8, 3, 9_000),
    Network(_tcn(0.2, norm=True), 4, 12, 96, 3, 16, 300),
    Network(_tcn(0.0, norm=True), 3, 40, 40, 9, 4, 700),
    Network(GeluBlock, 6, 7, 320, 3, 4, 201),
    Network(GeluBlock, 10, 64, 64, 3, 16, 50),
    Network(GeluBlock, 4, 20, 20, 11, 2, 5_000),
    Network(GeluBlock, 3, 128, 128, 5, 1, 17),
    Network(SingleConvBlock, 6, 4, 512, 3, 2, 1_000),
    Network(SingleConvBlock, 2, 4, 72, 21, 8, 1_000),
    Network(SingleConvBlock, 9, 8, 8, 3, 1, 40_000),
    Network(SingleConvBlock, 1, 2_048, 33, 3, 1, 1_500),
    Network(forecasting_layer, 5, 1, 128, 2, 256, 36),
    Network(forecasting_layer, 3, 5, 200, 2, 32, 168),
    Network(forecasting_layer, 4, 6, 24, 3, 1, 8),
)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    if settings.device != "cpu":  # elsewhere a series runs as written
        return
    for mode in reversed(MODES):
        if suite == "default":
            yield from (one.case(name, mode) for name, one in NETWORKS.items())
        elif suite == "grid":
            yield from (one.case(f"series-{i}", mode, peers=EAGER) for i, one in enumerate(UNTUNED, 1))
