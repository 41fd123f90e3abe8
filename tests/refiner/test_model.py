import pickle
import subprocess
import sys

import pytest
import torch

from fastdil import DilatedResidualLayer, TemporalSegmentTransformer
from fastdil.refiner.model import MAX_SEGMENTS
from tests.refiner.support import CLASSES, FEATURES, small_refiner, video


def test_the_default_sizes_are_the_papers():
    refiner = TemporalSegmentTransformer(2048, 19)
    convs = [layer.conv_dilated for layer in refiner.modules() if isinstance(layer, DilatedResidualLayer)]
    assert [(conv.dilation[0], conv.out_channels) for conv in convs] == [(2**i, 64) for i in range(10)]
    assert [layer.to_segments.out.out_features for layer in refiner.decoder] == [256, 256]


@pytest.mark.parametrize("sizes", [[1], [300], [1] * 300], ids=["one frame", "one segment", "every frame"])
def test_extreme_segmentations_predict_and_train(native, sizes):
    refiner, features, logits = (x.to(native.device) for x in (small_refiner(), *video(sizes)))
    labels = refiner.predict(features, logits)
    assert (labels.shape, labels.dtype) == ((1, sum(sizes)), torch.int64)
    proposals = refiner.train()(features, logits)
    assert len(proposals.logits) == len(sizes)
    refiner.loss(proposals, torch.ones_like(labels)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in refiner.parameters())


