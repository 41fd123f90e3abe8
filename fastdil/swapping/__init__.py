"""Runs the dilated layers of anyone's model on the fused kernels.

`tracing` runs a `forward` in a `sandbox` of `standins`. That yields a `program` of its tensor operations
(`recording`) and `guards` on all else that it read (`lookups`, `sizes`). `stacks` and `series` find
`layers` in the program's `graph`, and `fusion` rewrites it to call `execution`. `variants` keeps the results,
`attachment` puts them on a module, and `survey` does so for a whole model.
"""

from fastdil.swapping.attachment import keep_weights
from fastdil.swapping.report import Report
from fastdil.swapping.survey import swap

__all__ = ["Report", "keep_weights", "swap"]
