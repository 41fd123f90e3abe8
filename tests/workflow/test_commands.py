import shlex

import pytest
import torch
import typer

import fastdil
from fastdil import backends
from fastdil.backends import cpu
from fastdil.cli import app
from fastdil.workflow.evaluation import evaluate


def test_demo_learns_and_draws_a_timeline(command, out):
    outcome = command("demo", "--out", out)
    scores = evaluate(out / "data", out / "run")
    assert scores["F1@50"] > 85
    assert f"{scores['Acc']:.2f}" in outcome.out
    assert (out / "timeline.png").read_bytes().startswith(b"\x89PNG")
    suggested = next(line for line in outcome.err.splitlines() if "fastdil eval" in line)
    assert "take_cup" in command(*shlex.split(suggested)[1:]).out
    command("demo", "--out", out).assert_refused(out, "another --out")


def test_info_names_versions_and_the_instruction_set(command):
    text = command("info").out
    assert fastdil.__version__ in text
    assert torch.__version__ in text
    assert f"instruction set  {cpu.instruction_set()} " in text


@pytest.mark.parametrize("name", list(typer.main.get_command(app).commands))
def test_every_command_has_help(command, name):
    outcome = command(name, "-h")
    assert outcome.status == 0
    assert f"fastdil {name}" in outcome.out


@pytest.mark.parametrize(("name", "first"), [("train", "--max-dilation"), ("refine", "--class-head")])
def test_the_ablations_come_last_in_the_help(command, name, first):
    before, last = command(name, "-h").out.split("The papers' ablations")
    assert (first in before, first in last, "╭" in last) == (False, True, False)


def test_the_version_is_printed(command):
    assert command("--version")[:2] == (0, f"fastdil {fastdil.__version__}\n")


def test_an_unwritable_out_is_one_message(command, data, clean_run):
    command("predict", clean_run, data, "--out", data / "mapping.txt" / "out").assert_refused("mapping.txt")


def test_info_says_why_a_gpu_is_not_served(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["Tesla T4", "A100"].__getitem__)
    monkeypatch.setattr(backends.load("triton"), "refusal", lambda device: ["too old", None][device.index])
    assert "unavailable (too old) on cuda:0, Tesla T4; ready on cuda:1, A100" in command("info").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --epochs 1.5", "must be an integer, got '1.5'"),
        ("train --seed 1 --seed x", "must be an integer, got 'x'"),
        ("train --loss mse", "must be one of ce, kl, tmse, got 'mse'"),
        ("predict --fps fast", "must be a number, got 'fast'"),
        ("eval --format tex", "must be one of text, markdown, csv, got 'tex'"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_in_plain_words(command, arguments, message):
    outcome = command(*arguments.split())
    assert outcome.status == 2
    assert message in " ".join(outcome.err.replace("│", "").split())
