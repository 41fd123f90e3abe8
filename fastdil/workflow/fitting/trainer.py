"""The training loop of both the backbone and the refiner."""

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fastdil.workflow import runs
from fastdil.workflow.data.loading import FeatureLoader
from fastdil.workflow.data.scaling import kept_weights, restore_centre, weights_of
from fastdil.workflow.data.videos import Video
from fastdil.workflow.files import write_text
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.metrics import Scores
from fastdil.workflow.reporting import InputError, log, with_progress
from fastdil.workflow.runs.checkpoints import load_weights, read_tensors, write_tensors
from fastdil.workflow.runs.settings import AdamSettings

CHECK_EVERY = 64  # steps between reads of the losses, each of which waits for the GPU
CHECKPOINT_SECONDS = 2.0  # epochs shorter than this share a checkpoint, which would outweigh them
# Step n moves the average of the weights 4/n of the way to its own, so the last fifth counts for 60%.
_AVERAGE_PACE = 4
_VALIDATION = "validation_"  # before the names of its scores in the history
_IF_DIVERGED = "pass --standardize or lower --learning-rate, and start again in a new --out"


class Share(NamedTuple):
    samples: list[int]
    weight: float  # 0 in a process that has run out of samples, and steps only because the others do


Stepper = Callable[[Share, Tensor], tuple[Tensor, Tensor, int]]


class Validation(NamedTuple):
    score: Callable[[nn.Module], Scores]
    patience: int | None  # None keeps the last epoch


class Task(ABC):
    """What a model learns from: numbered samples, each with a video."""

    def __init__(self, videos: Sequence[Video], loader: FeatureLoader) -> None:
        self.videos, self.loader = videos, loader
        self.state = nn.ModuleDict()  # what a checkpoint keeps of the task

    @abstractmethod
    def step(self, model: nn.Module, samples: Sequence[int], x: Tensor) -> tuple[Tensor, Tensor, int]:
        """Given the samples' features: the loss, how many predictions were right, and of how many."""

    def stepper(self, model: nn.Module, optimizer: Optimizer, team: Team) -> Stepper:
        """What learns from one batch, and returns the results of `step`."""

        def learn(step: Share, x: Tensor) -> tuple[Tensor, Tensor, int]:
            loss, correct, count = self.step(model, step.samples, x)
            (loss if step.weight == 1 else loss * step.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach(), correct, count

        return learn

    def usable(self, model: nn.Module) -> nn.Module:
        """The model as others use it, on raw features: itself or a copy."""
        return model

    def scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """It steps after each epoch."""
        return None

    def features(self, steps: Sequence[Share]) -> Iterator[Tensor]:
        return self.loader.batches(
            [self.videos[sample].features for sample in step.samples] for step in steps
        )

    def blame(self, samples: Sequence[int]) -> str:
        """The names of their videos. Raises if one has non-finite features."""
        for sample in samples:
            self.videos[sample].features.check_finite(self.loader.step)
        return ", ".join(self.videos[sample].name for sample in samples)


def reseed(*key: int) -> None:
    """Makes torch's random state a function of `key`, so that a checkpoint need only store that."""
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]))


def plan_steps(samples: list[int], batch_size: int, team: Team) -> list[Share]:
    """This process's share. Every sample counts once, and all processes take equally many steps."""
    steps = []
    for start in range(0, len(samples), batch_size * team.size):
        group = samples[start : start + batch_size * team.size]
        own = group[team.rank :: team.size]
        # DistributedDataParallel divides the sum of the gradients by the number of processes.
        steps.append(Share(own or group[:1], team.size * len(own) / len(group)))
    return steps


def check_not_past(folder: Path, epochs: int) -> None:
    path = folder / runs.CHECKPOINT
    if path.exists() and (done := len(read_tensors(path, "history")["history"])) > epochs:
        raise InputError(f"{path}: is at epoch {done}, past --epochs {epochs}")


