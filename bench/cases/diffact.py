"""DiffAct with the official sizes for 50Salads. The cases named `-official` race the official form."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdil
from bench.case import EAGER, Batch, Case, Settings
from bench.conversions import with_weights_of
from bench.plain import diffact as plain
from bench.workload import segment_labels
from fastdil import diffact

SAMPLING_STEPS = 25


class Training(nn.Module):
    """The sum of the encoder's and the decoder's cross-entropy."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, x: Tensor, t: Tensor, event: Tensor, target: Tensor) -> Batch:
        first, features = self.encoder(x, get_features=True)
        second = self.decoder(features, t, event)
        return (
            F.cross_entropy(first, target) + F.cross_entropy(second, target),
            first.detach(),
            second.detach(),
        )


class Sampling(nn.Module):
    """The decoder's 25 calls for each of two videos, so that a frozen one meets new features each time."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    @torch.compiler.disable(recursive=False)  # the compiler takes one call of the decoder, not 25 copies
    def forward(self, first: Tensor, second: Tensor, steps: Tensor, event: Tensor) -> Tensor:
        for features, t in [(video, t) for video in (first, second) for t in steps]:
            event = event.lerp(self.decoder(features, t, event).softmax(1, event.dtype), 0.1)
        return event


@dataclass(frozen=True)
class DiffAct:
    encoder: tuple[Any, ...] = (10, 64, 2048, 19, 5, 0.5, 0.5, 0.5, (5, 7, 9))
    decoder: tuple[Any, ...] = (192, 19, 8, 24, 512, 7, 0.1)
    batch: int = 1
    gathers: bool = False

    def case(self, name: str, mode: str, frames: int, **fields: Any) -> Case:
        (_, _, inputs, classes, *_), cross, batch = self.encoder, self.decoder[0], self.batch

        def decoder() -> nn.Module:
            return plain.DecoderModel(*self.decoder, gathers=self.gathers)  # type: ignore[misc]

        def training_inputs(length: int) -> Batch:
            noisy = torch.randint(1000, (batch,)), torch.randn(batch, classes, length)
            return torch.rand(batch, inputs, length), *noisy, segment_labels(batch, length, classes)

        def sampling_inputs(length: int) -> Batch:
            steps = torch.linspace(999, 39, SAMPLING_STEPS).long()[:, None].repeat(1, batch)
            videos = [torch.randn(batch, cross, length) for _ in range(2)]
            return *videos, steps, torch.randn(batch, classes, length)

        def both() -> nn.Module:
            return Training(plain.EncoderModel(*self.encoder, gathers=self.gathers), decoder())  # type: ignore[misc]

        def fused(peer: Any) -> nn.Module:
            return with_weights_of(
                peer, Training(diffact.EncoderModel(*self.encoder), diffact.DecoderModel(*self.decoder))
            )

        def frozen(peer: Any) -> nn.Module:
            own = with_weights_of(peer.decoder, diffact.DecoderModel(*self.decoder))
            return Sampling(fastdil.freeze(own.to(peer.decoder.conv_in.weight.device)))

        if mode == "training":
            return Case(name, mode, (frames,), training_inputs, both, {"fastdil": fused}, **fields)
        return Case(
            name, mode, (frames,), sampling_inputs, lambda: Sampling(decoder()), {"frozen": frozen}, **fields
        )


SALADS = DiffAct()
OFFICIAL = replace(SALADS, gathers=True)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    if suite == "grid":
        for frames in (1_400, 6_000):
            yield SALADS.case("diffact", "training", frames, peers=("eager", "compile"))
            yield OFFICIAL.case("diffact-official", "training", frames, peers=EAGER)
        yield SALADS.case("diffact-sampling", "inference", 1_400, peers=("eager", "compile"))
