"""What only a GPU can show of the attention kernels."""

import pytest
import torch

import fastdil
from fastdil.asformer import MyTransformer
from tests.kernels.full_size import Step, launched_kernels
from tests.support import (
    AttentionCase,
    assert_identical,
    assert_within_twice_eagers_error,
    whole_attention_stage,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:fastdil runs a call in plain PyTorch"),
]


def asformer_step(*args, **options):
    step = Step(*args, **options)
    step.model = MyTransformer(3, 10, 2, 2, 64, 2048, 19, 0.3).cuda()
    return step


def test_cuda_tensors_pass_their_trial_and_take_at_most_500_launches():
    step = asformer_step(with_lengths=True)
    step()
    names = launched_kernels(step)
    assert names.count("attend_fwd_kernel") == 40
    assert len(names) <= 500


@pytest.mark.parametrize("decoder", [False, True])
def test_tf32_is_within_twice_eagers_error(decoder):
    spec = whole_attention_stage("official", [1, 8, 64, 512], 32, 32)
    case = AttentionCase.steady(spec, 2, 1000, 64, 2048, 19, "lengths", decoder=decoder)
    with fastdil.use_backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        fused, eager = case.fused("cuda"), case.plain("cuda", torch.float32)
    assert_within_twice_eagers_error(fused, eager, case.plain("cuda"))


def test_full_size_steps_repeat_bit_for_bit_and_never_wait():
    step, runs = asformer_step(2, 20000, with_lengths=True), []
    step.lengths[1] = 7777
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            torch.manual_seed(1)
            runs.append(step())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for run in runs[1:]:
        assert_identical(run, runs[0])


def test_one_graph_serves_any_shorter_length():
    step = asformer_step(with_lengths=True)
    step.model.eval()
    graph, results = step.captured()
    step.lengths.fill_(1234)
    graph.replay()
    assert_identical(results, step())
