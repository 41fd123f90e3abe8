import torch

from bench.memory import allocated_by


def test_peak_counts_temporaries_and_held_counts_only_what_survives():
    existing = torch.ones(1000)

    def call():
        return torch.cat([existing] * 3)[:1000].clone()

    assert allocated_by(call, torch.device("cpu")) == (16_000, 4_000)
