"""The command that describes this installation."""

import platform
from importlib import metadata

import fastdil


def info() -> None:
    """Print versions, the back ends and the instruction set in use."""
    import torch

    from fastdil import backends
    from fastdil.backends import cpu

    triton = next(iter(metadata.distributions(name="triton")), None)
    lines = {
        "fastdil": fastdil.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        "triton": triton.version if triton else "not installed",
    }
    refusal = backends.load("cpu").refusal(torch.device("cpu"))
    lines["cpu back end"] = f"unavailable: {refusal}" if refusal else "ready"
    if not refusal:
        lines["instruction set"] = f"{cpu.instruction_set()} (available: {', '.join(cpu.instruction_sets())})"
    gpus = []
    for index in range(torch.cuda.device_count()):
        refusal = backends.load("triton").refusal(torch.device("cuda", index))
        state = f"unavailable ({refusal})" if refusal else "ready"
        gpus.append(f"{state} on cuda:{index}, {torch.cuda.get_device_name(index)}")
    lines["triton back end"] = "; ".join(gpus) or "unavailable: torch sees no GPU"
    for name, value in lines.items():
        print(f"{name:<17}{value}")
