"""Tries a function before any capture: whether the host has a part in it, and whether padding changes it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import checks, torch_private
from fastdil.checks import Lengths
from fastdil.replay.capture import Results, Uncapturable
from fastdil.replay.graphs import Function
from fastdil.replay.watch import Watch

aten = torch.ops.aten
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
_COPIES = (torch_private.device_copy_op, aten.copy_.default)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# A library's layer that sees padding is far off. A user's code may let it into some small term.
_LIBRARY_TOLERANCE, _OWN_TOLERANCE = 3e-2, 2e-5


class DeviceOnly(torch_private.TorchDispatchMode):
    """Raises at an operation that involves the host. A capture would fail there, or keep a stale value."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        if waits:
            raise Uncapturable(f"it waits for a tensor's values, in {op}")
        result = op(*args, **(kwargs or {}))
        leaves = torch_private.pytree.tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        elsewhere = [tensor for tensor in tensors if tensor.device != self.device]
        if (
            any(tensor.numel() > 1 or op in _COPIES for tensor in elsewhere)
            or (torch.Tag.nondeterministic_seeded in op.tags and len(elsewhere) == len(tensors))
            or (op is aten.lift_fresh.default and (result.dim() > 0 or not result.is_cpu))
        ):
            raise Uncapturable(f"it takes values from outside {self.device}, in {op}")
        return result


def rehearse(
    function: Function,
    sequences: Sequence[Tensor],
    lengths: Lengths | None,
    expected: Results,
    watch: Watch,
    restore: Callable[[], None],
) -> Sequence[bool] | None:
    """None if the function needs exact lengths. Otherwise, which of its outputs have a last axis of frames.

    `expected` is its ordinary result, and `restore` undoes a run. Raises if it cannot be captured.
    """
    x, tolerance = sequences[0], _OWN_TOLERANCE if watch.has_own_code else _LIBRARY_TOLERANCE
    batch, _, frames = x.shape
    extra = frames // 2 + 7

    def run(inputs: Sequence[Tensor], counts: Lengths | None) -> Results:
        restore()
        counts = checks.checked_padding(x, None, counts)[1]
        with DeviceOnly(x.device):
            return function(inputs, counts).copy()

    def with_padding(unpadded: Results) -> Sequence[bool] | None:
        """NaN shows the smallest leak, and zeros are what a graph will be given."""
        return None if with_filler(unpadded, math.nan) is None else with_filler(unpadded, 0)

    def with_filler(unpadded: Results, filler: float) -> Sequence[bool] | None:
        inputs = [F.pad(one, (0, extra), value=filler if one.is_floating_point() else 0) for one in sequences]
        padded = run(inputs, [frames] * batch if lengths is None else lengths)
        leaves, tree = torch_private.pytree.tree_flatten(padded.outputs)
        along = [
            leaf is not None and leaf.shape != known.shape
            for leaf, known in zip(leaves, known_leaves, strict=True)
        ]
        cut = [leaf[..., :frames] if is_long else leaf for leaf, is_long in zip(leaves, along, strict=True)]
        trimmed = padded._replace(outputs=torch_private.pytree.tree_unflatten(cut, tree))
        return along if trimmed.agrees_with(unpadded, tolerance) else None

    known_leaves = torch_private.pytree.tree_leaves(expected.outputs)
    for leaf in known_leaves:
        if not isinstance(leaf, Tensor | None):
            raise Uncapturable(f"its output holds a {type(leaf).__name__}")
    if all(one.dim() > 1 and one.shape[-1] == frames for one in sequences):
        with suppress(Exception):  # as when it takes no `lengths`
            if (along_frames := with_padding(expected)) is not None:
                return along_frames
            with _without_dropout(watch.modules):  # torch's own masks depend on the padded shape
                if (along_frames := with_padding(run(sequences, lengths))) is not None:
                    return along_frames
    try:
        run(sequences, lengths)
    except Exception as error:
        raise Uncapturable(str(error)) from None
    return None


@contextmanager
def _without_dropout(modules: Sequence[nn.Module]) -> Iterator[None]:
    active = [module for module in modules if isinstance(module, _DROPOUTS) and module.training]
    try:
        for module in active:
            module.training = False
        yield
    finally:
        for module in active:
            module.training = True
