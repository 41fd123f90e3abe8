import os
import subprocess
import sys

import pytest
import torch

from fastdil.backends import cpu


def in_use_with(variable):
    code = "from fastdil.backends import cpu; print(cpu.instruction_set())"
    environment = os.environ | {"FASTDIL_ISA": variable}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_whatever_torch_can_use_is_offered():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert capability in cpu.instruction_sets() or not capability.startswith("avx")
    assert cpu.instruction_sets()[-1] in ("baseline", "neon")


def test_a_choice_lasts_for_its_block():
    before, last = cpu.instruction_set(), cpu.instruction_sets()[-1]
    with cpu.use_instruction_set(last):
        assert cpu.instruction_set() == last
    assert cpu.instruction_set() == before


def test_a_set_that_cannot_run_here_is_refused():
    with pytest.raises(ValueError, match=cpu.instruction_sets()[0]), cpu.use_instruction_set("altivec"):
        pass


def test_the_environment_can_choose():
    assert in_use_with(cpu.instruction_sets()[-1]).stdout.strip() == cpu.instruction_sets()[-1]


def test_a_wrong_choice_in_the_environment_is_named():
    assert "FASTDIL_ISA must be one of" in in_use_with("altivec").stderr
