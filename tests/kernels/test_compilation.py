"""Every kernel compiles for each supported chip, in the configurations that the launchers choose."""

import pytest

pytest.importorskip("triton")

from tests.kernels.ahead_of_time import CHIPS, SCENARIOS
from tests.kernels.support import compiled_kernels

WITHOUT_PRODUCTS = (
    "pack_kernel",
    "pack_and_enter_kernel",
    "leave_and_add_kernel",
    "edge_sums_kernel",
    "add_splits_kernel",
    "loss_fwd_kernel",
    "loss_total_kernel",
    "loss_bwd_kernel",
)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("architecture", CHIPS)
def test_kernels_fit_the_chip(architecture, scenario):
    kernels = compiled_kernels(architecture, scenario)
    assert {"layer_fwd_kernel", "layer_bwd_kernel"} <= {kernel["name"] for kernel in kernels}
    assert not [kernel for kernel in kernels if kernel["shared"] > CHIPS[architecture].shared_memory]
    assert not [kernel for kernel in kernels if kernel["atomics"]]
    if scenario not in ("narrow", "wide"):
        assert not [kernel for kernel in kernels if kernel["spilled"]]
        only_copies = ("enter_kernel", "leave_kernel") if scenario == "lone-layers" else ()
        multiplying = [kernel for kernel in kernels if kernel["name"] not in WITHOUT_PRODUCTS + only_copies]
        assert not [kernel for kernel in multiplying if not kernel["tensor_cores"]]
