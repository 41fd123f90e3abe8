from dataclasses import replace

import pytest
import torch

from bench import plain
from bench.case import EAGER, SUITES, Case
from bench.cases import select
from bench.cases.layers import layer_case
from bench.cases.long import resident_memory
from bench.cases.runs import epoch, loaded_run
from bench.cases.trained import trained_workload
from bench.cases.variants import UNTUNED, VARIANTS
from bench.contestants import contestants
from bench.conversions import swapped
from bench.measure import measure
from fastdil.backends import cpu
from tests.bench.support import SETTINGS, SMALL, SMALL_ASFORMER, SMALL_ASRF

SMALL_MS_TCN = replace(SMALL, model="MultiStageModel", depths=(3, 2))
RESHAPED = {name: changes for name, (_, changes) in (VARIANTS | UNTUNED).items() if "width" not in changes}


def assert_all_ranked(case, names):
    entries = measure(case, SETTINGS).entries
    assert {entry.contestant: entry.failure for entry in entries} == dict.fromkeys(names)
    assert all(entry.ranked for entry in entries)


@pytest.mark.parametrize("name", RESHAPED)
def test_both_sides_of_a_variant_compute_the_same(name):
    case = replace(SMALL, **RESHAPED[name]).case(name, "training", (17,), peers=EAGER)
    assert_all_ranked(case, ["fastdil", "eager"])


@pytest.mark.parametrize("workload", [SMALL, SMALL_MS_TCN], ids=lambda workload: workload.model)
def test_swapped_models_run_beside_the_classes_of_fastdil(workload):
    case = workload.case("small", "training", (17,), swap=True, peers=())
    assert_all_ranked(case, ["fastdil", "swapped", "swapped-plain-loss"])


@pytest.mark.parametrize("name", ["residual-layer", "dual-layer"])
def test_a_swapped_layer_runs_alone(name):
    assert_all_ranked(layer_case(name, "training", (17,), swap=True, peers=()), ["fastdil", "swapped"])


def test_a_partial_swap_is_refused():
    with pytest.raises(RuntimeError, match="fused 1 of 2 layers"):
        swapped(plain.DilatedResidualLayer(1, 4, 4), layers=2)


@pytest.mark.parametrize("workload", [SMALL, SMALL_MS_TCN], ids=lambda workload: workload.model)
def test_a_checkpoint_gives_its_sizes_and_weights(workload, tmp_path):
    weights = workload.build(plain).state_dict()
    torch.save(weights, tmp_path / "run.model")
    trained = trained_workload(tmp_path / "run.model")
    assert replace(trained, weights=None) == workload
    case = trained.case("trained", "training", (17,), peers=())
    torch.testing.assert_close(case.plain().model.state_dict(), weights)
    assert_all_ranked(case, ["fastdil"])


def test_a_long_case_is_checked_at_a_shorter_length_and_reported_by_frame():
    result = measure(
        SMALL.case("long", "inference", (50,), peers=(), checked_frames=9, per_frame=True), SETTINGS
    )
    own = result.entries[0]
    assert result.figures == {
        "µs a frame": pytest.approx(20 * own.median_ms),
        "peak KB a frame": pytest.approx(own.peak_bytes / 50_000),
    }


@pytest.mark.skipif("sys.platform != 'linux'", reason="reads /proc")
def test_resident_memory_is_reported_for_each_quarter_of_a_run():
    figures = resident_memory(SETTINGS, steps=4)
    assert len(figures) == 4
    assert all(50 < megabytes < 50_000 for megabytes in figures.values())


def test_filters_select_by_name_label_and_mode():
    settings = replace(SETTINGS, suites=SUITES, patterns=("loss-11", "ms-tcn/*/1000"), modes=("training",))
    assert list(select(settings)) == ["ms-tcn/training/1000", "loss-11/training/6000"]


def test_the_quick_suite_has_eager_as_its_only_peer():
    settings = replace(SETTINGS, suites=("quick",))
    assert {one.name for case in select(settings).values() for one in contestants(case, settings)} == {
        "fastdil",
        "freeze",
        "eager",
    }


def test_on_a_gpu_peers_get_graphs_at_a_changing_length_too_and_only_ms_tcn2_is_compiled():
    settings = replace(SETTINGS, suites=("gpu",), device="cuda")
    races = {label: case for label, case in select(settings).items() if isinstance(case, Case)}
    fields = {label: [one.name for one in contestants(case, settings)] for label, case in races.items()}
    ungraphed, graphed = ["fastdil", "eager", "deterministic", "compile"], ["eager+graph", "compile+graph"]
    assert fields["ms-tcn++/training/changing"] == [*ungraphed, "TrainStep", *graphed]
    assert fields["ms-tcn++/inference/6000"] == [*ungraphed, "fastdil+graph", "freeze", *graphed]
    assert fields["asformer/training/changing"] == ["fastdil", "eager", "TrainStep", "eager+graph"]
    assert sum("compile" in field for field in fields.values()) == 4


@pytest.mark.parametrize("workload", [SMALL, SMALL_ASFORMER, SMALL_ASRF], ids=lambda workload: workload.model)
@pytest.mark.parametrize("padding", [{}, {"batch": 3, "padding": "lengths"}], ids=["alone", "ragged"])
@pytest.mark.parametrize(("mode", "prepared"), [("training", "TrainStep"), ("inference", "freeze")])
def test_each_backbone_agrees_with_its_peer_called_in_both_ways(workload, padding, mode, prepared):
    case = replace(workload, **padding).case("small", mode, (17, 9), train_step=True, peers=EAGER)
    assert_all_ranked(case, ["fastdil", prepared, "eager"])


def test_an_epoch_is_compared_with_bare_steps():
    figures = epoch(SETTINGS, lengths=(40, 30))
    assert (
        figures["ratio"] == figures["fastdil train, ms a video"] / figures["TrainStep alone, ms a video"] > 0
    )


def test_a_loaded_run_is_checked_and_timed_beside_eager():
    figures = loaded_run(SETTINGS, lengths=(20,))
    assert list(figures) == ["load_run ms", "predict ms for 20 frames", "eager ms for 20 frames"]


def test_the_process_that_is_held_to_avx2_still_finds_its_cases(monkeypatch):
    monkeypatch.setattr(cpu, "instruction_sets", lambda: ("avx512", "avx2", "baseline"))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert len(select(replace(SETTINGS, suites=("grid",), patterns=("avx2",)))) == 2


@pytest.mark.parametrize(("mode", "own"), [("training", "fastdil"), ("inference", "freeze")])
def test_bfloat16_is_raced_beside_fastdils_own_float32(mode, own):
    case = SMALL.case("small", mode, (170,), dtype="bfloat16", beside_float32=True, peers=EAGER)
    result = measure(case, SETTINGS)
    assert all(entry.ranked for entry in result.entries)
    assert result.entry(f"{own}-float32").output_error < 1e-5 < result.entry(own).output_error
