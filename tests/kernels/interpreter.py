"""Workarounds for faults of Triton's interpreter that compiled kernels do not have."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widened(handle):
    """The interpreter holds bfloat16 as integers, and would multiply those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def workarounds():
    dot, truncate = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_trunc
    patch_tensor = interpreter._patch_lang_tensor

    def widening_dot(self, a, b, *rest):
        return dot(self, _widened(a), _widened(b), *rest)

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

    with (
        mock.patch.multiple(InterpreterBuilder, create_dot=widening_dot, create_fp_trunc=rounding_truncate),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        np.errstate(all="ignore"),
    ):
        yield
