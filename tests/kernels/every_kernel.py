"""Runs each Triton kernel at awkward sizes and checks its values: the workload of compute-sanitizer."""

from contextlib import nullcontext

import torch

import fastdil
from fastdil.spec import Window
from tests.kernels.interpreter import workarounds
from tests.support import (
    AttentionCase,
    StageCase,
    WindowCase,
    assert_agree,
    attention_stack,
    stack,
    whole_stage,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

if __name__ == "__main__":
    torch.manual_seed(0)
    with fastdil.use_backend("triton"), nullcontext() if DEVICE == "cuda" else workarounds():
        for form, width, padding in [
            ("residual", 64, "lengths"),
            ("official", 50, None),
            ("paper", 17, "float mask"),
        ]:
            spec = whole_stage(form, [1, 200, 2, 64], softmax=form == "residual", replicate=form == "paper")
            case = StageCase.steady(spec, 3, 45, width, 70, 19, padding)
            assert_agree(case.fused(DEVICE), case.plain(), 2**-9)  # in TF32, torch's default
        case = StageCase.steady(stack("official", [1, 200]), 3, 300, 64, padding="lengths")  # a lone layer
        assert_agree(case.fused(DEVICE), case.plain(), 2**-9)
        for width, padding, decoder in [(64, "lengths", True), (70, "float mask", False)]:
            spec = attention_stack("official", [6, 64], width // 2, width // 2)
            case = AttentionCase.steady(spec, 2, 75, width, padding=padding, decoder=decoder)
            assert_agree(case.fused(DEVICE), case.plain(), 2**-6)
        case = WindowCase.random(Window(6, "paper"), 2, 75, 17, 70, "lengths")
        assert_agree(case.fused(DEVICE), case.plain())
        logits = torch.randn(2, 3, 19, 45, device=DEVICE, requires_grad=True)
        labels = torch.randint(19, (3, 45), device=DEVICE)
        fastdil.SegmentationLoss()(logits, labels, lengths=[45, 1, 20]).backward()
    print("every kernel ran")
