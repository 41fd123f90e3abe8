"""What only a GPU can show."""

import subprocess
import sys

import pytest
import torch

import fastdil
from tests.kernels.full_size import Step, launched_kernels
from tests.replay.support import twins
from tests.support import (
    FORMS,
    FULL_SIZE_GRADIENT_BOUND,
    StageCase,
    assert_agree,
    assert_identical,
    assert_within_twice_eagers_error,
    whole_stage,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:fastdil runs a call in plain PyTorch"),
]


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


def full_size_videos(lengths):
    return [
        (torch.randn(1, 2048, n, device="cuda"), torch.randint(19, (1, n), device="cuda")) for n in lengths
    ]


def test_replayed_steps_never_wait_and_equal_plain_ones_at_full_size():
    step, plain = twins(fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19).cuda(), max_grad_norm=1.0)
    videos = full_size_videos([6000, 5500, 4000, 3900])
    for one in (plain, step):
        torch.manual_seed(1)
        for video in videos:
            one(*video)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for video in videos:
                one(*video)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert step.replays == 6
    assert_agree(step.model.state_dict(), plain.model.state_dict(), FULL_SIZE_GRADIENT_BOUND)


def test_all_graphs_together_take_less_memory_than_eagers_longest_step():
    step, plain = twins(fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19).cuda())
    videos = full_size_videos(range(1000, 9001, 1000))
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    for video in videos * 3:
        step(*video)
    torch.cuda.empty_cache()
    held, allocated = torch.cuda.memory_reserved() - reserved, torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with fastdil.use_backend("reference"):
        plain(*videos[-1])
    assert step.replays == 18
    assert held < torch.cuda.max_memory_allocated() - allocated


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
