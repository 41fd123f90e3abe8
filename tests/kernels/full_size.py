"""A full-size step, for tests on a GPU."""

import torch

import fastdil


class Step:
    """Forward, loss and backward of MS-TCN++ on static tensors."""

    def __init__(self, batch=1, frames=6000, with_lengths=False):
        self.model = fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19).cuda()
        self.x = torch.randn(batch, 2048, frames, device="cuda")
        self.labels = torch.randint(19, (batch, frames), device="cuda")
        self.lengths = torch.full((batch,), frames, device="cuda") if with_lengths else None

    def __call__(self):
        self.model.zero_grad()
        logits = self.model(self.x, lengths=self.lengths)
        loss = fastdil.SegmentationLoss()(logits, self.labels, lengths=self.lengths)
        loss.backward()
        return {"logits": logits.detach(), "loss": loss.detach()} | {
            name: parameter.grad for name, parameter in self.model.named_parameters()
        }

    def captured(self):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self()
        with torch.cuda.graph(graph, stream=side):
            return graph, self()


def launched_kernels(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
