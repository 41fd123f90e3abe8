"""The CPU back end."""

import torch


def refusal(device: torch.device) -> str | None:
    return "the C++ extension is not built"
