"""What only a GPU can show."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastdil
from tests.support import (
    FORMS,
    StageCase,
    assert_identical,
    assert_within_twice_eagers_error,
    whole_stage,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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


def test_cuda_tensors_take_at_most_150_launches_by_default():
    step = Step()
    step()
    names = launched_kernels(step)
    assert names.count("layer_fwd_kernel") == 41
    assert len(names) <= 150


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [64, 256])
def test_tf32_is_within_twice_eagers_error(form, width):
    case = StageCase.steady(whole_stage(form, [1, 2, 4, 8]), 2, 1000, width, 2048, 19)
    with fastdil.use_backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert_within_twice_eagers_error(
            case.fused("cuda"), case.plain("cuda", torch.float32), case.plain("cuda")
        )


def test_full_size_steps_repeat_bit_for_bit():
    step, runs = Step(2, 20000, with_lengths=True), []
    step.lengths[1] = 7777
    for _ in range(5):
        torch.manual_seed(1)
        runs.append(step())
    for run in runs[1:]:
        assert_identical(run, runs[0])


def test_a_step_never_waits_for_the_gpu_or_compiles_again():
    from fastdil.kernels.host.launch import compiled_kernels

    Step(with_lengths=True)()
    compiled = len(compiled_kernels)
    steps = [Step(batch, frames, with_lengths=True) for batch, frames in [(1, 1), (3, 16), (16, 1001)]]
    steps[1].lengths = [16, 1, 5]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps:
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(compiled_kernels) == compiled


def test_each_replay_of_a_graph_draws_fresh_dropout():
    graph, results = Step().captured()
    graph.replay()
    first = results["logits"].clone()
    graph.replay()
    assert first.isfinite().all()
    assert not torch.equal(first, results["logits"])


def test_one_graph_serves_any_shorter_length():
    step = Step(with_lengths=True)
    step.model.eval()
    graph, results = step.captured()
    step.lengths.fill_(1234)
    graph.replay()
    assert_identical(results, step())


def test_the_manuals_graphed_loop_trains_as_a_plain_loop_does():
    manual = (Path(__file__).parents[2] / "docs/gpu.md").read_text()
    videos = [
        (torch.randn(2048, n, device="cuda"), torch.randint(19, (n,), device="cuda")) for n in (300, 500, 77)
    ]
    model, criterion = fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19).cuda().eval(), fastdil.SegmentationLoss()
    names = {
        "torch": torch,
        "model": copy.deepcopy(model),
        "criterion": criterion,
        "videos": videos,
        "longest": 500,
    }
    exec(manual.split("```python")[1].split("```")[0], names)

    optimizer = torch.optim.Adam(model.parameters(), 5e-4, fused=True, capturable=True)
    for video in (videos[0], *videos):
        names["load"](*video)
        optimizer.zero_grad()
        criterion(
            model(names["x"], lengths=names["lengths"]), names["target"], lengths=names["lengths"]
        ).backward()
        optimizer.step()
    assert_identical(names["model"].state_dict(), model.state_dict())


def test_kernels_run_on_the_current_stream():
    step, side = Step(), torch.cuda.Stream()
    step.model.eval()
    expected, x = step(), step.x.clone()
    step.x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would still see zeros
        step.x.copy_(x)
        results = step()
    side.synchronize()
    assert_identical(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    layer, x = fastdil.DilatedResidualLayer(2, 64, 64).eval(), torch.randn(1, 64, 100)
    first, second = (layer.to(device)(x.to(device)).cpu() for device in ("cuda:0", "cuda:1"))
    torch.testing.assert_close(first, second)


def test_offsets_pass_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    layer = fastdil.DilatedResidualLayer(2, 64, 64).to("cuda", torch.bfloat16).eval()
    x = torch.randn(1, 64, 2**25 + 2**20, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(layer(x)[..., -500:], layer(x[..., -1000:])[..., -500:])
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fastdil.SegmentationLoss()(x, torch.full((1, 9), 16).cuda())", "target must hold classes"),
        (
            "fastdil.DilatedResidualLayer(1, 16, 16).cuda()(x, lengths=torch.tensor([10]).cuda())",
            "lengths must be",
        ),
    ],
    ids=["label", "length"],
)
def test_a_bad_value_on_the_device_trips_an_assertion(call, message):
    script = f"import torch, fastdil; x = torch.randn(1, 16, 9).cuda(); {call}; torch.cuda.synchronize()"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "device-side assert" in run.stderr
    assert message in run.stdout + run.stderr
