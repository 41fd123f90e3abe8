import errno
import os

import numpy as np
import pytest

from fastdil.workflow.files import locked, write_array
from fastdil.workflow.reporting import InputError


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_whose_tail_does_not_fit_replaces_nothing(tmp_path, order):
    resource, path = pytest.importorskip("resource"), tmp_path / "a.npy"
    array = np.arange(5000, dtype=np.float32).reshape(5, -1, order=order)
    write_array(path, array)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size - 8, limits[1]))
    try:
        with pytest.raises(OSError, match=r"a\.npy"):
            write_array(path, array + 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(np.load(path), array)
    assert list(tmp_path.iterdir()) == [path]


def test_a_lock_keeps_others_out_until_it_is_released(tmp_path):
    for _ in range(2):
        with locked(tmp_path / "lock", "first"), pytest.raises(InputError, match="second"):
            locked(tmp_path / "lock", "second").__enter__()


def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch, caplog):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_locks)
    with locked(tmp_path / "lock", "busy"):
        assert "has no locks" in caplog.text
