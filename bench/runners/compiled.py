"""Runs a module under torch.compile."""

from functools import cache

import torch
from torch import Tensor, nn

from bench.runners.eager import TorchRunner
from bench.trial import Trial, changing_axes


class CompiledRunner(TorchRunner):
    """A fixed length gets a graph of static shapes, and a changing one a single dynamic graph."""

    def __init__(self, trial: Trial, module: nn.Module, *, graphed: bool = False) -> None:
        if trial.training:
            make_dropout_switchable(module)
            keep_backward_dynamic()
        super().__init__(trial, module, graphed=graphed)
        for batch in (self.checked, *self.batches):
            for x, axes in zip(batch, changing_axes(self.checked, *self.batches), strict=True):
                torch._dynamo.maybe_mark_dynamic(x, axes)
        options = dict(torch._inductor.list_mode_options(trial.settings.compile_mode))
        options["cpp.threads"] = trial.threads  # keeps code for another count out of the cache's way
        self.call = torch.compile(self.module, dynamic=False if trial.fixed_length else None, options=options)


def keep_backward_dynamic() -> None:
    """torch 2.13 lowers a 1D convolution's backward to ATen's, but pins the length on the way there.

    Going straight to ATen spares the peer a compilation for every new length.
    """
    from torch._inductor import lowering
    from torch._inductor.kernel import conv

    if direct := getattr(conv, "aten_convolution_backward_fallback", None):
        lowering.lowerings[torch.ops.aten.convolution_backward.default] = direct


class SwitchableDropout(nn.Module):
    """The operations that the compiler lowers a dropout to, with the rate held in a tensor.

    `eval()` then needs no second compilation, and the graph that is checked is the one timed.
    """

    rate: Tensor
    scale: Tensor

    def __init__(self, p: float, whole_channels: bool = False) -> None:
        super().__init__()
        self.p, self.whole_channels = p, whole_channels
        self.register_buffer("rate", torch.empty(()), persistent=False)
        self.register_buffer("scale", torch.empty(()), persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "SwitchableDropout":
        rate = self.p if mode else 0.0
        self.rate.fill_(rate)
        self.scale.fill_(1 / (1 - rate))
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.whole_channels:
            return x * ((torch.rand_like(x[..., :1]) >= self.rate) * self.scale)
        return (torch.rand_like(x) >= self.rate) * x * self.scale


def make_dropout_switchable(module: nn.Module) -> None:
    shared = cache(SwitchableDropout)  # so that the graph gains two inputs, not two for each layer
    for name, child in list(module.named_modules()):
        if isinstance(child, nn.Dropout | nn.Dropout1d) and 0 < child.p < 1:
            module.set_submodule(name, shared(child.p, isinstance(child, nn.Dropout1d)))
