"""The run folder, as its readers need it. `starting.py` writes it."""

from fastdil.workflow.runs.description import FORMAT, Ancestor, Run, check_prepared_alike, read_run
from fastdil.workflow.runs.layout import (
    BACKBONE,
    CHECKPOINT,
    DESCRIPTION,
    DEVIATION,
    FOLDS,
    LOG,
    MEAN,
    PREDICTIONS,
    SCORES,
    check_one_seed,
    find_run,
    is_run,
    run_of_predictions,
    seed_folder,
    seeds_in,
)

__all__ = [
    "BACKBONE",
    "CHECKPOINT",
    "DESCRIPTION",
    "DEVIATION",
    "FOLDS",
    "FORMAT",
    "LOG",
    "MEAN",
    "PREDICTIONS",
    "SCORES",
    "Ancestor",
    "Run",
    "check_one_seed",
    "check_prepared_alike",
    "find_run",
    "is_run",
    "read_run",
    "run_of_predictions",
    "seed_folder",
    "seeds_in",
]
