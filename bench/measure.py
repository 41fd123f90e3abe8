"""Runs one case: checks each contestant, measures its memory, then times those that agreed."""

import gc
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial

import torch

from bench import accuracy
from bench.case import Case, Probe, Settings
from bench.contestants import Contestant, contestants
from bench.results import Entry, Result, describe_failure
from bench.runners.eager import true_values
from bench.timing import Lane, interleave, synchronize
from bench.trial import Trial


class DeviceLost(Exception):
    """A contestant left the GPU unusable for this process. The arguments are its name and its failure."""


class Referee:
    """Holds a trial's true values, and admits contestants that agree with them."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.truth = trial, true_values(trial)
        self.bounds = accuracy.FLOAT32_BOUNDS
        if trial.dtype != torch.float32 or trial.device.type == "cuda":  # where convolutions use TF32
            eager = Contestant("eager").runner(trial)
            # cuDNN may pick a float32 algorithm although TF32 is allowed. That error is not TF32's.
            in_format = accuracy.ProductsInTF32() if trial.dtype == torch.float32 else nullcontext()
            with eager.configured(), in_format:
                self.bounds = accuracy.low_precision_bounds(accuracy.errors(eager.values(), self.truth))

    def admit(self, contestant: Contestant, entry: Entry) -> Lane | None:
        """Fills in the entry's errors and memory, and returns warm steps unless the values disagree."""
        runner = contestant.runner(self.trial)
        with runner.configured():
            errors = accuracy.errors(runner.values(), self.truth)
            entry.output_error, entry.gradient_error = errors
            entry.failure = accuracy.disagreement(errors, self.bounds)
            if entry.failure and contestant.peer:
                entry.failure = accuracy.disagreement(errors, accuracy.peer_bounds(self.bounds))
            if entry.failure and not self.trial.settings.time_wrong:
                return None
            entry.peak_bytes, entry.saved_bytes = runner.memory()
            steps = runner.steps()
            for step in steps[1:]:  # the first length is warm by now
                step()
        synchronize(self.trial.device)
        return Lane(steps, runner.configured, self.trial.device, entry.samples_ms)


def measure(case: Case | Probe, settings: Settings, excluded: Mapping[str, str] | None = None) -> Result:
    """`excluded` gives the failures of contestants that must not run again."""
    forget_earlier_cases()
    if isinstance(case, Probe):
        torch.set_num_threads(settings.threads)
        return Result(case.label, figures=dict(case.run(settings)))

    trial = Trial(case, settings)
    referee = Referee(trial)
    result = Result(case.label, frames=list(case.frames), target=case.target)

    def take_turn(lane: Lane, entry: Entry, failure_on_admission: str | None) -> None:
        if entry.failure == failure_on_admission:
            with _failure_recorded(entry, trial.device):
                lane.take_turn()

    turns = []
    for contestant in contestants(case, settings):
        entry = Entry(contestant.name, contestant.peer, contestant.graphed)
        entry.failure = (excluded or {}).get(contestant.name)
        result.entries.append(entry)
        if not entry.failure:
            with _failure_recorded(entry, trial.device):
                if lane := referee.admit(contestant, entry):
                    turns.append(partial(take_turn, lane, entry, entry.failure))
    interleave(turns, settings.budget, settings.rounds)
    for entry in result.entries:
        entry.summarize(result.entry("eager"))
    own = result.entries[0]
    if case.per_frame and own.ranked and own.median_ms and own.peak_bytes:
        frames = case.frames[0]
        result.figures = {
            "µs a frame": 1e3 * own.median_ms / frames,
            "peak KB a frame": own.peak_bytes / 1e3 / frames,
        }
    return result


def compile_ahead(case: Case, settings: Settings, contestant: Contestant) -> None:
    """Leaves the contestant's compiled code or exported model in the caches on disk."""
    forget_earlier_cases()
    trial = Trial(case, settings)
    runner = contestant.runner(trial)
    with runner.configured():
        torch.backends.cudnn.benchmark = False  # its findings would die with this process
        runner.values()
        for step in runner.steps():
            step()
    synchronize(trial.device)


def forget_earlier_cases() -> None:
    torch.compiler.reset()  # or a second length would make the compiler's shapes dynamic
    gc.collect()


@contextmanager
def _failure_recorded(entry: Entry, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-4)
        entry.failure = describe_failure(error)
        entry.samples_ms.clear()
        try:
            torch.rand(1, device=device).item()  # fails after a bad access, or a capture cut short
        except RuntimeError:
            raise DeviceLost(entry.contestant, entry.failure) from None
