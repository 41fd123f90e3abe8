"""What the launchers ask of the GPU, checked without one."""

from pathlib import Path

import pytest
import torch

import fastdil

pytest.importorskip("triton")


from fastdil.kernels import backend
from fastdil.kernels.host import arguments
from tests.kernels.recording import name_of, recorded_launches
from tests.kernels.support import TorchLaunches, step
from tests.replay.recorded_graphs import recorded_graphs


def test_a_step_of_ms_tcn2_takes_at_most_150_launches():
    model = fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19)
    with recorded_launches() as launches, TorchLaunches() as others:
        step(model, 1, 600)
    assert len(launches) > 82, "each of 41 layers runs forward and backward"
    assert others.count > 4, "each stage draws a seed"
    assert len(launches) + others.count <= 150


@pytest.mark.parametrize("with_lengths", [False, True])
def test_no_length_batch_size_or_seed_compiles_anything_new(with_lengths):
    model = fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19)
    compiled = []
    for batch, length in [(1, 600), (1, 1), (1, 16), (3, 1), (16, 17), (2, 1025)]:
        with recorded_launches() as launches:
            step(model, batch, length, with_lengths)
        compiled.append({launch.key() for launch in launches})
    assert all(keys == compiled[0] for keys in compiled)


def test_frozen_layers_get_no_backward_launches():
    stage = fastdil.SingleStageModel(10, 64, 8, 5).requires_grad_(False)
    stage.layers[8].requires_grad_(True)
    with recorded_launches() as launches:
        stage(torch.empty(1, 8, 9)).sum().backward()
    names = [name_of(launch) for launch in launches]
    assert (names.count("layer_bwd_kernel"), names.count("layer_weight_grad_kernel")) == (2, 1)
    assert "projection_weight_grad_kernel" not in names


def test_too_many_frames_are_refused():
    with pytest.raises(ValueError, match=r"got B=2, T=1073741824"):
        arguments.batch_of(torch.empty(2, 1, 2**30, device="meta"), None, None)


def test_other_devices_are_refused_with_the_reason():
    assert "NVIDIA GPU, not on meta" in backend.refusal(torch.device("meta"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU tensors")
def test_a_frozen_model_packs_its_weights_once(triton_target):
    model, x = fastdil.SingleStageModel(1, 8, 6, 4).eval(), torch.randn(1, 6, 9)
    frozen = fastdil.freeze(model)
    frozen(x)
    with recorded_launches() as launches:
        frozen(x)
    assert list(map(name_of, launches)) == ["enter_kernel", "layer_fwd_kernel", "leave_kernel"]
    assert torch.equal(frozen(2 * x), model(2 * x))


def test_a_lone_layer_takes_eight_launches():
    with recorded_launches() as launches:
        fastdil.DilatedResidualLayer(2, 64, 64)(torch.empty(1, 64, 9, requires_grad=True)).sum().backward()
    assert len(launches) == 8


def test_a_first_replayed_step_compiles_as_many_kernels_as_the_docs_say():
    model = fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19)
    train = fastdil.TrainStep(model, fastdil.SegmentationLoss(), torch.optim.SGD(model.parameters(), 0))
    with recorded_graphs(), recorded_launches() as launches:
        train(torch.zeros(1, 2048, 9), torch.zeros(1, 9, dtype=torch.int64))
    count = len({launch.key() for launch in launches})
    assert f"compiles {count} kernels" in (Path(__file__).parents[2] / "docs/gpu.md").read_text("utf-8")
