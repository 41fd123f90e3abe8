"""Runs the CPU kernels' tests under AddressSanitizer and UBSan: `python -m tests.csrc.sanitize`.

It needs GCC on Linux. Further arguments go to pytest.
"""

import os
import platform
import subprocess
import sys
import sysconfig
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

import setup

FOLDER = setup.SOURCES.parent / "build" / "sanitize"
LIBRARY = FOLDER / "_cpu.so"
COMPILER = ["g++", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build():
    variants, emulate = setup.instruction_sets(platform.machine(), for_tests=True), []
    if "avx512" in variants:
        # Sixteen lanes in AVX2 instructions, so that their bounds are checked without AVX-512 too.
        emulate = ["-DFASTDIL_EMULATE_AVX512", "-Wno-psabi"]
        variants = {name: [*flags, "-UFASTDIL_EMULATE_AVX512"] for name, flags in variants.items()}
        variants["avx512"] = setup.AVX2
        variants["emulated_bf16"] = [*setup.AVX2, setup.BFLOAT16]  # in sixteen lanes, like the real ones
    os.environ["CXXFLAGS"] = "-O1"
    compiler = [*COMPILER, *emulate, f"-I{sysconfig.get_path('include')}"]
    objects = setup.compile_kernels(FOLDER, compiler, variants)
    subprocess.run([*COMPILER, "-shared", *objects, "-o", LIBRARY], check=True)


def restart_with_runtime():
    """The sanitizer must be loaded first, and the C++ runtime with it for torch's exceptions."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    os.execve(sys.executable, sys.orig_argv, environment)


def run_tests():
    spec = spec_from_file_location("fastdil.backends._cpu", LIBRARY)
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    tests = Path(__file__).parent
    # A report goes straight to stderr and ends the process, so pytest must not hold that back.
    options = ["-q", "--capture=sys", "-k", "cpu-", *sys.argv[1:]]
    parts = ("csrc", "ops", "programs", "diffact", "test_streaming.py")
    return pytest.main([*(str(tests.parent / part) for part in parts), *options])


if __name__ == "__main__":
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        build()
        restart_with_runtime()
    sys.exit(run_tests())
