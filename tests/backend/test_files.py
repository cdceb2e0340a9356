"""Atomic replacement of output files."""

import pytest

from gpucluster.files import write_atomically

pytestmark = pytest.mark.cpu_only


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        assert temporary_path.name.endswith(".csv.gz")
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_replaced_file_keeps_permissions(tmp_path):
    path = tmp_path / "private.csv"
    path.touch(0o600)
    original_mode = path.stat().st_mode
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new" and path.stat().st_mode == original_mode


@pytest.mark.parametrize("name", ["absent/out.csv", "."])
def test_invalid_output_path_raises(tmp_path, name):
    with pytest.raises(OSError, match="cannot write"), write_atomically(tmp_path / name):
        pytest.fail("the body must not run")
