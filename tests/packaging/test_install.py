"""Offline builds. slow_installs.py has the ones that fetch their build tools."""

import runpy
import zipfile
from unittest import mock

import pytest

from tests.packaging.support import ROOT, copy_project, install, python, succeed, train_from

OFFLINE = ("--no-build-isolation", "--no-index")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so it shows that to be complete. Optimising would only take longer."""
    project = copy_project(tmp_path_factory.mktemp("wheel"))
    succeed(python("-m", "build", "--no-isolation", cwd=project, CXXFLAGS="-O0"))
    (built,) = project.glob("dist/*.whl")
    return built


def test_the_wheel_serves_every_python_and_holds_only_fastdil(wheel):
    assert "-cp310-abi3-" in wheel.name
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert {name.split("/")[0] for name in names} == {"fastdil"}
    assert {"fastdil/py.typed", "fastdil/kernels/__init__.py"} <= set(names)
    assert [name for name in names if name.endswith(".so")] == ["fastdil/backends/_cpu.abi3.so"]


def test_the_wheel_trains_outside_the_checkout(wheel, tmp_path):
    succeed(install(wheel, tmp_path / "site", *OFFLINE))
    succeed(train_from(tmp_path / "site", "cpu"))


def test_on_windows_the_kernels_are_left_out(monkeypatch, capsys):
    monkeypatch.delenv("FASTDIL_NO_EXTENSION", raising=False)
    with mock.patch("setuptools.setup") as setup, mock.patch("platform.system", return_value="Windows"):
        runpy.run_path(ROOT / "setup.py", run_name="__main__")
    assert setup.call_args.kwargs["ext_modules"] == []
    assert "WSL" in capsys.readouterr().out


def test_on_free_threaded_python_the_wheel_is_pure(tmp_path):
    project = copy_project(tmp_path)
    script = "import runpy, sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; "
    script += "runpy.run_path('setup.py', run_name='__main__')"
    built = python("-I", "-c", script, "-q", "bdist_wheel", cwd=project, CXX="no-such-compiler")
    succeed(built)
    assert "free-threaded" in built.stdout
    assert len(list(project.glob("dist/*-py3-none-any.whl"))) == 1


def test_without_a_compiler_the_install_names_a_switch_that_works(tmp_path):
    project, site = copy_project(tmp_path), tmp_path / "site"
    failed = install(project, site, *OFFLINE, CXX="no-such-compiler")
    assert failed.returncode != 0
    assert "FASTDIL_NO_EXTENSION=1" in failed.stdout

    succeed(install(project, site, *OFFLINE, CXX="no-such-compiler", FASTDIL_NO_EXTENSION="1"))
    succeed(train_from(site, "auto"))
    assert "extension is not built" in train_from(site, "cpu").stdout
