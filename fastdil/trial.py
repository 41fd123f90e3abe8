"""Tries the Triton kernels on a small case, before a process trusts them with a kind of call."""

import operator
from typing import Any, cast

from fastdil import backends, torch_private
from fastdil.spec import AttentionStage, StageCall, WindowCall


def passes(backend: str, call: Any) -> bool:
    """Whether `backend` may run `call`. If not, the caller runs the reference."""
    if backend != "triton":
        return True
    if isinstance(call, WindowCall):
        x, context, widths = call.query, None, (0, call.query.shape[1], call.value.shape[1])
    elif isinstance(call, StageCall) and isinstance(call.stage, AttentionStage):
        x, context, widths = call.x, call.context, (call.width, call.stage.key_width, call.stage.value_width)
    else:
        return True
    sizes = [operator.index(width) for width in widths]  # the compiler's may be symbolic
    present = [tensor is not None for tensor in (context, call.mask, call.lengths)]
    dtype = call.dtype if isinstance(call, StageCall) else x.dtype
    reason = _refusal(backends.chosen() == "auto", x.device, dtype, call.precision, *sizes, *present)
    if reason is not None and backends.chosen() != "auto":
        raise RuntimeError(f"the 'triton' back end cannot serve this call: {reason}")
    return reason is None


@torch_private.constant_when_compiled
def _refusal(falls_back: bool, *kind: Any) -> str | None:
    reason: str | None = cast(Any, backends.load("triton")).attention_refusal(*kind)
    if reason is not None and falls_back:
        backends.warn_once(f"fastdil runs attention in plain PyTorch, not on its 'triton' back end: {reason}")
    return reason
