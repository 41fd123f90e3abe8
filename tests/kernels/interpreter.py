"""Workarounds for faults of Triton's interpreter that compiled kernels do not have."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fastdil.kernels.device import weight_grads


def _widened(handle):
    """The interpreter holds bfloat16 as integers, and would multiply those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _truncated(handle):
    """The interpreter computes TF32 as float32, and tensor cores drop 13 bits."""
    return TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


@contextmanager
def workarounds():
    dot, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc
    patch_tensor = interpreter._patch_lang_tensor

    def faithful_dot(self, a, b, total, precision, *rest):
        a, b = (_truncated(x) if precision.name == "TF32" else _widened(x) for x in (a, b))
        return dot(self, a, b, total, precision, *rest)

    def rounding_truncate(self, source, kind):
        """The interpreter rounds to bfloat16 toward zero, and hardware to nearest."""
        if kind.scalar != tl.bfloat16:
            return truncate(self, source, kind)
        rounded = torch.from_numpy(np.array(source.data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def patch_with_index(tensor, scope):
        """Triton 3.6 converts a loop bound in a way that NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patched, patch_language, run = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_language_once(function):
        """Patching again on each call of a device function is most of the interpreter's time."""
        uses_core = "core" in function.__globals__
        if uses_core in patched:
            return None
        patched.add(uses_core)
        return patch_language(function)

    def run_launch(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_language_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", run_launch),
        mock.patch.multiple(InterpreterBuilder, create_dot=faithful_dot, create_fp_trunc=rounding_truncate),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        mock.patch.object(weight_grads, "ADD_BLOCK", tl.constexpr(1024)),  # time here goes by the program
        np.errstate(all="ignore"),
    ):
        yield
