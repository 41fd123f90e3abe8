"""Each way to install, with pip's own build isolation. Run by name; it needs git and a package index."""

import pytest

from tests.packaging.support import ROOT, copy_project, install, python, succeed, train_from


@pytest.mark.parametrize("way", ["folder", "wheel", "sdist", "git"])
def test_the_installed_package_trains_outside_the_checkout(way, tmp_path):
    source = f"git+{ROOT.as_uri()}" if way == "git" else copy_project(tmp_path)
    if way in ("wheel", "sdist"):
        succeed(python("-m", "build", f"--{way}", cwd=source))
        (source,) = source.glob("dist/*")
    succeed(install(source, tmp_path / "site"))
    succeed(train_from(tmp_path / "site", "cpu"))
