from bench.case import Settings
from bench.workload import Workload

SETTINGS = Settings(budget=0, rounds=1)
SMALL = Workload(depths=(3, 2, 1), width=8, dim=6, classes=5)


def by_name(result):
    return {entry.contestant: entry for entry in result.entries}
