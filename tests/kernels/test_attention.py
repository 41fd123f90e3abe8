"""What is particular to the attention kernels, checked without a GPU. tests/ops has their values."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

from fastdil.asformer import MyTransformer
from fastdil.frozen_stages import FrozenStage
from fastdil.kernels.device import norm
from fastdil.kernels.host import chip, windows
from fastdil.spec import Window
from tests.kernels.precisions import tf32, tf32_in_turn
from tests.kernels.recording import name_of, recorded_launches
from tests.kernels.support import TorchLaunches, assert_fit, checked_launches, interpreter, step
from tests.support import AttentionCase, WindowCase, assert_agree, attention_stack, relative_error

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="relies on Triton's interpreter")


def nothing(name):
    return False


@pytest.fixture(scope="module")
def model():
    return MyTransformer(3, 10, 2, 2, 64, 2048, 19, 0.3)


def test_a_step_of_asformer_takes_at_most_500_launches(model):
    with recorded_launches() as launches, TorchLaunches() as others:
        step(model, 1, 600)
    names = [name_of(launch) for launch in launches]
    assert names.count("attend_fwd_kernel") == names.count("attend_bwd_kernel") == 40
    assert len(launches) + others.count <= 500


@pytest.mark.parametrize("with_lengths", [False, True])
def test_no_length_or_batch_size_compiles_anything_new(model, with_lengths):
    compiled = []
    for batch, length in [(1, 600), (1, 1), (16, 17)]:
        with recorded_launches() as launches:
            step(model, batch, length, with_lengths)
        compiled.append({launch.key() for launch in launches})
    assert all(keys == compiled[0] for keys in compiled)


def saved_bytes(model, frames):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with recorded_launches(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(torch.empty(1, 2048, frames))
    return sum(storages.values())


def test_a_frame_saves_a_quarter_of_plain_pytorchs_94_kilobytes(model):
    short, middle, long = (saved_bytes(model, frames) for frames in (100, 1100, 2100))
    assert long - middle == middle - short
    assert (long - middle) / 1000 < 94_000 / 4


def test_frozen_layers_get_no_backward_launches():
    case = AttentionCase.random(attention_stack("official", [1, 2, 4, 8]), 1, 9, 8)
    with recorded_launches() as launches:
        case.fused("cpu", wanted="parameter 47".__eq__)
    names = [name_of(launch) for launch in launches]
    assert (names.count("attend_bwd_kernel"), names.count("attention_weight_grad_kernel")) == (1, 1)


def test_a_frozen_stage_packs_once(triton_target):
    case = AttentionCase.random(attention_stack("official", [2]), 1, 9, 8)
    x, *parameters = (tensor.to(triton_target.device) for tensor in (case.x, *case.parameters))
    frozen = FrozenStage(case.spec, parameters)
    frozen(x, None, None)
    assert_agree({"features": frozen(x, None, None).features}, case.plain(wanted=nothing))
    with recorded_launches() as launches:
        frozen(x, None, None)
    assert [name_of(launch) for launch in launches][:2] == ["enter_kernel", "convolve_fwd_kernel"]


def test_the_default_kernels_fit_an_h100():
    """slow_attention.py has the other chips and dtypes."""
    assert_fit(90, "attention-tf32")


def test_too_many_frames_are_refused():
    with pytest.raises(ValueError, match="at most 268435456 frames"):
        windows.check_frames(torch.empty(1, 1, 2**28 + 1, device="meta"))


@interpreted
@pytest.mark.parametrize(
    ("width", "value_width", "frames", "decoder"), [(8, 8, 70, False), (40, 65, 9, True)]
)
def test_stage_programs_keep_to_their_own_memory(triton_target, width, value_width, frames, decoder):
    spec = attention_stack("official", [64, 2], 8, value_width, dropout=0.5)
    case = AttentionCase.random(spec, 2, frames, width, decoder=decoder)
    case.lengths = torch.tensor([frames, 3])
    with checked_launches() as checked:
        case.fused("cpu")
        case.fused("cpu", wanted=nothing)
    assert {"attend_fwd_kernel", "attend_bwd_kernel", "attention_weight_grad_kernel"} <= checked


@interpreted
def test_window_programs_keep_to_their_own_memory(triton_target):
    with checked_launches() as checked:
        WindowCase.random(Window(6, "official"), 2, 70, 4, 65, "float mask").fused("cpu")
    assert checked == {"window_enter_kernel", "window_fwd_kernel", "window_bwd_kernel"}


@interpreted
def test_padded_tiles_cost_no_product(triton_target):
    counts, builder = [], interpreter.InterpreterBuilder
    for frames in (20, 300):
        case = AttentionCase.random(attention_stack("whole", [2]), 1, frames, 8)
        case.lengths = torch.tensor([20])
        with mock.patch.object(builder, "create_dot", autospec=True, side_effect=builder.create_dot) as dots:
            case.fused("cpu")
        counts.append(dots.call_count)
    assert counts[0] == counts[1] > 0


@interpreted
def test_amperes_tiles_and_a_norm_of_several_steps_match_the_reference(triton_target):
    case = AttentionCase.draw(attention_stack("official", [32, 6]), 1, 150, 8)
    with (
        mock.patch.object(chip, "of", return_value=chip.Chip(84, 101376, hopper=False)),
        mock.patch.object(norm, "_PAIRS", tl.constexpr(2)),
    ):
        assert_agree(case.fused("cpu"), case.plain())


@interpreted
@pytest.mark.parametrize(("forward", "backward"), [(True, True), (True, False), (False, True)])
def test_gradients_keep_tf32_accuracy_even_if_the_setting_changes(triton_target, forward, backward):
    case = AttentionCase.steady(attention_stack("official", [4, 16]), 1, 40, 16)
    with tf32_in_turn(forward, backward):
        assert_agree(case.fused("cpu"), case.plain(), 2**-8)


@interpreted
def test_window_attention_uses_tf32_only_when_matrix_products_may(triton_target):
    case = WindowCase.random(Window(8, "official"), 1, 40, 16, 16)
    with tf32():
        fused, exact = case.fused("cpu"), case.plain()
    assert_agree(fused, exact, 2**-10)
    assert relative_error(fused["result"], exact["result"]) > 2e-5
