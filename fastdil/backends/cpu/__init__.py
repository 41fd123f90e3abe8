"""The CPU back end, as `fastdil.backends.Backend`: it hands addresses to the C++ kernels in csrc/."""

from fastdil.backends.cpu.extension import instruction_set, instruction_sets, refusal, use_instruction_set
from fastdil.backends.cpu.loss import loss_backward, loss_forward
from fastdil.backends.cpu.program import allocate_program, program_backward, program_forward
from fastdil.backends.cpu.stage import ChunkedStage, allocate_saved, stage_backward, stage_forward
from fastdil.backends.cpu.window import window_backward, window_forward

__all__ = [
    "ChunkedStage",
    "allocate_program",
    "allocate_saved",
    "instruction_set",
    "instruction_sets",
    "loss_backward",
    "loss_forward",
    "program_backward",
    "program_forward",
    "refusal",
    "stage_backward",
    "stage_forward",
    "use_instruction_set",
    "window_backward",
    "window_forward",
]
