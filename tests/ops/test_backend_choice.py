import warnings

import pytest
import torch

import fastdil
from fastdil.backends import cpu


@pytest.mark.parametrize("compiled", [False, True])
def test_a_device_without_kernels_is_named_once_with_the_reason(monkeypatch, compiled):
    torch.compiler.reset()
    layer, x = fastdil.DilatedResidualLayer(2, 8, 8).eval(), torch.randn(1, 8, 20)
    expected, reason = layer(x), f"this one is too old ({compiled=})"
    monkeypatch.setattr(cpu, "refusal", lambda device: reason)
    run = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            torch.testing.assert_close(run(x), expected)
    assert sum(reason in str(warning.message) for warning in caught) == 1


@pytest.mark.filterwarnings("error")
def test_calls_that_no_kernel_is_meant_for_are_silent():
    layer, x = fastdil.DilatedResidualLayer(2, 8, 8).eval(), torch.randn(1, 8, 20)
    assert layer.double()(x.double()).dtype == torch.float64
    assert layer.float().to("meta")(x.to("meta")).is_meta