def test_lengths_give_each_video_its_own_result_whatever_the_padding_holds(native):
    refiner = small_refiner().to(native.device)
    videos = [[x.to(native.device) for x in video(sizes)] for sizes in ([30, 2, 9], [1], [5, 70, 1, 1, 20])]
    lengths = [features.shape[2] for features, _ in videos]
    batch = [
        torch.cat([torch.nn.functional.pad(x, (0, 100 - x.shape[2]), value=torch.nan) for x in side])
        for side in zip(*videos, strict=True)
    ]
    together = refiner(*batch, lengths=lengths).logits
    alone = torch.cat([refiner(*one).logits for one in videos])
    torch.testing.assert_close(together, alone)
    gradients = (
        torch.autograd.grad(x.square().sum(), refiner.frame_encoder.parameters()) for x in (together, alone)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    for row, one, length in zip(refiner.predict(*batch, lengths=lengths), videos, lengths, strict=True):
        assert torch.equal(row[:length], refiner.predict(*one)[0])
        assert not row[length:].any()


def test_predict_takes_the_last_stage_and_runs_without_dropout():
    refiner, (features, logits) = small_refiner(dropout=0.9), video([3] * 40)
    expected = refiner.predict(features, logits)
    assert torch.equal(refiner.train().predict(features, torch.stack([-logits, logits])), expected)
    assert all(module.training for module in refiner.modules())


def test_a_hook_on_an_encoder_layer_takes_effect():
    refiner, inputs = small_refiner(), video([20, 30])
    plain = refiner(*inputs).logits
    refiner.frame_encoder.layers[3].register_forward_hook(lambda module, args, result: 2 * result)
    assert not torch.allclose(refiner(*inputs).logits, plain)


def test_autocast_stays_close(native):
    refiner, features, logits = (x.to(native.device) for x in (small_refiner(), *video([700, 2, 400])))
    with torch.autocast(native.device, torch.bfloat16):
        proposals = refiner(features, logits)
        loss = refiner.loss(proposals, refiner.predict(features, logits))
    loss.backward()
    torch.testing.assert_close(proposals.logits.float(), refiner(features, logits).logits, rtol=0, atol=0.05)


def trained_against(corrupt, steps=80):
    """Drafts, refined labels and the truth of fresh videos, which have five segments of 40 frames."""
    refiner = TemporalSegmentTransformer(FEATURES, CLASSES, width=32, frame_width=8)
    optimizer = torch.optim.Adam(refiner.parameters(), 3e-3)

    def examples(count):
        classes = torch.randint(1, CLASSES, (count, 5)).cumsum(1) % CLASSES
        truth = classes.repeat_interleave(40, 1)
        features, logits = (torch.eye(FEATURES)[x].transpose(1, 2) for x in (truth, corrupt(classes)))
        return features + 0.2 * torch.randn_like(features), logits[:, :CLASSES], truth

    for _ in range(steps):
        features, logits, truth = examples(8)
        optimizer.zero_grad()
        refiner.loss(refiner(features, logits), truth).backward()
        optimizer.step()
    features, logits, truth = examples(64)
    return logits.argmax(1), refiner.predict(features, logits), truth


def test_it_learns_to_remove_spurious_segments_without_spilling_over_neighbours():
    def split(classes):
        draft = classes.repeat_interleave(40, 1)
        draft[:, 20::40] = torch.randint_like(classes, CLASSES)
        return draft

    drafts, labels, truth = trained_against(split)
    assert torch.equal(labels[:, 20::40], truth[:, 20::40])
    assert (labels != truth).sum() < 0.5 * (drafts != truth).sum()


def test_it_learns_to_move_boundaries():
    def shifted(classes):
        bounds = torch.arange(1, 5) * 40 + torch.randint(-10, 11, (len(classes), 1, 4))
        return classes.gather(1, (torch.arange(200)[:, None] >= bounds).sum(2))

    drafts, labels, truth = trained_against(shifted)
    assert (labels != truth).sum() < 0.1 * (drafts != truth).sum()


def test_a_short_true_segment_survives_where_a_spurious_one_is_removed():
    refiner = TemporalSegmentTransformer(FEATURES, CLASSES, width=16, frame_width=8, frame_dropout=0)
    optimizer = torch.optim.Adam(refiner.parameters(), 3e-3)
    refiner.frame_head.classifier.weight.data = 4 * torch.eye(CLASSES, FEATURES)[..., None]  # the backbone's

    def examples(count):
        """Every draft has three frames of another class in its middle, which is true in half of them."""
        drafts = torch.randint(CLASSES, (count, 1)).repeat(1, 60)
        truth = drafts.clone()
        drafts[:, 30:33] = (drafts[:, :1] + torch.randint(1, CLASSES, (count, 1))) % CLASSES
        truth[::2] = drafts[::2]
        features, logits = (torch.eye(FEATURES)[x].transpose(1, 2) for x in (truth, drafts))
        return features + 0.2 * torch.randn_like(features), logits[:, :CLASSES], truth

    for _ in range(120):
        features, logits, truth = examples(16)
        optimizer.zero_grad()
        refiner.loss(refiner(features, logits), truth).backward()
        optimizer.step()
    features, logits, truth = examples(200)
    right = (refiner.predict(features, logits)[:, 31] == truth[:, 31]).view(-1, 2)
    survived, removed = right.float().mean(0)
    assert min(survived, removed) > 0.9


@pytest.mark.parametrize("frame_head", [True, False])
@pytest.mark.parametrize("part", ["class_head", "offset_head", "frame_attention", "segment_attention"])
def test_a_part_can_be_left_out(part, frame_head):
    whole, refiner = (
        small_refiner(frame_head=frame_head),
        small_refiner(frame_head=frame_head, **{part: False}),
    )
    name = {"frame_attention": "to_frames", "segment_attention": "to_segments"}.get(part, part)
    assert [any(name in key for key in one.state_dict()) for one in (whole, refiner)] == [True, False]
    proposals = refiner(*video([30, 5, 20, 9]))
    refiner.loss(proposals, torch.arange(64)[None] // 16).backward()
    assert all(p.grad is not None for p in refiner.parameters() if p.requires_grad)
    assert part != "class_head" or torch.equal(proposals.logits.argmax(1), proposals.segments.labels)
    assert part != "offset_head" or not proposals.offsets.any()


@pytest.mark.parametrize("strict", [True, False])
def test_weights_without_a_frame_head_are_refused_with_the_option_that_loads_them(strict):
    saved, inputs = small_refiner(frame_head=False), video([30, 5, 20, 9, 70])
    weights = torch.nn.Sequential(saved).state_dict()
    with pytest.raises(RuntimeError, match="frame_head=False"):
        torch.nn.Sequential(small_refiner()).load_state_dict(weights, strict=strict)
    loaded = torch.nn.Sequential(small_refiner(frame_head=False))
    loaded.load_state_dict(weights, strict=strict)
    assert torch.equal(loaded[0](*inputs).offsets, saved(*inputs).offsets)


def test_the_backbones_share_holds_a_frame_head_that_has_drifted():
    plain, (features, logits) = small_refiner(), video([30, 20, 70])
    mixed, logits = small_refiner(backbone_share=0.25), 100 * logits
    mixed.load_state_dict(plain.state_dict())
    own, found = (one(features, logits).segments.frame_logits for one in (plain, mixed))
    torch.testing.assert_close(found, 0.75 * own + 0.25 * logits)
    assert (mixed.predict(features, logits) == logits.argmax(1)).all()
    assert (plain.predict(features, logits) != logits.argmax(1)).any()

    padded = (torch.nn.functional.pad(x, (0, 9), value=torch.nan) for x in (features, logits))
    assert torch.equal(mixed.predict(*padded, lengths=[120])[:, :120], logits.argmax(1))


@pytest.mark.parametrize(("share", "survives"), [(0.0, False), (0.5, True)])
def test_the_backbones_share_keeps_a_short_segment_that_the_frames_support(share, survives):
    refiner = TemporalSegmentTransformer(2, 2, width=8, frame_width=4, backbone_share=share)
    logits = 0.2 * torch.eye(2)[torch.tensor([0] * 400 + [1] * 4 + [0] * 400)].T[None]
    refiner.frame_head.classifier.load_state_dict({"weight": torch.eye(2)[..., None], "bias": torch.zeros(2)})
    assert refiner.predict(logits, logits)[0, 400:404].tolist() == [survives] * 4


def test_a_refiner_that_was_pickled_before_there_was_a_frame_head_gives_its_labels():
    refiner, inputs = small_refiner(frame_head=False), video([30, 2, 9])
    expected = refiner.predict(*inputs)
    del refiner.frame_head, refiner.order, refiner.backbone_share
    assert torch.equal(pickle.loads(pickle.dumps(refiner)).predict(*inputs), expected)
    assert pickle.loads(pickle.dumps(small_refiner(frame_head=True))).frame_head is not None


def test_loading_all_but_the_weights_of_the_classes_keeps_the_frame_head():
    refiner, other = small_refiner(), small_refiner().state_dict()
    parts = ("class_head", "frame_head", "order", "segment_encoder.category")
    refiner.load_state_dict({key: other[key] for key in other if not key.startswith(parts)}, strict=False)
    assert refiner.state_dict().keys() == other.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, logits: (x[:, :3], logits), r"features must have shape \(B,5,T\)"),
        (lambda x, logits: (x, logits[..., :4]), r"logits must have shape \(1,4,9\)"),
        (lambda x, logits: (x, logits.index_fill(2, torch.tensor(3), torch.nan)), "logits must hold no NaN"),
        (lambda x, logits: (x.index_fill(2, torch.tensor(3), torch.inf), logits), "non-finite"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        small_refiner().predict(*change(*video([4, 5])))


def test_too_many_segments_are_refused_before_any_layer_runs():
    refiner = small_refiner()
    refiner.frame_encoder.register_forward_pre_hook(lambda *_: pytest.fail("the encoder ran"))
    with pytest.raises(ValueError, match=f"{MAX_SEGMENTS + 1} segments.*max_segments={MAX_SEGMENTS}"):
        refiner.predict(*video([1] * (MAX_SEGMENTS + 1)))


HOUR_OF_SEGMENTS = """
import torch, fastdil
from pathlib import Path
def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) // 1024
refiner, features = fastdil.TemporalSegmentTransformer(64, 19), torch.randn(1, 64, 54_000)
logits = torch.eye(19)[torch.arange(54_000) * 5_000 // 54_000 % 19].T[None]
before = megabytes("VmRSS:")
refiner.loss(refiner(features, logits), refiner.predict(features, logits)).backward()
print(megabytes("VmHWM:") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_hour_with_5000_segments_needs_less_than_one_dense_matrix():
    used = subprocess.run([sys.executable, "-c", HOUR_OF_SEGMENTS], capture_output=True, check=True).stdout
    assert int(used) < 54_000 * 5_000 * 4 / 2**20


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_features_of_another_dtype_are_refused(dtype):
    with pytest.raises(TypeError, match="features must have the parameters' dtype"):
        small_refiner().predict(*video([3, 4], dtype))
