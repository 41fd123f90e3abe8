"""`swap` reads bytecode, so its tests run on the other Pythons too. Each gets an environment in build/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def succeeds(*command, **environment):
    return subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | environment).returncode == 0


def environment_with(version):
    """Its interpreter. conda-forge comes first, because its torch for the CPU is a tenth of PyPI's size."""
    folder = ROOT / "build" / "pythons" / version
    python, finished = folder / "bin" / "python", folder / ".finished"
    if finished.exists():
        return python
    shutil.rmtree(folder, ignore_errors=True)
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if conda:
        packages = f"python={version}", "pytorch-cpu>=2.10", "pip"
        create = conda, "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge", *packages
    elif shutil.which(f"python{version}"):
        create = f"python{version}", "-m", "venv", folder
    else:
        pytest.skip(f"neither python{version} nor micromamba, mamba or conda is on the PATH")
    if not succeeds(*create):
        pytest.skip(f"{create[0]} could not create an environment with Python {version}")
    # The extension in the checkout serves every version.
    assert succeeds(python, "-m", "pip", "install", "-q", "pytest", "-e", ROOT, FASTDIL_NO_EXTENSION="1")
    finished.touch()
    return python


@pytest.mark.parametrize("version", ["3.10", "3.13", "3.14"])
def test_swap_passes_its_tests(version):
    assert succeeds(environment_with(version), "-m", "pytest", "-q", "tests/swapping")
