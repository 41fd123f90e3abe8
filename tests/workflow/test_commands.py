import pytest
import torch

import fastdil
from fastdil.backends import cpu
from fastdil.workflow.evaluation import evaluate


def test_demo_learns_and_draws_a_timeline(command, out):
    outcome = command("demo", "--out", out)
    scores = evaluate(out / "data", out / "run")
    assert scores["F1@50"] > 85
    assert f"{scores['Acc']:.2f}" in outcome.out
    assert (out / "timeline.png").read_bytes().startswith(b"\x89PNG")
    command("demo", "--out", out).assert_refused(out, "another --out")


def test_info_names_versions_and_the_instruction_set(command):
    text = command("info").out
    assert fastdil.__version__ in text
    assert torch.__version__ in text
    assert f"instruction set  {cpu.instruction_set()} " in text


@pytest.mark.parametrize("name", ["demo", "train", "refine", "predict", "eval", "plot", "info"])
def test_every_command_has_help(command, name):
    outcome = command(name, "--help")
    assert outcome.status == 0
    assert f"fastdil {name}" in outcome.out


def test_an_unwritable_out_is_one_message(command, data, clean_run):
    command("predict", clean_run, data, "--out", data / "mapping.txt" / "out").assert_refused("mapping.txt")
