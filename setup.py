"""Builds the C++ kernels in csrc/. The metadata is in pyproject.toml.

CXX, CXXFLAGS and LDFLAGS have their usual meanings. FASTDIL_NO_EXTENSION=1 leaves the kernels out,
as do Windows and free-threaded Python.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError

SOURCES = Path(__file__).resolve().parent / "csrc"
# These are compiled once, for any processor. Every other source is compiled for each instruction set.
MODULE, DISPATCH = SOURCES / "python/module.cpp", SOURCES / "python/dispatch.cpp"

# Never -ffast-math, which hides NaN, nor -march=native, which ties a wheel to one machine.
FLAGS = [
    *("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno"),
    *("-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-DPy_LIMITED_API=0x030a0000"),
]
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
BFLOAT16 = "-DFASTDIL_BFLOAT16"

HELP = """
fastdil could not build its CPU kernels: {error}
They need a C++17 compiler (GCC 11 or Clang 14, or later; set CXX to choose one) and Python's headers.
To install without them, set FASTDIL_NO_EXTENSION=1. CPU tensors then run in plain PyTorch, at its speed."""


def reason_for_no_extension() -> str | None:
    if os.environ.get("FASTDIL_NO_EXTENSION") == "1":
        return "FASTDIL_NO_EXTENSION is 1"
    if platform.system() == "Windows":
        return "they are written for GCC and Clang on Linux and macOS; under WSL they build"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "free-threaded Python lacks the stable ABI that they use; with the usual Python they build"
    return None


def instruction_sets(machine: str, for_tests: bool = False) -> dict[str, list[str]]:
    """The compiler flags for each namespace that csrc/python/dispatch.cpp chooses among."""
    sets: dict[str, list[str]] = {"neon" if machine in ("aarch64", "arm64") else "baseline": []}
    if machine == "x86_64":
        sets |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16", BFLOAT16]}
    return sets | ({"emulated_bf16": [*sets.get("avx2", []), BFLOAT16]} if for_tests else {})


def compile_kernels(
    folder: Path, compiler: Sequence[str], variants: dict[str, list[str]], entry: Path = MODULE
) -> list[str]:
    """Brings the object files in `folder` up to date, and returns their paths."""
    kernels = sorted(set(SOURCES.rglob("*.cpp")) - {MODULE, DISPATCH})
    present = [f"-DFASTDIL_HAS_{name.upper()}" for name in variants]
    units = {f"{path.stem}.o": (path, present) for path in (entry, DISPATCH)}
    for name, flags in variants.items():
        for path in kernels:
            units[f"{name}/{path.relative_to(SOURCES)}.o"] = path, [f"-DFASTDIL_ISA={name}", *flags]

    def escaped(text: str) -> str:
        return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    command = shlex.join([*compiler, *FLAGS, f"-I{SOURCES}", *shlex.split(os.environ.get("CXXFLAGS", ""))])
    lines = ["rule compile", f"  command = {escaped(command)} $flags -MMD -MF $out.d -c $in -o $out"]
    lines += ["  depfile = $out.d", "  deps = gcc", "  description = compiling $out"]
    for target, (source, flags) in units.items():
        lines += [f"build {target}: compile {escaped(str(source))}", f"  flags = {shlex.join(flags)}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    ninja = [sys.executable, "-m", "ninja"] if find_spec("ninja") else ["ninja"]
    subprocess.run([*ninja, "-C", str(folder)], check=True)
    return [str(folder / target) for target in units]


class BuildWithNinja(build_ext):
    def run(self) -> None:
        # A build inside the source tree is a developer's.
        self.variants = instruction_sets(platform.machine(), for_tests=bool(self.inplace))
        super().run()

    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
        compiler += [f"-I{folder}" for folder in self.include_dirs]
        try:
            objects = compile_kernels(Path(self.build_temp), compiler, self.variants)
            self.compiler.link_shared_object(objects, self.get_ext_fullpath(ext.name), target_lang="c++")
        except (OSError, subprocess.CalledProcessError, CCompilerError, ExecError) as error:
            raise CompileError(HELP.format(error=error)) from None

    def copy_file(self, infile: Any, outfile: Any, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        # An in-place build must not show half a library to a process that is running or starting.
        os.replace(shutil.copy(infile, f"{outfile}.new"), outfile)
        return outfile, True


if __name__ == "__main__":
    extension = Extension("fastdil.backends._cpu", ["csrc/python/module.cpp"], py_limited_api=True)
    if reason := reason_for_no_extension():
        print(f"fastdil leaves out its CPU kernels, so CPU tensors will run in plain PyTorch: {reason}")
    setup(
        # A top-level package named `kernels` would shadow Hugging Face's.
        packages=[
            *find_packages(include=["fastdil*"]),
            *(f"fastdil.kernels{part}" for part in ("", ".device", ".host")),
        ],
        package_dir={"fastdil.kernels": "kernels"},
        package_data={"fastdil": ["py.typed"]},
        ext_modules=[] if reason else [extension],
        cmdclass={"build_ext": BuildWithNinja},
        options={} if reason else {"bdist_wheel": {"py_limited_api": "cp310"}},
    )
