import json
import os
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from bench import __main__ as command
from bench import workers
from bench.measure import DeviceLost
from bench.results import Report, Result

ROOT = Path(__file__).parents[2]
LOSS = "loss-19/training/6000"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the quick suite's three small cases in this process, with `measure` standing in for the work."""
    monkeypatch.setattr(workers, "Pool", lambda size, environment: ThreadPoolExecutor(size))
    monkeypatch.setattr(command, "describe_machine", lambda settings: {"threads": settings.threads})
    monkeypatch.setattr(command, "draw_chart", lambda report, path: None)
    out = tmp_path / "run.json"

    def run(measure, *options):
        monkeypatch.setattr(
            workers, "measure", lambda case, settings, excluded: measure(case.label, excluded)
        )
        status = command.main(["--suite", "quick", "--case", "*-layer", "loss*", "--out", str(out), *options])
        return status, Report.load(out).results

    return run


def succeed(label, excluded):
    return Result(label)


def test_the_command_prints_a_table_and_writes_json_and_a_chart(tmp_path, capsys):
    out = tmp_path / "new" / "run.json"
    assert command.main(["--suite", "quick", "--case", LOSS, "--budget", "0", "--out", str(out)]) == 0
    report = Report.load(out)
    assert [entry.contestant for entry in report.results[0].entries if entry.ranked] == ["fastdil", "eager"]
    assert report.machine["backend"] == "cpu"
    assert LOSS in capsys.readouterr().out
    assert out.with_suffix(".png").exists()


def test_a_crash_costs_one_case_and_resuming_repeats_only_that(run):
    def crash_once(label, excluded):
        if label.startswith("dual"):
            raise BrokenExecutor("died")
        return Result(label, figures={"first run": 1})

    status, results = run(crash_once)
    assert (status, [result.failure for result in results]) == (1, [None, "BrokenExecutor: died", None])
    status, results = run(succeed, "--resume")
    assert (status, [bool(result.figures) for result in results]) == (0, [True, False, True])


def test_a_case_runs_again_without_the_contestant_that_broke_the_device(run):
    def lose_device(label, excluded):
        if not excluded:
            raise DeviceLost("compile+graph", "capture failed")
        return Result(label, figures=dict.fromkeys(excluded, 1))

    assert [result.figures for result in run(lose_device)[1]] == [{"compile+graph": 1}] * 3


def test_a_run_that_is_out_of_time_keeps_what_it_has(run):
    assert len(run(succeed, "--limit", "0")[1]) == 1


def test_a_partial_rerun_replaces_its_cases_and_the_others_keep_their_settings(run, capsys):
    run(lambda label, excluded: Result(label, figures={"first run": 1}), "--threads", "1")
    _, results = run(succeed, "--threads", "2", "--case", "dual*")
    assert [result.measured_with for result in results] == [{"threads": 1}, {}, {"threads": 1}]
    assert [bool(result.figures) for result in results] == [True, False, True]


def test_resuming_repeats_what_was_measured_with_other_settings(run):
    run(lambda label, excluded: Result(label, figures={"first run": 1}), "--threads", "1")
    assert not any(result.figures for result in run(succeed, "--threads", "2", "--resume")[1])


def test_show_prints_the_saved_results_of_both_devices(capsys):
    assert command.main(["--show", "--case", "ms-tcn++/training/6000"]) == 0
    out = capsys.readouterr().out
    assert out.count("ms-tcn++/training/6000  ") == 2
    assert "H100" in out
    assert "loss-19" not in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resume"], "needs --out"),
        (["--out", "chart.png"], "must name a .json"),
        (["--show", __file__], "holds no results"),
        (["--case", "nothing"], "no case matches"),
        (["--checkpoint", "missing.model"], "no file missing.model"),
        (["--checkpoint", __file__], "is no state_dict"),
    ],
)
def test_bad_options_name_the_cause(options, message, capsys):
    with pytest.raises(SystemExit):
        command.main(options)
    assert message in capsys.readouterr().err


def test_a_child_gets_the_environment_of_its_case_and_the_parent_does_not():
    with workers.Pool(1, {"BENCH_TEST_SWITCH": "on"}) as pool:
        assert pool.submit(os.getenv, "BENCH_TEST_SWITCH").result() == "on"
    assert "BENCH_TEST_SWITCH" not in os.environ


def test_the_cases_run_under_pytest_benchmark(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it switches benchmarks off
    options = [
        f"--bench=--suite quick --case {LOSS}",
        "--benchmark-max-time=0",
        f"--benchmark-json={tmp_path}/b.json",
    ]
    subprocess.run([sys.executable, "-m", "pytest", "bench", "-q", *options], cwd=ROOT, check=True)
    runs = json.loads((tmp_path / "b.json").read_text())["benchmarks"]
    assert [one["param"] for one in runs] == [f"{LOSS}/fastdil", f"{LOSS}/eager"]
