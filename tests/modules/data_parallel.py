"""Run under torchrun: saves the small models' DistributedDataParallel gradients in the file named."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from fastdil.workflow.fitting.team import joined_team
from tests.modules.support import KINDS, batch, build, gradients
from tests.processes import print_threads

if __name__ == "__main__":
    with joined_team("cpu") as team:
        shard = [tensor.chunk(team.size)[team.rank] for tensor in batch()]
        results = {kind: gradients(DistributedDataParallel(build(kind)), *shard) for kind in KINDS}
    if team.leads:
        torch.save(results, sys.argv[1])
    print_threads()
