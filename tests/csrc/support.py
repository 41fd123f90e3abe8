import math

import torch

from fastdil.spec import parameter_table
from tests.support import StageCase, draw_padding, fill_padding

WINOGRAD = {"f2_3", "f4_3", "f6_3", "f4_5"}


def large_case(spec, batch, frames, width, padding=None, inputs=70):
    """Too large to keep every ReLU from zero by luck, so biases hold each channel's on or off."""
    inputs = inputs if spec.project_in else width
    parameters = [
        torch.randn(shape) / (8 * math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 1)
        for shape in parameter_table(spec, inputs, width, 5).shapes
    ]
    parameters[1::2] = [bias.sign() * 2 for bias in parameters[1::2]]
    mask, lengths = draw_padding(padding, batch, frames)
    x = fill_padding(torch.randn(batch, inputs, frames), lengths)
    return StageCase(spec, x, parameters, mask, lengths)
