"""The kernels on emulated processors, against this one's, which the parity suite vouches for.

Run by name, on x86-64, with Debian's qemu-user and g++-aarch64-linux-gnu.
"""

import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch

import setup
from tests.support import assert_agree

CASES = Path(__file__).with_name("cases.cpp")


@cache
def program(machine):
    folder = setup.SOURCES.parent / "build" / f"cases-{machine}"
    compiler = [f"{machine}-linux-gnu-g++", "-Wall", "-Wextra", "-Werror", f"-I{setup.SOURCES}"]
    objects = setup.compile_kernels(folder, compiler, setup.instruction_sets(machine), CASES)
    subprocess.run([compiler[0], "-static", *objects, "-o", folder / "cases"], check=True)
    return folder / "cases"


@cache
def run(*command):
    instruction_set, *lines = subprocess.check_output(command, text=True).splitlines()
    results = {name: torch.tensor([float(v) for v in values]) for name, *values in map(str.split, lines)}
    return instruction_set, results


@pytest.mark.parametrize(
    ("machine", "processor", "expected"),
    [
        ("aarch64", "cortex-a72", "neon"),
        ("x86_64", "Haswell", "avx2"),
        ("x86_64", "IvyBridge", "baseline"),  # AVX, but neither AVX2 nor FMA
        ("x86_64", "qemu64", "baseline"),
    ],
)
def test_each_processor_picks_its_kernels_and_gets_the_same_numbers(machine, processor, expected):
    chosen, results = run(f"qemu-{machine}", "-cpu", processor, program(machine))
    assert chosen == expected
    assert len(results) > 200
    assert_agree(results, run(program("x86_64"))[1])
