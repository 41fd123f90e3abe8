"""Installs a copy of the project into a folder, and uses it from there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

TRAIN = """
import sys, torch, fastdil
assert fastdil.__file__.startswith(sys.argv[1]), fastdil.__file__
torch.manual_seed(0)
model, criterion = fastdil.MS_TCN2(2, 2, 1, 16, 4, 3), fastdil.SegmentationLoss()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
target = torch.arange(60)[None] // 20
x, losses = torch.randn(1, 4, 60) + target, []
with fastdil.use_backend(sys.argv[2]):
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(criterion(model(x), target))
        losses[-1].backward()
        optimizer.step()
assert losses[-1] < losses[0] / 2, losses
"""


def copy_project(folder):
    """With everything that might leak into a package, but for hidden files and earlier builds."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder / "project", ignore=ignored)


def python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def succeed(process):
    assert process.returncode == 0, process.stdout


def install(source, site, *options, **environment):
    return python("-m", "pip", "install", "--no-deps", "--target", site, *options, source, **environment)


def train_from(site, backend):
    # Without site's start-up, an editable install cannot stand in for a file that the package lacks.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)])
    return python("-S", "-c", TRAIN, site, backend, cwd=site.parent, PYTHONPATH=path)
