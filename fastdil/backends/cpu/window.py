"""Windowed attention on the C++ kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastdil.backends.cpu import extension, structs
from fastdil.backends.cpu.structs import batch_of, strided
from fastdil.spec import WindowCall


def window_forward(call: WindowCall, result: Tensor, normalisers: Tensor) -> None:
    extension.run("window", _fields(call, result, normalisers), call.precision)


def window_backward(
    call: WindowCall, result: Tensor, normalisers: Tensor, incoming: Tensor, grads: Sequence[Tensor]
) -> None:
    fields = _fields(call, result, normalisers)
    fields.is_backward, fields.incoming = True, strided(incoming)
    fields.query_gradient, fields.key_gradient, fields.value_gradient = map(strided, grads)
    extension.run("window", fields, call.precision)


def _fields(call: WindowCall, result: Tensor, normalisers: Tensor) -> Any:
    return structs.WindowCall(
        form=structs.WINDOW_FORMS[call.window.form],
        size=min(call.window.size, structs.LONGEST_WINDOW),
        reach=min(call.window.reach, structs.LONGEST_WINDOW),
        key_width=call.key.shape[1],
        value_width=call.value.shape[1],
        batch=batch_of(call.query, call.lengths, call.mask),
        query=strided(call.query),
        key=strided(call.key),
        value=strided(call.value),
        result=strided(result),
        normalisers=normalisers.data_ptr(),
    )
