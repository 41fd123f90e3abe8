"""The run folder, as its readers need it. `starting.py` writes it."""

# ruff: noqa: F401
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
