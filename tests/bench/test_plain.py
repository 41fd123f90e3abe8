import numpy as np
import pytest
import torch

import fastdil
from bench import plain

GOLDEN = {"mstcn": ("MultiStageModel", (3, 8, 16, 12, 5)), "mstcn2": ("MS_TCN2", (8, 6, 2, 16, 12, 5))}


@pytest.mark.parametrize("name", GOLDEN)
def test_peers_reproduce_the_official_code(shared, name):
    golden = {key: torch.from_numpy(array) for key, array in np.load(shared / f"golden/{name}.npz").items()}
    kind, sizes = GOLDEN[name]
    model = getattr(plain, kind)(*sizes).double().eval()
    model.load_state_dict({key[len("param/") :]: golden[key] for key in golden if key.startswith("param/")})
    mask = golden["mask"].double()

    logits = model(golden["x"].double(), mask if name == "mstcn" else None)
    loss = plain.SegmentationLoss()(logits, golden["target"].long(), mask)
    loss.backward()

    found = {"logits": logits, "loss": loss} | {f"grad/{key}": p.grad for key, p in model.named_parameters()}
    for key, tensor in found.items():
        torch.testing.assert_close(tensor, golden[key].double(), rtol=1e-6, atol=1e-9, msg=key)


@pytest.mark.parametrize(("kind", "sizes"), GOLDEN.values())
def test_peers_have_the_keys_of_fastdil_in_the_same_order(kind, sizes):
    assert list(getattr(plain, kind)(*sizes).state_dict()) == list(
        getattr(fastdil, kind)(*sizes).state_dict()
    )
