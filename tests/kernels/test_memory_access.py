"""Programs of one launch run in any order, so none may touch what another writes."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import fastdil
from tests.support import FORMS, StageCase, assert_agree, fill_padding, stack, whole_stage

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="traces Triton's interpreter")


def storages(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from storages(arg)
        elif isinstance(arg, torch.Tensor):
            yield arg.untyped_storage()


def check_launch(args, reads, writes):
    """`reads` and `writes` map each program to the addresses that it touched."""
    reads, writes = (
        {key: np.unique(np.concatenate(parts)) for key, parts in log.items()} for log in (reads, writes)
    )
    touched = np.concatenate([*reads.values(), *writes.values()])
    inside = np.zeros(len(touched), bool)
    for storage in storages(args):
        inside |= (touched >= storage.data_ptr()) & (touched < storage.data_ptr() + storage.nbytes())
    assert inside.all(), "an access is out of bounds"
    written = np.concatenate(list(writes.values()))
    assert len(np.unique(written)) == len(written), "two programs write one address"
    for program, addresses in reads.items():
        foreign = np.setdiff1d(addresses, writes.get(program, addresses[:0]), assume_unique=True)
        assert not np.isin(foreign, written).any(), "a program reads what another writes"


@contextmanager
def checked_launches():
    reads, writes, checked = defaultdict(list), defaultdict(list), set()
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, run = builder.create_masked_load, builder.create_masked_store, executor.__call__

    def traced_load(self, pointers, mask, *rest):
        reads[self.grid_idx].append(pointers.data[mask.data.astype(bool)])
        return load(self, pointers, mask, *rest)

    def traced_store(self, pointers, value, mask, *rest):
        writes[self.grid_idx].append(pointers.data[mask.data.astype(bool)])
        return store(self, pointers, value, mask, *rest)

    def checked_run(self, *args):
        reads.clear()
        writes.clear()
        run(self, *args)
        check_launch(args, reads, writes)
        checked.add(self.fn.__name__)

    with (
        mock.patch.multiple(builder, create_masked_load=traced_load, create_masked_store=traced_store),
        mock.patch.object(executor, "__call__", checked_run),
    ):
        yield checked


@pytest.mark.parametrize(("form", "width"), [*((form, 16) for form in FORMS), ("residual", 65)])
def test_stage_programs_keep_to_their_own_memory(triton_target, form, width):
    dilations = [1, 30, 2, 64, 4, 3] if width == 16 else [30]
    spec = whole_stage(form, dilations, 0.5, softmax=True, replicate=form != "official", return_features=True)
    case = StageCase.draw(spec, 2, 45, width, inputs=70, padding="lengths")
    with checked_launches() as checked:
        case.fused("cpu")
        case.fused("cpu", wanted=lambda name: False)
    assert {"layer_fwd_kernel", "layer_bwd_kernel", "layer_weight_grad_kernel"} <= checked


def test_a_lone_layers_merged_programs_keep_to_their_own_memory(triton_target):
    case = StageCase.draw(stack("official", [1, 30]), 2, 45, 16, padding="lengths")
    with checked_launches() as checked:
        assert_agree(case.fused("cpu"), case.plain())
    assert {"pack_and_enter_kernel", "leave_and_add_kernel"} <= checked


def test_loss_programs_keep_to_their_own_memory(triton_target):
    logits = torch.randn(2, 2, 70, 45, requires_grad=True)
    with checked_launches() as checked:
        loss = fastdil.SegmentationLoss(weight=torch.rand(70))(
            logits, torch.randint(70, (2, 45)), lengths=[45, 9]
        )
        (loss + fastdil.TruncatedMSELoss(detach_previous=False)(logits)).backward()
    assert checked == {"loss_fwd_kernel", "loss_total_kernel", "loss_bwd_kernel"}


def test_the_check_sees_a_race():
    buffer = torch.empty(2)
    first, second = (np.array([buffer.data_ptr() + 4 * i], np.uint64) for i in range(2))
    with pytest.raises(AssertionError, match="reads what another writes"):
        check_launch([buffer], reads={0: [second]}, writes={0: [first], 1: [second]})


@pytest.mark.parametrize("lengths", [[40], [200, 3, 1, 70]])
def test_weight_gradients_do_no_work_for_padded_tiles(triton_target, lengths):
    case = StageCase.steady(whole_stage("residual", [1]), len(lengths), 200, 4, inputs=3, classes=2)
    case.lengths = torch.tensor(lengths)
    case.x = fill_padding(case.x, case.lengths)
    builder, executor, kernels, operands = interpreter.InterpreterBuilder, interpreter.GridExecutor, [], []

    def named_run(self, *args, run=executor.__call__):
        kernels.append(self.fn.__name__)
        run(self, *args)

    def watched_dot(self, left, *rest, dot=builder.create_dot):
        if "weight_grad" in kernels[-1]:
            operands.append(left.data.any())
        return dot(self, left, *rest)

    with (
        mock.patch.object(executor, "__call__", named_run),
        mock.patch.object(builder, "create_dot", watched_dot),
    ):
        assert_agree(case.fused("cpu"), case.plain())
    assert operands
    assert all(operands), "a product was taken of padding alone"
