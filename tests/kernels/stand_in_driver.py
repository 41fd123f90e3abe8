"""Runs the real launcher on CPU tensors, down to a driver that only reports what it is given.

Usage: python -m tests.kernels.stand_in_driver, without TRITON_INTERPRET. It raises if a launch is wrong.
"""

import ctypes
import os
import re
import struct
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

import fastdil
from fastdil.kernels import backend
from fastdil.kernels.host import launch
from fastdil.spec import Window
from tests.support import AttentionCase, WindowCase, attention_stack

STREAM = 0x57EA
FORMATS = {launch.Wide: "<q", int: "<i", float: "<f"}


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


@contextmanager
def stand_in_driver():
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/libcuda.so.1", Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
        os.symlink(path, f"{folder}/libcuda.so")
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # whoever asks for that name now gets this one
        with (
            mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder),
            mock.patch.multiple(torch._C, _cuda_getCurrentRawStream=lambda index: STREAM, create=True),
            mock.patch.multiple(torch.cuda, _exchange_device=lambda _: 0, _maybe_exchange_device=lambda _: 0),
            mock.patch.multiple(backend, refusal=lambda device: None),
        ):
            driver = CudaDriver()
            driver.get_current_device, driver.get_device_capability = lambda: 0, lambda _: (9, 0)
            triton.runtime.driver.set_active(driver)
            yield library


def expected_bytes(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from expected_bytes(arg)
        elif isinstance(arg, torch.Tensor):
            yield struct.pack("<Q", arg.data_ptr())
        elif type(arg) in FORMATS:
            yield struct.pack(FORMATS[type(arg)], arg)


def parameter_sizes(compiled):
    declaration = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", declaration)]


@contextmanager
def checked_launches(library):
    """Compares what the driver gets with what each script lists. Yields the kernels' names."""
    own, names, run = threading.local(), [], launch.Script.run

    @OnLaunch
    def receive(config, function, parameters):
        known = [one for one in list(launch.compiled_kernels.values()) if one.function == function]
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(parameter_sizes(known[0]))]
        config = config.contents
        own.received.append((known[0], tuple(config.grid), config.block[0], config.stream, values))

    def checked_run(script, device, inputs):
        own.received = []
        run(script, device, inputs)
        for listed, (compiled, *received) in zip(script.launches, own.received, strict=True):
            listed = listed.given(inputs)
            values = [*expected_bytes(listed.args), bytes(8), bytes(8)]  # Triton adds two scratch pointers
            assert compiled is launch.compiled_kernels[device.index, listed.key()]
            assert received == [listed.grid, 32 * listed.options.num_warps, STREAM, values], compiled.name
            names.append(compiled.name)

    hook = ctypes.c_void_p.in_dll(library, "on_launch")
    hook.value = ctypes.cast(receive, ctypes.c_void_p).value
    with mock.patch.object(launch.Script, "run", checked_run):
        yield names
    hook.value = None


def first_calls_together(library):
    """Each thread's first call links the same kernels, while the driver is slow to load them."""
    barrier, logits = threading.Barrier(3), torch.zeros(1, 3, 5)
    delay = ctypes.c_int.in_dll(library, "load_microseconds")

    def call(_):
        barrier.wait()
        with fastdil.use_backend("triton"):
            fastdil.TruncatedMSELoss()(logits)

    delay.value = 300_000
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, range(3)))
    delay.value = 0


@fastdil.use_backend("triton")
def steps_of_changing_size():
    model, layer = fastdil.Prediction_Generation(2, 8, 5, 3), fastdil.DilatedResidualLayer(1, 8, 8)
    for batch, frames in [(1, 70), (3, 1), (2, 333)]:
        lengths, target = [frames] * batch, torch.zeros(batch, frames, dtype=torch.int64)
        logits = model(torch.zeros(batch, 5, frames), lengths=lengths)
        fastdil.SegmentationLoss()(logits, target, lengths=lengths).backward()
        with torch.no_grad():
            layer(torch.zeros(batch, 8, frames))
        model.conv_out.bias.data = torch.zeros(3)  # a new address


@fastdil.use_backend("triton")
def attention_steps():
    for frames in (70, 1):
        spec = attention_stack("paper", [2], dropout=0.5)
        AttentionCase.random(spec, 2, frames, 8, decoder=True).fused("cpu", torch.bfloat16)
    WindowCase.random(Window(64, "block"), 2, 70, 8, 8).fused("cpu", torch.bfloat16)


if __name__ == "__main__":
    with stand_in_driver() as library, checked_launches(library) as names:
        first_calls_together(library)
        steps_of_changing_size()
        attention_steps()
    print(len(names), *sorted(set(names)))
