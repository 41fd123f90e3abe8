import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastdil
from bench import plain

GOLDEN = {"mstcn": ("MultiStageModel", (3, 8, 16, 12, 5)), "mstcn2": ("MS_TCN2", (8, 6, 2, 16, 12, 5))}
ASFORMER = (2, 6, 2, 2, 16, 12, 5, 0.3)
ASRF = (12, 16, 5, 3, 6)


def official(shared, name, model):
    """The golden file in float64. The model gets its weights, whose keys must be in the same order."""
    golden = {key: torch.from_numpy(array) for key, array in np.load(shared / f"golden/{name}.npz").items()}
    weights = {key.removeprefix("param/"): golden[key] for key in golden if key.startswith("param/")}
    assert list(model.state_dict()) == list(weights)
    model.double().eval().load_state_dict(weights)
    return {key: x.double() if x.is_floating_point() else x.long() for key, x in golden.items()}


def assert_reproduces(golden, model, loss, **outputs):
    loss.backward()
    grads = {f"grad/{key}": 0 * p if p.grad is None else p.grad for key, p in model.named_parameters()}
    for key, tensor in ({"loss": loss} | outputs | grads).items():
        torch.testing.assert_close(tensor, golden[key].double(), rtol=1e-6, atol=1e-9, msg=key)


@pytest.mark.parametrize("name", GOLDEN)
def test_ms_tcn_reproduces_the_official_code(shared, name):
    kind, sizes = GOLDEN[name]
    model = getattr(plain, kind)(*sizes)
    golden = official(shared, name, model)
    mask = golden["mask"].double()
    logits = model(golden["x"], mask if name == "mstcn" else None)
    assert_reproduces(golden, model, plain.SegmentationLoss()(logits, golden["target"], mask), logits=logits)


def test_asformer_reproduces_the_official_code_in_both_window_forms(shared):
    model = plain.MyTransformer(*ASFORMER)
    golden = official(shared, "asformer", model)
    logits = model(golden["x"])
    assert_reproduces(golden, model, plain.SegmentationLoss()(logits, golden["target"]), logits=logits)

    model = plain.MyTransformer(*ASFORMER, window_form="paper")
    official(shared, "asformer", model)
    torch.testing.assert_close(model(golden["x"]), golden["logits_sliding"], rtol=1e-6, atol=1e-9)


def test_asrf_and_its_loss_reproduce_the_official_code(shared):
    model = plain.ActionSegmentRefinementFramework(*ASRF)
    golden = official(shared, "asrf", model)
    model.training = True
    classes, boundaries = model(golden["x"])
    criterion = plain.ASRFLoss(golden["class_weight"], golden["pos_weight"].item())
    loss = criterion((classes, boundaries), golden["target"], golden["x"])
    logits = {"logits": torch.stack(classes), "boundary_logits": torch.stack(boundaries)}
    assert_reproduces(golden, model, loss, **logits)


@pytest.mark.parametrize(
    "build",
    [
        lambda: plain.MyTransformer(*ASFORMER),
        lambda: plain.MyTransformer(*ASFORMER, window_form="paper"),
        lambda: plain.ActionSegmentRefinementFramework(*ASRF),
    ],
    ids=["asformer", "asformer-paper", "asrf"],
)
def test_a_mask_gives_each_video_the_result_that_it_has_alone(build):
    model, x, lengths = build().double().eval(), torch.randn(3, 12, 41).double(), [41, 32, 5]
    together = tree_leaves(model(x, (torch.arange(41) < torch.tensor(lengths)[:, None, None]).double()))
    for index, length in enumerate(lengths):
        alone = tree_leaves(model(x[index : index + 1, :, :length]))
        torch.testing.assert_close([y[..., index : index + 1, :, :length] for y in together], alone)


@pytest.mark.parametrize(("kind", "sizes"), GOLDEN.values())
def test_peers_have_the_keys_of_fastdil_in_the_same_order(kind, sizes):
    assert list(getattr(plain, kind)(*sizes).state_dict()) == list(
        getattr(fastdil, kind)(*sizes).state_dict()
    )
