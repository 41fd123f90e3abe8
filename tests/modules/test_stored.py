"""Models, frozen models and streams that version 0.2 pickled whole. Never make that file anew."""

from pathlib import Path

import torch


def test_they_load_and_give_the_results_that_they_gave():
    stored = torch.load(Path(__file__).parent / "stored/pickled-0.2.pt", weights_only=False)
    results = {name: model(stored["x"]) for name, model in stored["models"].items()}
    torch.testing.assert_close(results, stored["results"])
    torch.testing.assert_close(stored["criterion"](results["ms-tcn"], stored["target"]), stored["loss"])
