import json

import pytest
from matplotlib.image import imread

from bench.chart import draw_chart
from bench.publish import PAGE, rewritten
from bench.results import SAVED, Entry, Report, Result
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
    for entry in entries:
        entry.summarize(entries[1])
    results = [
        Result(AWKWARD, entries),
        Result("probe", figures={"MB": 7}),
        Result("lost", failure="gone"),
    ]
    return Report({"processor": "abacus"}, results)


def test_speedup_is_over_the_fastest_agreeing_peer_that_is_graphed_alike(report):
    result = report.results[0]
    assert [result.speedup(entry, entry.graphed) for entry in result.entries if not entry.peer] == [4, 2.5]


def test_json_holds_medians_and_loads_back(report, tmp_path):
    report.save(tmp_path / "run.json")
    assert Report.load(tmp_path / "run.json") == report
    first = json.loads((tmp_path / "run.json").read_text())["results"][0]["entries"][0]
    assert (first["median_ms"], first["spread"], first["peak_share"]) == (2, 0.25, 0.25)


def test_the_table_shows_failures_and_text_as_it_is(report, capsys):
    print_report(report)
    text = " ".join(capsys.readouterr().out.split())
    for expected in [
        f"{AWKWARD} fastdil 2.00 ±25% 4.00x 1.0 25% 1e-07",
        "fastdil+graph 1.00 8.00x 2.50x",
        "openvino failed: outputs are off [/]",
        "probe MB: 7.00",
        "lost: failed: gone",
        "processor abacus",
    ]:
        assert expected in text


def test_the_table_explains_its_columns_and_has_no_empty_one(report, capsys):
    print_report(report)
    text = capsys.readouterr().out
    assert "spread: half the interquartile range" in text
    assert "saved" not in text
    assert "gradient" not in text


@pytest.mark.parametrize("name", sorted(path.stem for path in SAVED.glob("*.json")))
def test_the_performance_page_shows_the_saved_results(name):
    page, report = PAGE.read_text("utf-8"), Report.load(SAVED / f"{name}.json")
    assert rewritten(page, report, name) == page, f"run python -m bench.publish {name}"
    for entry in (entry for result in report.results for entry in result.entries if entry.median_ms):
        entry.median_ms *= 2
    assert rewritten(page, report, name) != page


def test_the_chart_draws_text_as_it_is(report, tmp_path):
    draw_chart(report, tmp_path / "run.png")
    assert imread(tmp_path / "run.png").std() > 0
