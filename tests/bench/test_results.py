import json

import pytest
from matplotlib.image import imread

from bench.chart import draw_chart
from bench.results import Entry, Report, Result
from bench.table import print_report

AWKWARD = r"trained-[bold]$\no$/training/9"


@pytest.fixture
def report():
    entries = [
        Entry("fastdil", False, samples_ms=[1, 2, 3], output_error=1e-7, peak_bytes=1_000_000),
        Entry("eager", True, samples_ms=[10], peak_bytes=4_000_000),
        Entry("compile", True, samples_ms=[8]),
        Entry("openvino", True, samples_ms=[1], failure="outputs are off [/]"),
        Entry("fastdil+graph", False, graphed=True, samples_ms=[1]),
        Entry("eager+graph", True, graphed=True, samples_ms=[2.5]),
    ]
    results = [
        Result(AWKWARD, entries, target=3),
        Result("probe", figures={"MB": 7}),
        Result("lost", failure="gone"),
    ]
    return Report({"processor": "abacus"}, results)


def test_speedup_is_over_the_fastest_agreeing_peer_that_is_graphed_alike(report):
    result = report.results[0]
    assert [result.speedup(entry) for entry in result.entries if not entry.peer] == [4, 2.5]


def test_json_holds_medians_and_loads_back(report, tmp_path):
    report.save(tmp_path / "run.json")
    assert Report.load(tmp_path / "run.json") == report
    first = json.loads((tmp_path / "run.json").read_text())["results"][0]["entries"][0]
    assert (first["median_ms"], first["spread"], first["speedup"]) == (2, 0.25, 4)


def test_the_table_shows_aims_failures_and_text_as_it_is(report, capsys):
    print_report(report)
    text = " ".join(capsys.readouterr().out.split())
    for expected in [
        f"{AWKWARD} fastdil 2.00 25% 4.00x 3x met (25%) 1.0 1e-07",
        "2.50x 3x missed",
        "openvino failed: outputs are off [/]",
        "probe: MB 7.00",
        "lost: failed: gone",
        "processor abacus",
    ]:
        assert expected in text


def test_the_chart_draws_text_as_it_is(report, tmp_path):
    draw_chart(report, tmp_path / "run.png")
    assert imread(tmp_path / "run.png").std() > 0
