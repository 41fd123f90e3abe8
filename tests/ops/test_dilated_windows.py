"""`window_attention` with a reach and with a dilation, against a loop over the frames."""

import random

import pytest
import torch

import fastdil
from fastdil import reference
from fastdil.functional import window_attention
from fastdil.spec import WINDOW_FORMS, Window
from tests.support import WindowCase, assert_agree, to


def fused(case, device, dilation=1):
    def run(window, *tensors):
        *tensors, lengths = tensors
        options = {"window_form": window.form, "reach": window.reach, "dilation": dilation}
        return window_attention(*tensors[:3], window.size, tensors[3], lengths=lengths, **options)

    return case._results(run, device, torch.float32)


def block_by_block(window, query, key, value, mask, lengths):
    """A place outside the sequence has a score of 0, and only a weight of 1e-6 in the denominator."""
    result = torch.zeros_like(value)
    for index in range(len(query)):
        length = query.shape[2] if lengths is None else int(lengths[index])
        for start in range(0, length, window.size):
            own = slice(start, min(start + window.size, length))
            seen = slice(max(start - window.reach, 0), min(start + window.size + window.reach, length))
            powers = (query[index, :, own].T @ key[index, :, seen] / query.shape[1] ** 0.5).exp()
            outside = window.size + 2 * window.reach - (seen.stop - seen.start)
            shares = powers / (powers.sum(1, keepdim=True) + 1e-6 * outside / (1 + 1e-6))
            result[index, :, own] = value[index, :, seen] @ shares.T
    return result


@pytest.mark.parametrize(("size", "reach", "frames"), [(1, 2, 40), (6, 20, 33), (64, 32, 151), (3, 500, 9)])
def test_a_block_sees_its_reach_on_both_sides(target, size, reach, frames):
    """Every real score is near -14, so that the places outside the sequence weigh as much as the keys."""
    case = WindowCase.random(Window(size, "block", reach), 2, frames, 4, 5, "lengths")
    case.inputs["query"][:, 0], case.inputs["key"][:, 0] = 4, -7
    exact = case._results(block_by_block, "cpu", torch.float64)
    assert_agree(case.plain(), exact, 1e-12)
    assert_agree(fused(case, target.device), exact)


def test_a_reach_takes_a_mask(target):
    case = WindowCase.random(Window(8, "block", 5), 2, 45, 4, 4, "float mask")
    assert_agree(fused(case, target.device), case.plain())


def phase_by_phase(dilation):
    def run(window, query, key, value, mask, lengths):
        result = torch.zeros_like(value)
        for index in range(len(query)):
            length = query.shape[2] if lengths is None else int(lengths[index])
            for phase in range(min(dilation, length)):
                own = slice(index, index + 1), ..., slice(phase, length, dilation)
                heads = query[own], key[own], value[own]
                result[own] = reference.window_attention(window, *heads, None if mask is None else mask[own])
        return result

    return run


@pytest.mark.parametrize("form", WINDOW_FORMS)
def test_a_dilation_keeps_the_phases_apart(target, form):
    pick = random.Random(form).choice
    for _ in range(1 if target.interpreted else 12):
        window = Window(pick([2, 5, 16]), form, pick([0, 3]) * (form == "block"))
        dilation = 2 if target.interpreted else pick([2, 3, 8, 29])
        padding = pick([None, "lengths", "float mask"]), pick(["contiguous", "sliced"])
        case = WindowCase.random(window, 2, pick([32, 75]), 4, 3, *padding)
        exact = case._results(phase_by_phase(dilation), "cpu", torch.float64)
        assert_agree(fused(case, target.device, dilation), exact)


def test_a_dilation_beyond_the_sequence_leaves_each_frame_alone(native):
    query, key, value = to(native.device, *torch.randn(3, 2, 4, 9))
    assert_agree(
        {"y": window_attention(query, key, value, 3, window_form="paper", dilation=2**40)}, {"y": value}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["trace", "compile"])
def test_one_graph_with_a_dilation_serves_every_length(tool):
    def attend(x):
        return window_attention(x, x, x, 1, window_form="block", reach=1, dilation=4)

    torch.compiler.reset()
    if tool == "trace":
        graph, lengths = torch.jit.trace(attend, torch.randn(2, 3, 3)), (3, 8, 21)
    else:
        graph, lengths = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True), (21, 16, 30)
    for frames in lengths:
        x = torch.randn(2, 3, frames)
        with torch.compiler.set_stance("default" if frames == 21 else "fail_on_recompile"):
            assert_agree({"y": graph(x)}, {"y": attend(x)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reach": 2}, "needs window_form"),
        ({"reach": -1}, "reach must"),
        ({"reach": 2**62}, "reach must be at most"),
        ({"dilation": 0}, "dilation must"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fastdil.functional.window_attention(*torch.ones(3, 1, 2, 5), 3, **options)