class Trainer:
    """Trains `model` in `folder`. With `resume`, it continues from the checkpoint there, if there is one."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        schedule: AdamSettings,
        folder: Path,
        team: Team,
        resume: bool,
        validation: Validation | None = None,
    ) -> None:
        self.model, self.task, self.schedule, self.team = model.to(team.device), task, schedule, team
        self.checkpoint, self.log_file = folder / runs.CHECKPOINT, folder / runs.LOG
        self.validation = validation
        self.optimizer = torch.optim.Adam(
            model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        self.scheduler = task.scheduler(self.optimizer)
        self.history: list[dict[str, float]] = []
        self.averaged = copy.deepcopy(model) if getattr(schedule, "average_weights", False) else model
        self.best: nn.Module | None = None  # a usable copy from the best epoch, if that is to be kept
        self.saved_at = -math.inf
        with team.together():
            if resume and self.checkpoint.exists():
                self._restore()
        self.learn = task.stepper(self._replicate() if team.size > 1 else model, self.optimizer, team)

    def train_until(self, epochs: int) -> None:
        for epoch in with_progress(range(len(self.history) + 1, epochs + 1), "training"):
            if self._has_stopped():
                break
            started = time.perf_counter()
            self.model.train()
            loss, accuracy = self._run_epoch(epoch)
            if isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step(loss)
            elif self.scheduler:
                self.scheduler.step()
            seconds = time.perf_counter() - started
            self.history.append({"epoch": epoch, "loss": loss, "accuracy": accuracy, "seconds": seconds})
            validated = self._validate(self.validation) if self.validation else ""
            if self.team.leads:
                is_last = epoch == epochs or self._has_stopped()
                if is_last or time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS:
                    self._save()
                self._write_log()
            log.info(
                f"epoch {epoch}/{self.schedule.epochs}: "
                f"loss {loss:.4f}, training accuracy {accuracy:.1f}, {seconds:.2f} s{validated}"
            )
        self.model.eval()
        if self.best is not None:
            log.info(f"keeping epoch {self._best_epoch()} of {len(self.history)}, which validated best")

    def snapshot(self) -> nn.Module:
        """The model that the run keeps, for raw features. Further training may change it."""
        return self.task.usable(self.averaged) if self.best is None else self.best

    def _validate(self, validation: Validation) -> str:
        model = self.task.usable(self.averaged)
        scores = validation.score(model)
        self.history[-1] |= {_VALIDATION + name: value for name, value in scores.items()}
        if validation.patience and self._best_epoch() == len(self.history):
            self.best = copy.deepcopy(model)
        return "; validation " + ", ".join(f"{name} {scores[name]:.1f}" for name in ("F1@50", "Edit", "Acc"))

    def _best_epoch(self) -> int:
        """The first epoch with the highest mean of the five scores."""
        totals = [sum(row[name] for name in row if name.startswith(_VALIDATION)) for row in self.history]
        return 1 + totals.index(max(totals))

    def _has_stopped(self) -> bool:
        patience = self.validation.patience if self.validation and self.history else None
        return patience is not None and len(self.history) - self._best_epoch() >= patience

    def _plan(self, epoch: int) -> list[Share]:
        samples = np.random.default_rng([self.schedule.seed, epoch]).permutation(len(self.task.videos))
        return plan_steps(samples.tolist(), self.schedule.batch_size, self.team)

    def _run_epoch(self, epoch: int) -> tuple[float, float]:
        reseed(self.schedule.seed, epoch, self.team.rank)
        steps = self._plan(epoch)
        batches = zip(with_progress(steps, f"epoch {epoch}"), self.task.features(steps), strict=True)
        unread, rows = [], []
        weights = list(self.averaged.parameters()), list(self.model.parameters())
        for number, (step, x) in enumerate(batches, 1):
            unread.append((step, *self.learn(step, x)))
            if self.averaged is not self.model:
                pace = min(1, _AVERAGE_PACE / ((epoch - 1) * len(steps) + number))
                get_ema_multi_avg_fn(1 - pace)(*weights, None)
            if number % CHECK_EVERY == 0 or number == len(steps):
                rows += self._read_results(unread, epoch)
                unread.clear()
        losses, correct_counts, counts = zip(*rows, strict=True)
        return sum(losses) / len(losses), 100 * sum(correct_counts) / max(sum(counts), 1)

    def _read_results(
        self, unread: list[tuple[Share, Tensor, Tensor, int]], epoch: int
    ) -> list[tuple[float, int, int]]:
        """All processes' results. The earliest non-finite loss is the cause of any later one."""
        steps, losses, correct, counts = zip(*unread, strict=True)
        own = list(
            zip(steps, torch.stack(losses).tolist(), torch.stack(correct).tolist(), counts, strict=True)
        )
        results = [one for turn in zip(*self.team.gather(own), strict=True) for one in turn if one[0].weight]
        for step, loss, _, _ in results:
            if not math.isfinite(loss):
                with self.team.together():
                    videos = self.task.blame(step.samples)
                    raise InputError(f"non-finite loss on {videos} in epoch {epoch}; {_IF_DIVERGED}")
        return [result[1:] for result in results]

    def _replicate(self) -> nn.Module:
        parallel = DistributedDataParallel(self.model.train())
        # DistributedDataParallel regroups the gradients after its first backward pass, which changes how
        # their sums round. A pass that is thrown away makes a resumed run round like an unbroken one.
        first = self._plan(0)[0]
        (x,) = self.task.features([first])
        self.task.step(parallel, first.samples, x)[0].backward()
        self.optimizer.zero_grad()
        return parallel

    def _save(self) -> None:
        if not nn.utils.parameters_to_vector(self.model.parameters()).isfinite().all():
            epoch = len(self.history)
            videos = self.task.blame(self._plan(epoch)[-1].samples)
            raise InputError(f"non-finite weights after {videos} in epoch {epoch}; {_IF_DIVERGED}")
        kept = self.snapshot()
        state = {
            "model": weights_of(kept),
            "optimizer": self.optimizer.state_dict(),
            "random": {"seed": self.schedule.seed, "epoch": len(self.history), "processes": self.team.size},
            "history": self.history,
            "stopped": self._has_stopped(),
            "task": self.task.state.state_dict(),
        }
        if kept is not self.model:
            state["training_model"] = self.model.state_dict()
        if self.averaged is not self.model:
            state["averaged_model"] = self.averaged.state_dict()
        if self.scheduler:
            state["scheduler"] = self.scheduler.state_dict()
        write_tensors(self.checkpoint, state)
        self.saved_at = time.monotonic()

    def _restore(self) -> None:
        state = read_tensors(self.checkpoint, "model", "optimizer", "random", "history")
        load_weights(self.model, state.get("training_model", state["model"]), self.checkpoint)
        if self.averaged is not self.model:
            load_weights(self.averaged, state.get("averaged_model", {}), self.checkpoint)
        load_weights(self.task.state, state.get("task", {}), self.checkpoint)
        if self.validation and self.validation.patience:
            self.best = copy.deepcopy(self.model)
            load_weights(self.best, state["model"], self.checkpoint)
            restore_centre(self.best, kept_weights(state))
        if self.scheduler and "scheduler" in state:
            self.scheduler.load_state_dict(state["scheduler"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = state["history"]
        if (processes := state["random"]["processes"]) != self.team.size:
            log.warning(f"{self.checkpoint}: was trained in {processes} processes, so batches now differ")
        if self.team.leads:
            self._write_log()

    def _write_log(self) -> None:
        formats = {"epoch": "d", "loss": ".6f", "seconds": ".3f"}
        rows = [
            [format(value, formats.get(name, ".4f")) for name, value in row.items()] for row in self.history
        ]
        write_text(self.log_file, "".join(",".join(row) + "\n" for row in [list(self.history[0]), *rows]))
