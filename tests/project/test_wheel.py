"""The built wheel contains the kernels and runs outside the repository."""

import shutil
import sys

import pytest

from tests.support.processes import REPOSITORY_ROOT, make_environment, run_python


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    pytest.importorskip("setuptools", "70.1")
    source = tmp_path_factory.mktemp("source")
    site = tmp_path_factory.mktemp("site")
    for directory in "gpucluster", "cuda_kernels":
        shutil.copytree(
            REPOSITORY_ROOT / directory,
            source / directory,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for file in "pyproject.toml", "README.md":
        shutil.copy(REPOSITORY_ROOT / file, source)
    build = "import setuptools.build_meta as meta; meta.build_wheel('dist')"
    run_python("-c", build, cwd=source, check=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    return site


def test_wheel_works_outside_checkout(site_directory, device, tmp_path):
    program = f"""
if {device == "emulator"}:
    from tests import emulator
    emulator.install_cupy_mock()
import gpucluster.cli
from gpucluster.backend import kernel_source
print(kernel_source.KERNEL_DIRECTORY)
print(len(list(kernel_source.KERNEL_DIRECTORY.rglob("*.cu*"))))
print(gpucluster.metrics.pairwise_distances([[0, 0]], [[3, 4]]))
"""
    result = run_python(
        "-c",
        program,
        env=make_environment(site_directory, *sys.path),
        cwd=tmp_path,
    )
    file_count = len(list(REPOSITORY_ROOT.glob("cuda_kernels/**/*.cu*")))
    expected = [str(site_directory / "gpucluster" / "cuda_kernels"), str(file_count), "[[5.]]"]
    assert result.stdout.splitlines() == expected, result.stderr
