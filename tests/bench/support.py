from dataclasses import replace

from bench.case import Settings
from bench.workload import ASFORMER, ASRF, Workload

SETTINGS = Settings(budget=0, rounds=1)
SMALL = Workload(depths=(3, 2, 1), width=8, dim=6, classes=5)
SMALL_ASFORMER = replace(ASFORMER, depths=(1, 3, 2, 2), width=8, dim=6, classes=5)
SMALL_ASRF = replace(ASRF, depths=(2, 2), width=8, dim=6, classes=5)


def by_name(result):
    return {entry.contestant: entry for entry in result.entries}
