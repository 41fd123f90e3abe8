"""The hardware, versions and settings that a run's figures belong to."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import cpuinfo  # type: ignore[import-untyped]
import torch

import fastdil
from bench.case import Settings


def describe_machine(settings: Settings) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "processor": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": settings.threads,
    }
    if settings.device == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
        facts["cuda"], facts["cudnn"] = torch.version.cuda, torch.backends.cudnn.version()
    facts |= {"backend": settings.backend, "dtype": settings.dtype, "compile mode": settings.compile_mode}
    facts |= {"system": platform.system(), "python": platform.python_version()}
    facts |= {"fastdil": fastdil.__version__, "torch": str(torch.__version__)}
    with suppress(OSError, subprocess.CalledProcessError):
        last_change = ["git", "log", "-1", "--format=%h", "fastdil", "csrc", "kernels"]
        found = subprocess.run(last_change, cwd=Path(__file__).parents[1], capture_output=True, check=True)
        facts["commit"] = found.stdout.decode().strip()
    for package in ["triton"] if settings.device == "cuda" else ["onnxruntime", "openvino"]:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts


def in_one_line(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())
